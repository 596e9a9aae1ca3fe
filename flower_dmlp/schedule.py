"""Early stopping for gossip training: which round was best, when to refit, and when to stop."""

import math
from collections.abc import Mapping

from pydantic import Field

from flower_base.storage.store import StoredSchema
from flower_dmlp.config import DmlpConfig
from flower_dmlp.messages import StepDirective, StepReport

_MIN_RELATIVE_GAIN = 0.01  # A round resets the patience if it lowers the loss by this fraction,
_MIN_FRACTION_OF_TOTAL_GAIN = 0.1  # or, with momentum and a weak signal, by this fraction of all gains so far.
_DEFAULT_PATIENCE = 10
_MIN_MOMENTUM_PATIENCE = 3  # With momentum the loss converges in about √nodes rounds.
_SMALL_VALIDATION_ROWS = 100  # On fewer rows a small gain is noise, and the earlier, simpler model is safer.
_MARGIN_ROWS = 3  # The gain that is then required, as the loss of this many rows,
_MAX_MARGIN = 0.25  # and at most this fraction of the loss.
_MIN_REFIT_ROUNDS = 6
_MIN_MOMENTUM_REFIT_ROUNDS = 2
_MAX_REFIT_ROUNDS = 30
_MAX_MOMENTUM = 0.4
_FULL_MOMENTUM_NODES = 8  # Fewer nodes use proportionally less momentum, or they would overshoot.
_MIN_PAIRED_FRACTION = 0.6  # Momentum needs this fraction of nodes paired: one that is seldom paired would overshoot.


class TrainingSchedule(StoredSchema):
    """A search for the round with the lowest validation loss, followed by a short refit on all rows."""

    max_rounds: int = Field(alias="max_rounds")
    patience: int | None = Field(alias="patience")
    refit: bool = Field(alias="refit")
    tolerance: float = Field(alias="tolerance")

    round: int = Field(default=0, alias="round")
    finished: bool = Field(default=False, alias="finished")
    best_round: int = Field(default=0, alias="best_round")
    best_loss: float | None = Field(default=None, alias="best_loss")
    last_gain_round: int = Field(default=0, alias="gain_round")
    last_gain_loss: float | None = Field(default=None, alias="gain_loss")
    refit_start: int = Field(default=0, alias="refit_start")
    refit_end: int = Field(default=0, alias="refit_end")  # 0 until the refit begins.
    node_losses: dict[str, float] = Field(default={}, alias="losses")
    # Formats 1 and 2 lack the next three keys. The first round after resuming sets them.
    first_loss: float | None = Field(default=None, alias="first_loss")
    node_count: int = Field(default=0, alias="nodes")
    use_momentum: bool | None = Field(default=None, alias="brisk")  # Once False, it stays False.

    @classmethod
    def from_config(cls, config: DmlpConfig) -> TrainingSchedule:
        """Return the schedule of a run before its first round."""
        return cls(
            max_rounds=config.max_rounds, patience=config.patience, refit=config.refit, tolerance=config.tolerance
        )

    @property
    def momentum(self) -> float:
        """The momentum of the latest round's exchanges."""
        return _MAX_MOMENTUM * min(self.node_count / _FULL_MOMENTUM_NODES, 1) if self.use_momentum else 0.0

    def get_directive(self) -> StepDirective:
        """Return the directive for the next round, or for finishing now. A refit decays the learning rate linearly."""
        if not self.refit_end:
            return StepDirective(best_round=self.best_round)
        scale = max(self.refit_end - self.round, 0) / (self.refit_end - self.refit_start + 1)
        return StepDirective(best_round=self.best_round, refit=True, learning_rate_scale=scale)

    def record_round(self, round_number: int, reports: Mapping[str, StepReport], paired_fraction: float = 1.0) -> None:
        """Advance the schedule, given the `reports` of the nodes that replied and the fraction that had a peer."""
        self.round = round_number
        self.node_count = max(self.node_count, len(reports))
        if self.use_momentum is None:
            self.use_momentum = paired_fraction >= _MIN_PAIRED_FRACTION
        self.use_momentum = self.use_momentum and all(report.is_low_dimensional for report in reports.values())
        losses = {
            name: report.validation_loss for name, report in reports.items() if report.validation_loss is not None
        }
        if self.refit_end:
            self.finished = round_number >= self.refit_end
        elif losses:
            self._update_search(losses, max(report.validation_row_count for report in reports.values()))
        elif reports:
            self.finished = all(
                report.relative_weight_change < self.tolerance and not report.diverged for report in reports.values()
            )
        self.finished |= round_number >= self.max_rounds

    def reset(self) -> None:
        """Discard the losses of earlier rounds, after a node has been removed from the federation."""
        self.node_losses = {}
        self.finished = self.round >= self.max_rounds
        # A refit has trained on the validation rows, so they cannot select a round again: the refit restarts instead.
        if not self.refit_end:
            self.best_round = 0
            self.best_loss = self.last_gain_loss = self.first_loss = None
        elif self.use_momentum:  # The usual refit with momentum is too short to rebuild the offsets.
            self._start_refit(max(2 * self.best_round, _MIN_REFIT_ROUNDS))
        else:
            self._start_refit(self._count_refit_rounds())

    def _update_search(self, losses: dict[str, float], validation_row_count: int) -> None:
        """Update the best round with the nodes' validation `losses`, and end the search if it has stalled."""
        # An absent node keeps its last loss. Otherwise a weak node's absence would look like an improvement.
        self.node_losses |= losses
        loss = math.fsum(self.node_losses.values()) / len(self.node_losses)
        margin = 0.0
        if 0 < validation_row_count < _SMALL_VALIDATION_ROWS:
            margin = min(_MARGIN_ROWS / validation_row_count, _MAX_MARGIN)
        if self.best_loss is None or loss < self.best_loss * (1 - margin):
            self.best_round = self.round
            self.best_loss = loss
        if self.first_loss is None:
            self.first_loss = loss

        min_gain = _MIN_RELATIVE_GAIN * loss
        default_patience = _DEFAULT_PATIENCE
        # Momentum shortens the patience only once the loss has fallen, since training may start on a plateau.
        if self.use_momentum and self.best_loss < self.first_loss * (1 - _MIN_RELATIVE_GAIN):
            min_gain = min(min_gain, _MIN_FRACTION_OF_TOTAL_GAIN * (self.first_loss - self.best_loss))
            default_patience = max(_MIN_MOMENTUM_PATIENCE, round(self.node_count**0.5))
        if self.last_gain_loss is None or loss < self.last_gain_loss - min_gain:
            self.last_gain_round = self.round
            self.last_gain_loss = loss

        has_stalled = self.round - self.last_gain_round >= (self.patience or default_patience)
        refit_rounds = self._count_refit_rounds()
        if not self.refit:
            self.finished = has_stalled
        elif has_stalled or self.max_rounds - self.round <= min(refit_rounds, self.max_rounds // 4):
            self._start_refit(refit_rounds)

    def _count_refit_rounds(self) -> int:
        """Return the length of the refit: a third of the rounds up to the best one, or a quarter with momentum."""
        if self.use_momentum:
            return min(max(self.best_round // 4, _MIN_MOMENTUM_REFIT_ROUNDS), _MAX_REFIT_ROUNDS)
        return min(max(self.best_round // 3, _MIN_REFIT_ROUNDS), _MAX_REFIT_ROUNDS)

    def _start_refit(self, round_count: int) -> None:
        self.refit_start = self.round
        self.refit_end = min(self.round + round_count, self.max_rounds)
