"""The label holder's checkpoint."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pydantic import Field

from flower_base.crypto.bfv import SecretKey
from flower_base.storage.store import Record, StoredSchema
from flower_dmlp.messages import Phase, ProtocolPosition
from flower_dmlp.node.encrypted.label_holder.learner import LabelHolderLearner
from flower_dmlp.node.encrypted.label_holder.row_alignment import RowAlignment
from flower_dmlp.node.encrypted.label_holder.training_rows import TrainingRows
from flower_dmlp.node.model_records import add_prefix, select_prefixed
from flower_dmlp.rows import require_same_checksum

_LEARNER_ARRAY_PREFIX = "learner"
_SECRET_KEY_ARRAY = "key"
_START_POSITION = ProtocolPosition(Phase.MATCHING)


class CheckpointMetadata(StoredSchema):
    learner: dict[str, Any] = Field(alias="learner")
    passive_parties: list[str] = Field(alias="partners")
    position: ProtocolPosition = Field(alias="turn")
    data_checksum: int = Field(alias="checksum")


@dataclass
class TrainingState:
    """All that the next chunk of a training needs, besides the label holder's rows."""

    learner: LabelHolderLearner
    secret_key: SecretKey
    passive_parties: list[str]
    position: ProtocolPosition = _START_POSITION
    alignments: dict[str, RowAlignment] = field(default_factory=dict)

    @classmethod
    def from_record(cls, record: Record, rows: TrainingRows, module: Any) -> TrainingState:
        """Read the result of `to_record`, or raise `RemoteSafeError` if `rows` have changed since."""
        metadata = CheckpointMetadata.model_validate(record.meta)
        require_same_checksum(metadata.data_checksum, rows.checksum)
        learner_record = Record(metadata.learner, select_prefixed(_LEARNER_ARRAY_PREFIX, record.arrays))
        learner = LabelHolderLearner.from_record(learner_record, rows, module)
        alignments = {party: RowAlignment.from_arrays(party, record.arrays) for party in learner.subspaces}
        secret_key = SecretKey(record.arrays[_SECRET_KEY_ARRAY].tobytes())
        return cls(learner, secret_key, metadata.passive_parties, metadata.position, alignments)

    def to_record(self) -> Record:
        learner_record = self.learner.to_record()
        arrays = add_prefix(_LEARNER_ARRAY_PREFIX, learner_record.arrays)
        arrays[_SECRET_KEY_ARRAY] = np.frombuffer(self.secret_key.serialized, np.uint8)
        for party, alignment in self.alignments.items():
            arrays |= alignment.to_arrays(party)
        metadata = CheckpointMetadata(
            learner=learner_record.meta,
            passive_parties=self.passive_parties,
            position=self.position,
            data_checksum=self.learner.rows.checksum,
        )
        return Record(metadata.model_dump(), arrays)

    def retain_parties(self, passive_parties: list[str]) -> None:
        """Continue with only `passive_parties`, from the start of the current step."""
        self.passive_parties = passive_parties
        self.position = ProtocolPosition(self.position.step)
        self.alignments = {party: self.alignments[party] for party in self.alignments if party in passive_parties}
        self.learner.retain_parties(passive_parties)
