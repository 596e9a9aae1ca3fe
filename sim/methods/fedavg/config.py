"""The settings of the weight-averaging baselines."""

from typing import Literal

from pydantic import Field

from flower_base.settings import Settings
from sim.methods.features import FeatureConfig, PrivateFeatureConfig

LEARNING_RATE_CANDIDATES = [{"learning-rate": rate} for rate in (0.03, 0.01, 0.003)]
_OPTIMIZER_DESCRIPTION = "The local optimizer. Its state is reset in each round."


class AveragingConfig(Settings):
    """Settings of Flower's stock FedAvg that are independent of the model."""

    preset: Literal["default"] = Field("default", description="The only preset.")
    seed: int = Field(0, ge=0, lt=2**63, description="Seed of the initial weights and the batches.")
    max_rounds: int = Field(20, ge=1, description="Number of training rounds. The best round's weights are kept.")
    local_epochs: int = Field(1, ge=1, description="Epochs over a node's rows per round.")
    min_steps: int = Field(20, ge=1, description="Minimum steps per round. A small node repeats its rows.")
    batch_size: int = Field(64, ge=2, description="Rows per step.")
    optimizer: Literal["sgd", "adam"] = Field("sgd", description=_OPTIMIZER_DESCRIPTION)
    learning_rate: float = Field(0.03, gt=0, le=1000, description="Learning rate of the optimizer.")
    momentum: float = Field(0.9, ge=0, lt=1, description="Momentum of `sgd`.")
    weight_decay: float = Field(1e-5, ge=0, description="L2 penalty on all weights.")
    validation_fraction: float = Field(
        0.1, gt=0, le=0.5, description="Fraction of each node's rows that is held out to select the best round."
    )


class FedAvgConfig(AveragingConfig):
    """Settings of FedAvg on a neural network."""

    hidden_units: int = Field(128, ge=1, le=2**16, description="Width of the dense hidden layer.")
    overlap_ratio: float = Field(0.0, ge=0, le=1, description="Column splits: fraction of columns that all nodes have.")


class HeadConfig(AveragingConfig, FeatureConfig):
    """Settings of FedAvg on a linear head."""

    optimizer: Literal["sgd", "adam"] = Field("adam", description=_OPTIMIZER_DESCRIPTION)
    learning_rate: float = Field(0.01, gt=0, le=1000, description="Learning rate of the optimizer.")


class PrivateHeadConfig(AveragingConfig, PrivateFeatureConfig):
    """Settings of FedAvg on a linear head, with Flower's server-side fixed clipping."""

    max_rounds: int = Field(1, ge=1, description="Number of training rounds. The noise grows with its square root.")
    learning_rate: float = Field(1.0, gt=0, le=1000, description="Learning rate of the optimizer.")
    clipping_norm: float = Field(1.0, gt=0, description="Bound on the L2 norm of a node's update in one round.")


class FedProxConfig(FedAvgConfig):
    """Settings of Flower's stock FedProx."""

    proximal_mu: float = Field(0.1, gt=0, description="Weight of the penalty on the distance from the global weights.")
