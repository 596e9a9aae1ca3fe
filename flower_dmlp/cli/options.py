"""The options that several `flower-dmlp` commands share."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from flower_base.cli.options import (
    AllowDriftOption,
    AllowGapsOption,
    AllowMissingOption,
    ColumnOptions,
    LabelOption,
    ModelOption,
    OptionGroup,
    parse_limit,
    split_names,
)
from flower_base.errors import UserError
from flower_dmlp.owner import Owner

PRIVACY_PANEL = "Privacy"

_limit_option = partial(Option, parser=parse_limit, metavar="COUNT", rich_help_panel=PRIVACY_PANEL)

LocalNameOption = Annotated[str | None, Option("--name", help="Also run the node of this name, with --data and --id.")]
TrainingDataOption = Annotated[Path | None, Option("--data", metavar="FILE", help="The table to train on.")]
WeightOption = Annotated[str | None, Option("--weight", metavar="COLUMN", help="The column of sample weights.")]
BalancedOption = Annotated[bool, Option("--balanced", help="Predict as if the classes were equally common.")]
AllowNewPeersOption = Annotated[
    bool, Option("--allow-new-peers", help="Work with another set of nodes.", rich_help_panel=PRIVACY_PANEL)
]
MaxIdsOption = Annotated[
    float, _limit_option("--max-ids", help="As a passive party: the ids to answer in any 30 days, or inf.")
]
MaxValuesOption = Annotated[
    float, _limit_option("--max-values", help="As a passive party: the rounds × outputs in any 365 days, or inf.")
]
ScoreNoiseOption = Annotated[
    float,
    Option(
        "--score-noise",
        min=0,
        max=1,
        help="As a passive party: the relative noise on a new model's scores.",
        rich_help_panel=PRIVACY_PANEL,
    ),
]


@dataclass(frozen=True, kw_only=True)
class TableOptions(ColumnOptions):
    """How to read a training table."""

    label: LabelOption = None
    task: Annotated[
        Literal["classification", "regression"] | None,
        Option("--task", help="Required if the labels are integers that could be either."),
    ] = None
    weight: WeightOption = None
    validate_groups: Annotated[
        str | None, Option("--validate-groups", metavar="COLUMN", help="Validate on whole groups, such as branches.")
    ] = None
    validate_latest: Annotated[
        str | None, Option("--validate-latest", metavar="COLUMN", help="Validate on the latest dates or numbers.")
    ] = None

    def get_values_by_flag(self) -> dict[str, object]:
        """Return the options' values, for `check_local_node_options`."""
        return {
            "--label": self.label,
            "--drop": self.drop,
            "--text": self.text,
            "--number": self.number,
            "--date": self.date,
            "--encoding": self.encoding,
            "--task": self.task,
            "--weight": self.weight,
            "--validate-groups": self.validate_groups,
            "--validate-latest": self.validate_latest,
        }


@dataclass(frozen=True, kw_only=True)
class PolicyOptions(OptionGroup):
    """The policy of a node that trains."""

    keep: Annotated[
        list[str] | None,
        Option(
            "--keep",
            metavar="COLUMN",
            help="Use this column or passive party despite suspected target leakage. `labels` accepts outlying labels.",
        ),
    ] = None
    hidden: Annotated[
        list[int] | None, Option("--hidden", min=1, max=4096, help="In gossip, a hidden layer's width. Repeatable.")
    ] = None
    share_labels_with: Annotated[
        list[str] | None,
        Option(
            "--share-labels-with",
            metavar="NAMES",
            help="The peers that may receive the labels.",
            rich_help_panel=PRIVACY_PANEL,
        ),
    ] = None
    accept_labels_from: Annotated[
        list[str] | None,
        Option(
            "--accept-labels-from",
            metavar="NAMES",
            help="Without labels: train by gossip, which discloses far more, on these peers' labels.",
            rich_help_panel=PRIVACY_PANEL,
        ),
    ] = None
    allow_new_peers: AllowNewPeersOption = False
    max_joint_units: Annotated[
        int,
        Option("--max-joint-units", min=0, help="The joint units to disclose to peers.", rich_help_panel=PRIVACY_PANEL),
    ] = Owner.max_joint_units
    max_ids: MaxIdsOption = Owner.max_ids
    max_values: MaxValuesOption = Owner.max_values
    score_noise: ScoreNoiseOption = Owner.score_noise
    private_seed: Annotated[
        int | None,
        Option("--private-seed", min=0, help="Seeds the weights; by default a secret.", rich_help_panel=PRIVACY_PANEL),
    ] = None

    def create_owner(self, table: TableOptions) -> Owner:
        """Return the `Owner` for these options, with the task of `table`."""
        return Owner(
            share_labels_with=split_names(",".join(self.share_labels_with or ())),
            accept_labels_from=split_names(",".join(self.accept_labels_from or ())),
            max_joint_units=self.max_joint_units,
            task=table.task,
            hidden=self.hidden,
            allow_new_peers=self.allow_new_peers,
            keep=self.keep or (),
            max_ids=self.max_ids,
            max_values=self.max_values,
            score_noise=self.score_noise,
        )

    def get_values_by_flag(self) -> dict[str, object]:
        """Return the values of the options without a default, for `check_local_node_options`."""
        return {
            "--keep": self.keep,
            "--hidden": self.hidden,
            "--share-labels-with": self.share_labels_with,
            "--accept-labels-from": self.accept_labels_from,
            "--private-seed": self.private_seed,
        }


@dataclass(frozen=True, kw_only=True)
class QuerierOptions(OptionGroup):
    """The options of every command that uses a stored model."""

    model_id: ModelOption = None
    allow_missing: AllowMissingOption = False
    allow_gaps: AllowGapsOption = False
    allow_drift: AllowDriftOption = False
    allow_new_peers: AllowNewPeersOption = False

    def create_owner(self, max_ids: float = Owner.max_ids) -> Owner:
        """Return the local node's policy. The node and the coordinator are one party, so it withholds no output."""
        return Owner(
            allow_missing=True,
            share_predictions=True,
            allow_gaps=self.allow_gaps,
            allow_drift=self.allow_drift,
            allow_new_peers=self.allow_new_peers,
            max_ids=max_ids,
        )


def check_local_node_options(name: str | None, data: Path | None, values_by_flag: Mapping[str, object]) -> None:
    """Raise `UserError` if `--name` lacks `--data`, or if `--data` or a flag in `values_by_flag` lacks `--name`."""
    if name:
        if not data:
            raise UserError("With --name, this command also runs that party's node. Pass --data too.")
        return
    for flag, value in {"--data": data, **values_by_flag}.items():
        if value:
            raise UserError(f"{flag} configures a party's node. Pass --name too, or pass {flag} to that party's node.")
