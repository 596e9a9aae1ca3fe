"""Sample stores of each format. Never regenerate them: every later version must read them unchanged."""

import json
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from flower_base.errors import UserError
from flower_base.node.identity import NodeIdentity
from flower_base.storage import query_budget
from flower_base.storage.store import Store
from flower_onoc.cli.commands import show_budget_command
from flower_onoc.node.model_index import list_versions, load_current_index
from flower_onoc.node.privacy_ledger import PrivacyLedger
from flower_onoc.owner import Owner
from tests.onoc.federation import create_runtime, generate_blob_probes, load_digit_images, run_job

ROWS, _ = generate_blob_probes(5)
TABLE = pd.DataFrame({"mass": [6, 5, -999, np.nan, 0], "age": 0.5, "ward": [*"ababc"]})
IMAGES = load_digit_images(1, slice(5))
REFERENCE = np.arange(240).reshape(60, 4) * 7 % 23 / 3
SAMPLES_DIRECTORY = Path(__file__).parent


def load_store(sample):
    """Return an in-memory copy, so that no test changes the sample."""
    paths = (SAMPLES_DIRECTORY / sample).glob("*.safetensors")
    return Store({path.stem: path.read_bytes() for path in paths})


def create_sample_runtime(sample, owner=None):
    return create_runtime("a", owner=owner, identity=NodeIdentity("a", load_store(sample)))


@pytest.mark.parametrize(
    ("sample", "probes"),
    [
        ("format-1/subspace", IMAGES),
        ("format-1/mixture", ROWS),
        ("format-1/convolutional", IMAGES),
        ("format-2/subspace", IMAGES),
        ("format-2/mixture", TABLE),
        ("format-3/subspace", IMAGES),
        ("format-3/mixture", TABLE),
        ("format-3/kernel", REFERENCE[:5]),
        ("format-4/mixture", TABLE),
        ("format-4/whitened", IMAGES),
        ("format-4/private", IMAGES),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_stored_model_gives_recorded_errors(sample, probes):
    owner = Owner(reference=REFERENCE) if sample.endswith("kernel") else None
    prediction = run_job([create_sample_runtime(sample, owner)], probes, config=None)
    expected = np.loadtxt(SAMPLES_DIRECTORY / sample / "errors.txt")
    np.testing.assert_allclose(prediction.errors[:, 0], expected, atol=1e-3)


@pytest.mark.parametrize("sample", ["format-2/mixture", "format-3/mixture"])
def test_stored_model_has_column_formats(sample):
    store = load_store(sample)
    (model,) = load_current_index(store).load_models(store)
    assert model.probe_schema["mass"].describe() == "number in kg, decimal comma"


@pytest.mark.parametrize(
    "sample",
    [
        "format-3/subspace",
        "format-3/mixture",
        "format-3/kernel",
        "format-4/mixture",
        "format-4/whitened",
        "format-4/private",
    ],
)
def test_current_format_is_written_as_in_sample(sample):
    store = load_store(sample)
    index = load_current_index(store)
    (model,) = index.load_models(store)
    (record_name,) = index.record_names.values()
    assert index.model_dump(mode="json") == store.load("onoc-index").meta
    assert model.to_record().meta == store.load(record_name).meta
    np.testing.assert_equal(model.to_record().arrays, store.load(record_name).arrays)


@pytest.mark.parametrize("sample", ["format-3/subspace", "format-4/whitened", "format-4/private"])
def test_stored_model_gives_recorded_errors_for_encrypted_probes(sample):
    prediction = run_job([create_sample_runtime(sample)], IMAGES, config=None, query_mode="hidden")
    expected = np.loadtxt(SAMPLES_DIRECTORY / sample / "encrypted-errors.txt")
    np.testing.assert_allclose(prediction.errors[:, 0], expected, atol=1e-2)


def test_undated_probe_count_is_shown_but_not_charged(capsys):
    show_budget_command(SAMPLES_DIRECTORY / "format-3/subspace", as_json=True)
    (status,) = json.loads(capsys.readouterr().out)
    assert (status["undated"], status["spent"], status["left"]) == (5, 0, 20_000)
    runtime = create_sample_runtime("format-3/subspace", Owner(max_probes=5))
    assert len(run_job([runtime], IMAGES, config=None).labels) == 5


def test_stored_budget_limits_probes(monkeypatch):
    monkeypatch.setattr(query_budget, "get_today", lambda: date(2027, 6, 1))
    runtime = create_sample_runtime("format-4/mixture", Owner(max_probes=9))
    with pytest.raises(UserError, match=r"allows 9 probes in any 365 days\. It had spent 5"):
        run_job([runtime], TABLE, config=None)


def test_stored_privacy_ledger_keeps_spent_epsilon():
    assert PrivacyLedger.load(load_store("format-4/private")).compute_spent() == (8, 1e-5)


def test_stored_earlier_version_loads():
    store = load_store("format-3/subspace")
    assert [version.load_models(store)[0].size for version in list_versions(store)] == [20, 40]


def test_format_1_model_scores_encrypted_probes():
    runtimes = [create_sample_runtime("format-1/subspace")]
    probes = np.vstack([load_digit_images(label, slice(100, 103)) for label in range(3)])
    plaintext = run_job(runtimes, probes, config=None, query_mode="open")
    encrypted = run_job(runtimes, probes, config=None, query_mode="hidden")
    assert np.corrcoef(plaintext.errors[:, 0], encrypted.errors[:, 0])[0, 1] > 0.95


def test_format_1_model_cannot_reject_encrypted_probes():
    with pytest.raises(UserError, match="too old to reject encrypted probes"):
        run_job([create_sample_runtime("format-1/subspace")], IMAGES, config=None, query_mode="hidden", reject=0.1)


def test_format_1_model_skips_drift_test():
    probes = np.tile(ROWS, (3, 1))
    probes[:, 0] = np.nan
    assert len(run_job([create_sample_runtime("format-1/mixture")], probes, config=None).labels) == len(probes)


@pytest.mark.parametrize("query_mode", ["open", "rounded"])
def test_format_3_kernel_model_is_bounded_beside_new_one(query_mode):
    owner = Owner(reference=REFERENCE)
    old_runtime = create_sample_runtime("format-3/kernel", owner)
    alone = run_job([old_runtime], REFERENCE[:5], None, query_mode=query_mode, owner=owner)
    (old_model,) = old_runtime.node.models
    new_rows = np.resize(REFERENCE, (old_model.size, 4)) + 1  # The same size keeps the prior.
    new_runtime = create_runtime("b", new_rows, "z", owner)
    mixed = run_job([old_runtime, new_runtime], REFERENCE[:5], old_model.config, query_mode=query_mode, owner=owner)
    assert (mixed.errors[:, 0] < alone.errors[:, 0] - 0.01).all()
