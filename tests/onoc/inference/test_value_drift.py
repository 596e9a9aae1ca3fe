"""A table of probes from a broken export stops the job, and ordinary drift or a new class does not."""

import numpy as np
import pandas as pd
import pytest

from flower_base.errors import UserError
from flower_onoc.config import OnocConfig
from flower_onoc.owner import Owner
from tests.onoc.federation import (
    create_blob_runtimes,
    create_runtime,
    generate_blobs,
    get_spent_probes,
    run_job,
)


def generate_customers(labels, seed=1):
    rng = np.random.default_rng(seed)
    labels = np.array(labels)
    return pd.DataFrame(
        {
            "age": rng.normal(30 + 25 * labels, 5).round(),
            "amount": rng.lognormal(5 + labels, 0.3).round(2),
            "score": rng.normal(labels, 1),
            "refunds": np.zeros(len(labels)),
            "date": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300, size=len(labels)), "D"),
        }
    )


PROBES = generate_customers([0, 1] * 20)
BROKEN_EXPORTS = {
    "cents": (PROBES.assign(amount=PROBES.amount * 100), "'amount'"),
    "zeros": (PROBES.assign(score=0.0), "'score'"),
    "swapped": (PROBES.assign(age=PROBES.amount, amount=PROBES.age), "'age', 'amount'"),
}


def train_nodes(config=None, owner=None):
    runtimes = [
        create_runtime(f"node-{label}", generate_customers([label] * 100, seed=label + 2), label, owner)
        for label in range(2)
    ]
    run_job(runtimes, config=config or OnocConfig())
    return runtimes


@pytest.fixture(scope="module")
def runtimes():
    return train_nodes()


@pytest.mark.parametrize(
    ("probes", "columns"),
    [
        *BROKEN_EXPORTS.values(),
        (PROBES.assign(score=PROBES.score * 100 + 1000), "'score'"),
        (PROBES.assign(age=PROBES.age * 100, amount=PROBES.amount * 100), "'age', 'amount'"),
    ],
    ids=[*BROKEN_EXPORTS, "cents with an offset", "two units"],
)
def test_broken_export_stops_unless_drift_is_allowed(runtimes, probes, columns):
    with pytest.raises(UserError, match=f"columns {columns}, the values.*--allow-drift"):
        run_job(runtimes, probes, config=None)
    assert len(run_job(runtimes, probes, config=None, allow_drift=True).labels) == len(probes)


@pytest.mark.parametrize("fault", BROKEN_EXPORTS)
def test_broken_export_stops_with_encrypted_probes(fault):
    probes, columns = BROKEN_EXPORTS[fault]
    owner = Owner(reference=generate_customers([0, 1] * 50, seed=9))
    runtimes = train_nodes(OnocConfig(decoder="kernel"), owner)
    with pytest.raises(UserError, match=f"columns {columns}, the values"):
        run_job(runtimes, probes, config=None, query_mode="rounded", owner=owner)


@pytest.mark.parametrize(
    "probes",
    [
        PROBES.assign(amount=PROBES.amount * 1.1),
        PROBES.assign(date=PROBES.date + pd.Timedelta(days=900)),
        generate_customers([1] * 40),
        generate_customers([3] * 40),
        PROBES.assign(score=PROBES.score + 8),
    ],
    ids=["inflation", "later dates", "one class", "new class", "new class in one column"],
)
def test_ordinary_drift_or_new_class_passes(runtimes, probes):
    assert not run_job(runtimes, probes, config=None).unknown.any()


def test_new_class_that_resembles_a_swap_is_rejected_but_does_not_stop():
    assert run_job(create_blob_runtimes(), generate_blobs(3), reject=0.05).unknown.all()


def test_altered_rows_are_charged_only_for_a_suspicious_batch():
    runtimes = create_blob_runtimes()
    run_job(runtimes, generate_blobs(0, seed=1))
    assert get_spent_probes(runtimes[0]) == 40
    run_job(runtimes, generate_blobs(3), config=None)
    assert get_spent_probes(runtimes[0]) > 80
