"""The public settings of a DMLP run, which the server sends to every node."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from flower_base.errors import UserError
from flower_base.settings import Settings

ENCRYPTED_MODE_SETTINGS = {"seed", "max_rounds", "max_absence", "overlap_ratio"}

Activation = Literal["relu", "sigmoid", "tanh", "linear"]


class DmlpConfig(Settings):
    """Settings of consensus-based multi-layer perceptrons.

    Each field is a keyword argument, and `docs/settings.md` lists them all. `preset` selects the defaults. The
    encrypted mode accepts only `seed`, `max_rounds`, `max_absence` and `overlap_ratio`.
    """

    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "default": {},
        "paper": {
            "max_rounds": 800,
            "hidden_units": 10,
            "learning_rate": 0.5,
            "weight_decay": 0.0,
            "sparsity": 0.0,
            "validation_fraction": 0.0,
            "refit": False,
            "vector_bits": 32,
        },
    }

    preset: Literal["default", "paper"] = Field(
        "default", description="`default` tracks the mean of all nodes' logits; `paper` is Algorithm 1."
    )
    seed: int = Field(0, ge=0, lt=2**63, description="Public seed of the matchings and the validation split.")
    topology: str = Field(
        "complete", description="Communication graph: complete, ring, star, regular:D, or edges such as a-b,b-c."
    )
    gossip: bool = Field(True, description="Use the peers' vectors. If false, each network trains alone.")
    max_rounds: int = Field(
        200, ge=1, description="Maximum training rounds, including the refit. The encrypted mode uses at most 6."
    )
    max_absence: int = Field(20, ge=0, description="Consecutive rounds that a node may miss before it is removed.")
    overlap_ratio: float = Field(
        0.0, ge=0, le=1, description="In a simulation, the fraction of columns that all nodes hold."
    )

    hidden_units: int = Field(
        32, ge=1, le=4096, description="Width of a hidden layer, unless the node's owner sets it."
    )
    hidden_layers: int = Field(1, ge=0, le=16, description="Number of hidden layers, unless the node's owner sets it.")
    activation: Activation = Field("relu", description="The hidden units' activation.")
    loss: Literal["cross-entropy", "squared"] = Field(
        "cross-entropy", description="Loss on class probabilities. Regression uses the squared loss."
    )
    joint_units: int = Field(
        0,
        ge=0,
        le=512,
        description="Extra outputs per row that learn interactions between nodes' columns. Peers see them too.",
    )

    learning_rate: float = Field(
        0.03, gt=0, le=1000, description="Step size of Adam, or of gradient descent under `paper`."
    )
    local_steps: int = Field(
        10, ge=1, le=10_000, description="Minimum Adam steps per round; large data sets take more. `paper` takes one."
    )
    batch_size: int = Field(512, ge=1, description="Rows per Adam step. `paper` takes all rows at once.")
    weight_decay: float = Field(0.1, ge=0, le=1000, description="L2 penalty on the first layer, at one column per row.")
    sparsity: float = Field(
        0.25, ge=0, le=1000, description="Group-lasso penalty, which suppresses uninformative columns."
    )

    validation_fraction: float = Field(
        0.15, ge=0, le=0.5, description="Fraction of the rows held out to select the best round."
    )
    patience: int | None = Field(
        None,
        ge=1,
        description="Early stopping after this many rounds without a better validation loss. By default 10, "
        "or √nodes and at least 3 with momentum.",
    )
    refit: bool = Field(
        True, description="From the best round, train briefly on all rows with a decaying learning rate."
    )
    tolerance: float = Field(
        1e-4, ge=0, description="Without validation rows, stop when no node's weights change by this fraction."
    )
    vector_bits: Annotated[Literal[4, 8, 16, 32], BeforeValidator(int)] = Field(
        8, description="Bits per relayed value. Regression takes at least 16."
    )

    def check_encrypted_mode_settings(self) -> None:
        """Raise `UserError` if a setting that applies only to gossip differs from its default."""
        changed = self.model_dump(by_alias=True, exclude_defaults=True, exclude=ENCRYPTED_MODE_SETTINGS)
        if changed:
            raise UserError(
                f"In the encrypted mode these settings have no use: {', '.join(changed)}. Omit them or, to train by "
                "gossip, start the label holder with --share-labels-with, and the others with --accept-labels-from."
            )

    def get_hidden_widths(self) -> tuple[int, ...]:
        """Return the widths of the hidden layers."""
        return (self.hidden_units,) * self.hidden_layers
