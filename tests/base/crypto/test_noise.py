import numpy as np
import pytest
from scipy import stats

from flower_base.crypto.noise import derive_noise, derive_row_noise

ROWS = np.arange(20_000)


def derive_matrix(secret, context):
    return derive_noise(secret, (context,), (len(ROWS), 2), ROWS)


def derive_rows(secret, context):
    return derive_row_noise(secret, ((context, row) for row in range(len(ROWS))), 2)


@pytest.mark.parametrize("derive", [derive_matrix, derive_rows])
def test_noise_is_standard_normal_and_independent_between_secrets_contexts_and_columns(derive):
    noise = np.hstack([derive(b"a", 1), derive(b"a", 2), derive(b"b", 1)])
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    np.testing.assert_allclose(np.corrcoef(noise.T), np.eye(6), atol=0.03)
    np.testing.assert_array_equal(derive(b"a", 1), noise[:, :2])


def test_noise_of_a_row_does_not_depend_on_the_other_rows():
    np.testing.assert_array_equal(
        derive_noise(b"a", (1,), (len(ROWS), 2), ROWS[[9, 3]]), derive_matrix(b"a", 1)[[9, 3]]
    )
    np.testing.assert_array_equal(derive_row_noise(b"a", [(1, 9), (1, 3)], 2), derive_rows(b"a", 1)[[9, 3]])
