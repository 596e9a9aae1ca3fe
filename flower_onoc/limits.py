"""Default privacy limits. The commands show them in `--help`, so this module must not import NumPy."""

from typing import Literal

from flower_base.storage.budget_kind import BudgetKind

PROBE_BUDGET = BudgetKind("probes", window_days=365, flag="--max-probes", parameter="max_probes")
MAX_PROBES = 20_000  # Plaintext and encrypted probes together, over all jobs in the budget's window.

DEFAULT_DELTA = 1e-5

MIN_CLUSTER_SIZE = 5  # Distinct samples in a centroid, so that no centroid reveals a single sample.
SmallClassPolicy = Literal["refuse", "skip", "keep"]
