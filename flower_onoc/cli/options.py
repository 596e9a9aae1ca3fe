"""The options that several `flower-onoc` commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from flower_base.cli.options import (
    AllowDriftOption,
    AllowGapsOption,
    AllowMissingOption,
    ColumnOptions,
    DropOption,
    EncodingOption,
    LabelOption,
    NodesOption,
    OptionGroup,
)
from flower_onoc.limits import DEFAULT_DELTA, MIN_CLUSTER_SIZE, SmallClassPolicy

DATA_HELP = "A directory of images, a table or an .npz file."
_SHARED_PANEL = "The same for every party"


@dataclass(frozen=True, kw_only=True)
class EncoderOptions(OptionGroup):
    encoder: Annotated[
        str | None,
        Option("--encoder", metavar="NAME|DIR", help="A pretrained image model.", rich_help_panel=_SHARED_PANEL),
    ] = None
    reference: Annotated[
        Path | None,
        Option("--reference", metavar="FILE", help="A public table for column scales.", rich_help_panel=_SHARED_PANEL),
    ] = None
    device: Annotated[str, Option("--device", help="cpu or cuda.")] = "cpu"


@dataclass(frozen=True, kw_only=True)
class OwnerOptions(EncoderOptions):
    """The options of a node's `Owner` that affect a fit."""

    min_cluster_size: Annotated[
        int, Option("--floor", help="The minimum number of distinct samples in a centroid.")
    ] = MIN_CLUSTER_SIZE
    target_cluster_size: Annotated[
        int | None, Option("--grain", help="Target samples per centroid. Larger values reduce membership inference.")
    ] = None
    small_classes: Annotated[
        SmallClassPolicy,
        Option("--small-classes", help="What to do with a class below --floor. A kept one's samples are recoverable."),
    ] = "refuse"
    epsilon: Annotated[
        float | None, Option("--epsilon", help="Fit with differential privacy, and spend this ε on each class.")
    ] = None
    delta: Annotated[float, Option("--delta", help="The δ of --epsilon.")] = DEFAULT_DELTA


@dataclass(frozen=True, kw_only=True)
class TrainingDataOptions(ColumnOptions):
    """How to read and label training data."""

    label_column: LabelOption = None
    class_name: Annotated[
        str | None, Option("--class", metavar="NAME", help="The class of all samples; by default the directory's name.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class QueryOptions(EncoderOptions):
    """The options of every command that queries the nodes."""

    nodes: NodesOption
    open_probes: Annotated[
        bool, Option("--open-probes", help="Send the probes to the nodes as plaintext, which is much faster.")
    ] = False
    rejection_rate: Annotated[
        float | None, Option("--reject", metavar="RATE", help="Predict `unknown`, at this false-rejection rate.")
    ] = None
    calibration_path: Annotated[
        Path | None, Option("--calibrate", metavar="PATH", help="Labelled probes to calibrate on.")
    ] = None
    label_column: LabelOption = None
    drop: DropOption = None
    encoding: EncodingOption = None
    store_directory: Annotated[
        Path | None, Option("--store", metavar="DIR", help="A directory that pins the nodes' keys between jobs.")
    ] = None
    allow_missing: AllowMissingOption = False
    allow_gaps: AllowGapsOption = False
    allow_drift: AllowDriftOption = False
