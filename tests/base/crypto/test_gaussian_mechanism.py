import numpy as np
import pytest
from opacus.accountants import PRVAccountant
from opacus.accountants.analysis.gdp import eps_from_mu
from scipy.stats import kstest

from flower_base.crypto.gaussian_mechanism import add_gaussian_noise, compute_noise_scale


@pytest.mark.parametrize(("epsilon", "delta"), [(0.01, 1e-10), (1, 1e-5), (3, 1e-5), (8, 0.01), (50, 1e-10)])
def test_noise_scale_matches_opacus(epsilon, delta):
    assert eps_from_mu(mu=1 / compute_noise_scale(epsilon, delta), delta=delta) == pytest.approx(epsilon, rel=1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Optimal order")
def test_shares_compose_to_epsilon_in_numerical_accountant():
    accountant = PRVAccountant()
    for share in (0.01, 0.2, 0.77, 0.02):
        accountant.step(noise_multiplier=compute_noise_scale(3, 1e-5) / share**0.5, sample_rate=1)
    assert accountant.get_epsilon(1e-5, eps_error=0.01) == pytest.approx(3, abs=0.02)


def test_noise_is_normal_and_new_in_each_call():
    first, second = (add_gaussian_noise(np.full((200, 250), 7.0), 3).ravel() for _ in range(2))
    assert kstest((first - 7) / 3, "norm").pvalue > 1e-9
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03
