import numpy as np
import pytest
from scipy import sparse

from sim.datasets import Dataset
from sim.pooled.models import COLUMN_BASELINES
from sim.spec import RunSpec


@pytest.mark.parametrize(
    ("name", "settings"), [("forest", {"trees": 30}), ("xgboost", {"trees": 30}), ("best-party", {"max-rounds": 5})]
)
def test_baseline_finds_signal_in_sparse_columns(name, settings):
    y = np.arange(200) % 2
    x = sparse.hstack([sparse.random(200, 99, 0.02, rng=0), sparse.csr_matrix(y[:, None])], "csr")

    class SparseSpec(RunSpec):
        def load_dataset(self):
            return Dataset("sparse", x[:150], y[:150], x[150:], y[150:])

    baseline = COLUMN_BASELINES[name]
    outcome = baseline.fit(SparseSpec(nodes=3), baseline.config.parse(settings))
    assert np.mean(outcome.predictions == y[150:]) > 0.9
