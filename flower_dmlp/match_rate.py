"""Detects a party that has far fewer of the queried ids than it had in training, as after a partial export."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from flower_base.files.drift import has_missing_rate_drift
from flower_dmlp.prediction import Prediction
from flower_dmlp.rows import ID_MISMATCH_HINT, MAX_SAMPLE_ROWS, subsample_evenly

_MIN_RETAINED_FRACTION = 0.5
_MIN_BASELINE_RATE = 0.3  # New customers are often unknown to a party. Detection then takes at least 12 ids.
_WINDOW_IDS = 256  # A service tests each request together with this many earlier ids.


class MatchRateMonitor:
    """Compares the fraction of ids that each party has with its rate in `training_rates`. Others are not tested."""

    def __init__(self, training_rates: Mapping[str, float]) -> None:
        self._training_rates = training_rates
        self._recent_matches: dict[str, dict[str, bool]] = {party: {} for party in training_rates}
        self._low_rates: dict[str, float] = {}
        self._unmatched_masks: dict[str, np.ndarray] = {}  # For each party in `_low_rates`, over the latest batch.

    def add_batch(
        self, ids: Sequence[str], membership: Mapping[str, np.ndarray], is_counted: np.ndarray | None = None
    ) -> None:
        """Test a batch. `membership` has, for each party that answered, a mask of the `ids` that it has.

        `is_counted` selects the ids that count towards the rates, by default all.
        """
        low_rates = {}
        counted_rows = np.arange(len(ids)) if is_counted is None else np.flatnonzero(is_counted)
        sample = subsample_evenly(counted_rows, MAX_SAMPLE_ROWS)
        sample_ids = [ids[index] for index in sample]
        for party in (party for party in self._training_rates if party in membership):
            is_matched = membership[party][sample].tolist()
            matches = self._recent_matches[party] | dict(zip(sample_ids, is_matched, strict=True))
            self._recent_matches[party] = dict(list(matches.items())[-_WINDOW_IDS:])
            match_count = sum(matches.values())
            if has_missing_rate_drift(
                len(matches) - match_count,
                len(matches),
                1 - self._training_rates[party],
                retained_fraction=_MIN_RETAINED_FRACTION,
                min_baseline_rate=_MIN_BASELINE_RATE,
            ):
                low_rates[party] = match_count / len(matches)
        self._low_rates = low_rates
        self._unmatched_masks = {party: ~membership[party] for party in low_rates}

    def describe_problem(self, local_node: str) -> str:
        """Return which parties have too few ids, or "" if none has. `local_node` is the one whose ids were queried."""
        if not self._low_rates:
            return ""
        rates = " ".join(
            f"{party} has {rate:.0%} of the ids to predict, against {self._training_rates[party]:.0%} in training."
            for party, rate in self._low_rates.items()
        )
        return (
            f"{rates} Check that the exports are complete. {ID_MISMATCH_HINT} If the ids really are unknown there, "
            f"start {local_node} with --allow-drift, or pass `Owner(allow_drift=True)`."
        )

    def withhold_unmatched(self, prediction: Prediction) -> Prediction:
        """Return the `prediction` of the latest batch, with no values for rows that a party with too few ids lacks."""
        for party, is_unmatched in self._unmatched_masks.items():
            values = prediction.values.copy()
            values[is_unmatched] = np.nan
            prediction = replace(
                prediction,
                values=values,
                status=np.where(is_unmatched, f"missing at {party}; too few ids match", prediction.status),
                attributions={
                    name: np.where(is_unmatched, np.nan, column) for name, column in prediction.attributions.items()
                },
            )
        return prediction
