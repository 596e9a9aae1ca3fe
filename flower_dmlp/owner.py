"""A node's local policy, which the server cannot change."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from flower_base.errors import UserError
from flower_base.storage.budget_kind import BudgetKind

if TYPE_CHECKING:
    from torch import nn

type LayerWidths = int | Sequence[int]
type CustomModule = nn.Module | Callable[[int, int], nn.Module]

ID_BUDGET = BudgetKind("ids", window_days=30, flag="--max-ids", parameter="max_ids")
VALUE_BUDGET = BudgetKind("values", window_days=365, flag="--max-values", parameter="max_values")


@dataclass(frozen=True)
class Owner:
    """A node's local options and privacy limits. No setting of the server overrides them.

    Parameters
    ----------
    share_labels_with : sequence of str, default ()
        The peers that may receive this node's labels. If any other node lacks labels, training uses the encrypted mode.
        If the nodes' ids differ or repeat, it must name the peers that have labels too.
    accept_labels_from : sequence of str, default ()
        Without labels, the peers whose labels this node accepts. It then trains by gossip, which discloses its outputs
        for every row in every round, without noise or a budget.
    allow_missing : bool, default False
        In gossip, predict with peers missing. Two sums over different sets of nodes reveal their difference.
    max_joint_units : int, default 0
        The maximum number of joint units that this node discloses to its peers.
    min_peers : int, default 1
        The minimum number of peers in a training, or in a prediction by gossip. With none, the server reads this node's
        outputs.
    task : {"classification", "regression"}, optional
        Inferred from the labels by default. Required if they are integers that could be either.
    hidden : int or sequence of int, optional
        In gossip, the widths of this node's hidden layers.
    module : torch.nn.Module or callable, optional
        A custom network, or a function ``(n_inputs, n_outputs)`` that builds one.
    allow_new_peers : bool, default False
        Work with another set of nodes than before. Two models' sums reveal their difference.
    allow_gaps : bool, default False
        Score rows in which a whole column is empty or new, treating its values as missing.
    allow_drift : bool, default False
        Score rows although a column's values, the ids' leading zeros, or the fraction of this node's ids that another
        party has, differ grossly from training.
    keep : sequence of str, default ()
        Columns or passive parties that are exempt from the check for target leakage, as they precede the label.
        ``"labels"`` accepts regression labels that look like sentinels or typing errors.
    max_ids : int, default 10,000,000
        As a passive party, the maximum number of ids that label holders may query in any 30 days, or `math.inf`.
    max_values : int, default 24
        As a passive party, the maximum number of values to disclose about each row in any 365 days, or `math.inf`.
        A training takes rounds × outputs: 6 for two classes or regression, and otherwise 4 for each class.
    score_noise : float, default 0.05
        As a passive party, the standard deviation of the noise on a new model's scores, relative to that of the scores.
        Training has three times as much. From 0, for no noise, to 1.
    out : str or Path, optional
        As the label holder in the encrypted mode, the CSV file that predictions are written to.
    share_predictions : bool, default False
        As the label holder in the encrypted mode, send the predictions and their ids to the server.

    Raises
    ------
    UserError
        If a list of names is a string, a limit is out of range, or both `hidden` and `module` are set.
    """

    share_labels_with: Sequence[str] = ()
    _: KW_ONLY
    accept_labels_from: Sequence[str] = ()
    allow_missing: bool = False
    max_joint_units: int = 0
    min_peers: int = 1
    task: Literal["classification", "regression"] | None = None
    hidden: LayerWidths | None = None
    module: CustomModule | None = None
    allow_new_peers: bool = False
    allow_gaps: bool = False
    allow_drift: bool = False
    keep: Sequence[str] = ()
    max_ids: float = 10_000_000
    max_values: float = 24
    score_noise: float = 0.05
    out: str | Path | None = None
    share_predictions: bool = False

    def __post_init__(self) -> None:
        name_lists = {
            "share_labels_with": self.share_labels_with,
            "accept_labels_from": self.accept_labels_from,
            "keep": self.keep,
        }
        for parameter, names in name_lists.items():
            if isinstance(names, str):
                raise UserError(f"`{parameter}` must be a list of names, such as [{names!r}].")
        ID_BUDGET.check_limit(self.max_ids)
        VALUE_BUDGET.check_limit(self.max_values)
        if not 0 <= self.score_noise <= 1:
            raise UserError(f"`score_noise` must be between 0 and 1, but is {self.score_noise!r}.")
        if self.hidden is not None and self.module is not None:
            raise UserError("`hidden` has no effect on a node that has a `module`. Omit one.")


SINGLE_OWNER_POLICY: dict[str, Any] = {
    "allow_gaps": True,
    "allow_drift": True,
    "share_predictions": True,
    "max_ids": math.inf,
    "max_values": math.inf,
}
"""Arguments of `Owner` for a user who holds every node's columns, and so needs no budget. The noise stays."""
