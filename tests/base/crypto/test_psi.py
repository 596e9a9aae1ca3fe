import secrets

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flower_base.crypto import psi

FIELD_PRIME = 2**255 - 19
IDS = [f"customer-{index}" for index in range(2100)]
KEY = secrets.token_bytes(32)
ID_LISTS = st.lists(st.text(max_size=2) | st.sampled_from(IDS[:9]), unique=True)


def query_prf_values(ids, key):
    secret = secrets.token_bytes(32)
    return psi.unblind_ids(ids, psi.evaluate_blinded_ids(psi.blind_ids(ids, secret), key), secret)


@pytest.fixture(scope="module")
def responder_values():
    return psi.evaluate_local_ids(IDS, KEY)


@settings(max_examples=40)
@given(ID_LISTS, ID_LISTS)
def test_querier_learns_index_and_secret_of_each_common_id(querier_ids, responder_ids):
    key = secrets.token_bytes(32)
    values, order = psi.evaluate_local_ids(responder_ids, key)
    querier_values = query_prf_values(querier_ids, key)
    indices = psi.find_matches(querier_values, psi.get_tags(values))
    matched_ids = [responder_ids[order[index]] if index >= 0 else None for index in indices]
    assert matched_ids == [id_ if id_ in responder_ids else None for id_ in querier_ids]
    np.testing.assert_array_equal(querier_values[indices >= 0], values[indices[indices >= 0]])


def test_order_of_values_is_independent_of_input_order(responder_values):
    values, order = responder_values
    np.testing.assert_array_equal(psi.evaluate_local_ids(IDS[::-1], KEY)[0], values)
    assert abs(np.corrcoef(order, np.arange(len(IDS)))[0, 1]) < 0.15


def test_querier_and_responder_agree_across_several_chunks(responder_values):
    values, order = responder_values
    np.testing.assert_array_equal(query_prf_values(IDS, KEY)[order], values)


def test_values_under_another_key_do_not_match(responder_values):
    values, _ = responder_values
    assert (psi.find_matches(query_prf_values(IDS, secrets.token_bytes(32)), psi.get_tags(values)) < 0).all()


def test_blinded_ids_differ_between_secrets():
    first, second = (psi.blind_ids(IDS[:200], secrets.token_bytes(32)) for _ in range(2))
    assert not {point.tobytes() for point in first} & {point.tobytes() for point in second}


def test_blinded_ids_lie_on_the_curve():
    for point in psi.blind_ids(IDS[:200], secrets.token_bytes(32)):
        u = int.from_bytes(point.tobytes(), "little")
        assert pow(u**3 + 486662 * u**2 + u, (FIELD_PRIME - 1) // 2, FIELD_PRIME) == 1
