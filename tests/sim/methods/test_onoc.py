"""ON-OC with differential privacy in a simulation."""

import secrets

import numpy as np

from sim.datasets import load
from sim.run import run
from sim.spec import RunSpec


def test_private_run_reports_budget_and_class_too_small_for_it(tmp_path, monkeypatch):
    monkeypatch.setattr(secrets, "token_bytes", np.random.default_rng(0).bytes)
    digits = load("digits")
    # Class 2 has more training rows than the floor, so only the fit can skip it.
    rows = np.r_[np.flatnonzero(digits.y_train < 2), np.flatnonzero(digits.y_train == 2)[:8]]
    np.savez(tmp_path / "digits.npz", x=digits.x_train[rows], y=digits.y_train[rows])

    result = run(RunSpec(dataset=str(tmp_path / "digits.npz"), settings={"epsilon": 8, "delta": 1e-4}))

    summary = result.get_summary()
    assert (summary["epsilon"], summary["delta"]) == (8, 1e-4)
    assert summary["left_out"] == [{"node": 2, "class": "2", "rows": 6}]
    assert result.outcome.classes == [0, 1]
    assert summary["accuracy"] > 0.85
