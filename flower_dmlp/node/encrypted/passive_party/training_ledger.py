"""What a passive party has answered in one training, from which the training's cost in values follows."""

from collections import Counter
from collections.abc import Iterable

from pydantic import Field

from flower_base.storage.store import StoredSchema
from flower_dmlp.messages import ProtocolPosition
from flower_dmlp.node.encrypted.messages import ProductRequest


class TrainingLedger(StoredSchema):
    """A *branch* is the training with one list of nodes. After a party is lost, it continues on another branch."""

    id_count: int | None = Field(default=None, alias="ids")  # How many the label holder asked about, once it has.
    positions: dict[str, ProtocolPosition] = Field(default_factory=dict, alias="positions")
    """By branch, the last position that was answered."""
    vector_counts: dict[str, dict[str, int]] = Field(default_factory=dict, alias="vectors")
    """By "BRANCH STEP", and then by "SIDE BLOCK", the number of vectors that were multiplied."""
    model_ids: dict[str, str] = Field(default_factory=dict, alias="models")
    """By "BRANCH ROUNDS", the model that was stored after that many rounds."""
    stored_vector_count: int = Field(default=0, alias="stored")

    @property
    def value_count(self) -> int:
        """The cost: the most vectors on any one side and block, and the stored ones that exceed one step's.

        An honest label holder stores a combination of the vectors that it has paid for, one for each output.
        """
        totals: Counter[str] = Counter()
        output_count = 0
        for counts in self.vector_counts.values():
            totals.update(counts)
            output_count = max(output_count, *counts.values())
        return max(totals.values(), default=0) + max(self.stored_vector_count - output_count, 0)

    def add_products(self, branch: str, products: Iterable[ProductRequest]) -> None:
        """Count `products` in the last step of `branch`."""
        for product in products:
            for side in product.operands:
                counts = self.vector_counts.setdefault(f"{branch} {self.positions[branch].step}", {})
                key = f"{side} {product.block_index}"
                counts[key] = counts.get(key, 0) + product.vector_count
