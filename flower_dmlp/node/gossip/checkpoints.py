"""The stored format of a node's gossip checkpoints."""

import numpy as np
from pydantic import Field

from flower_base.storage.store import StoredSchema
from flower_dmlp.preprocessing.arrays import NamedArrays, StoredArrays


class CheckpointMetadata(StoredSchema):
    """A checkpoint's JSON."""

    data_checksum: int = Field(alias="checksum")


class LearnerState(StoredArrays):
    """The arrays of `GossipLearner` that training changes."""

    weights: np.ndarray = Field(alias="weights")
    offset: np.ndarray = Field(alias="offset")
    velocity: np.ndarray = Field(alias="velocity")
    sent_vector: np.ndarray = Field(alias="sent")
    best_weights: np.ndarray = Field(alias="best_weights")
    best_offset: np.ndarray = Field(alias="best_offset")
    counters: np.ndarray = Field(alias="counters")  # Round, best round, divergences, whether refitting, and nodes.


class TrackingRuleState(StoredArrays):
    """The arrays that `TrackingRule` adds, besides those of `Adam.get_state`."""

    relevance: np.ndarray = Field(alias="relevance")  # (inputs,)
    log2_penalty_scale: np.ndarray = Field(alias="caution")  # (1,)
    spline_ridge: np.ndarray | None = Field(default=None, alias="ridge")  # (1,), or None without splines.


def migrate_checkpoint_arrays(arrays: NamedArrays, template: NamedArrays) -> NamedArrays:
    """Add what formats 1 and 2 lack, shaped as in the `template` state of a current learner.

    Neither format has momentum or splines, so those start at zero. Format 1 was also trained without screening.
    """
    initial_values = {"velocity": 0, "ridge": 0, "relevance": 1}
    defaults = {name: np.full_like(template[name], value) for name, value in initial_values.items() if name in template}
    migrated = defaults | arrays
    weight_count = arrays["weights"].size
    if "ridge" in template and weight_count == template["moments"].shape[1]:  # Only the MLP's weights are stored.
        for name in ("weights", "best_weights"):
            migrated[name] = np.pad(arrays[name], (0, template[name].size - weight_count))
    return migrated
