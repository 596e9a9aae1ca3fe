"""The attacks behind the published privacy figures."""

import numpy as np
import pytest

from flower_base.crypto.bfv import MODULUS, SecretKey
from flower_base.crypto.quadratic_form import decrypt_errors, encrypt_probes, select_layout
from flower_base.evaluation.metrics import compute_auc
from flower_onoc import OnocConfig
from flower_onoc.messages import EncryptedQueryReply, EncryptedQueryRequest
from sim.reproduce.onoc import membership_attacks
from sim.reproduce.onoc.form_extraction import extract_quadratic_form
from sim.reproduce.onoc.form_oracle import ZERO_MEAN_SCALE, FormOracle
from tests.onoc.federation import create_runtime, run_job, send_request

FEATURE_COUNT = 200
RNG = np.random.default_rng(0)
SAMPLES = RNG.normal(size=(1000, FEATURE_COUNT)) * RNG.uniform(0.7, 1.4, (1000, 1)) + 1
MEMBERS, PUBLIC = SAMPLES[:100], SAMPLES[200:]


def create_trained_runtime(rows):
    runtime = create_runtime("a", rows, 0)
    run_job([runtime], config=OnocConfig(decoder="subspace", balance=False))
    return runtime


@pytest.fixture(scope="module")
def runtime():
    return create_trained_runtime(MEMBERS)


@pytest.mark.parametrize("has_mean", [False, True])
def test_oracle_equals_encrypted_reply_for_packed_probe(runtime, has_mean):
    oracle = FormOracle(runtime.node.models[0])
    scale = oracle.scale if has_mean else ZERO_MEAN_SCALE
    indices = [3, 5, 70]
    values = [1, 2**15 + 1, 2**37 + 5]
    x = np.zeros((1, FEATURE_COUNT), np.int64)
    x[0, indices] = values
    key = SecretKey()
    layout = select_layout(1, len(oracle.matrix) + 1, FEATURE_COUNT)
    blocks = encrypt_probes(key, layout, x)
    request = EncryptedQueryRequest(common_size=1, scale=scale, probe_count=1, public_key=key.public_key, blocks=blocks)
    (reply,) = send_request(runtime, request, EncryptedQueryReply).blocks
    (expected,) = decrypt_errors(key, layout, np.square(x.astype(object)).sum(axis=1), reply)
    assert oracle.query_sparse(indices, values, scale) == expected % MODULUS


def test_extraction_is_exact_with_fewer_probes_than_unknowns(runtime):
    oracle = FormOracle(runtime.node.models[0])
    mean, matrix = extract_quadratic_form(oracle.query_sparse, oracle.scale, PUBLIC, budget=20_000)
    assert oracle.query_count < np.count_nonzero(oracle.matrix)
    np.testing.assert_allclose(matrix.T @ matrix, oracle.matrix.T @ oracle.matrix, atol=1e-9)
    np.testing.assert_allclose(mean, oracle.mean, atol=0.51 / oracle.scale)


def test_extraction_stays_within_budget(runtime):
    oracle = FormOracle(runtime.node.models[0])
    extract_quadratic_form(oracle.query_sparse, oracle.scale, PUBLIC, budget=100)
    assert 80 < oracle.query_count <= 100


def test_calibrated_and_crafted_attacks_beat_plain_one(runtime):
    candidates = SAMPLES[:200]
    oracle = FormOracle(runtime.node.models[0])
    shadow = FormOracle(create_trained_runtime(PUBLIC[:100]).node.models[0])
    errors = oracle.query_errors(candidates)
    directions = membership_attacks.compute_crafted_directions(candidates, PUBLIC)
    plain_auc, *aucs = (
        compute_auc(np.arange(200) < 100, scores)
        for scores in (
            membership_attacks.score_by_error(errors),
            membership_attacks.score_by_calibrated_error(errors, [shadow.query_errors(candidates)]),
            membership_attacks.score_by_mean_probes(oracle.query_dense, oracle.scale, directions, PUBLIC),
            membership_attacks.score_by_subspace_probe(oracle.query_dense, directions),
        )
    )
    assert min(aucs) > plain_auc + 0.05
