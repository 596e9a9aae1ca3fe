"""The label holder's chunked exchange with the passive parties, for training and prediction.

Each step of the protocol is a list of tasks. A `Chunk` is as many of them as fit in one round trip.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from flower_base.crypto.bfv import QUERY_CIPHERTEXT_BYTES, SecretKey
from flower_base.crypto.encrypted_matmul import TileLayout, decrypt_product
from flower_base.crypto.secure_channel import SecureChannel
from flower_dmlp.messages import ProtocolPosition
from flower_dmlp.node.encrypted import messages
from flower_dmlp.node.encrypted.messages import LabelHolderRequest, PassivePartyReply, ProductReply
from flower_dmlp.rows import split_into_batches

MAX_CHUNK_BYTES = 2**26  # A chunk exceeds it only if its single task does.
MAX_SLICE_VALUES = 2**20  # The most rows × outputs in one product, which bounds its time and memory.
_BLINDED_ID_BYTES = 32
_TAG_BYTES = 16


class ProductSlice(NamedTuple):
    """The part of a product that covers one block of a passive party's `rows` and one group of `outputs`."""

    block_index: int
    rows: slice
    group_index: int
    outputs: slice
    layout: TileLayout

    def decrypt_gradient(self, key: SecretKey, reply: ProductReply, scales: np.ndarray) -> np.ndarray:
        """Return this slice of Fᵀr as (outputs, features), given the `scales` by which r was quantized."""
        quantized = decrypt_product(key, self.layout, "left", reply.results.get("left", []))
        return np.asarray(quantized / (scales[self.outputs] * messages.FEATURE_SCALE))

    def decrypt_scores(self, key: SecretKey, reply: ProductReply) -> MaskedSlice:
        """Return this slice of F d, still under the masks of its rows."""
        values = decrypt_product(key, self.layout, "right", reply.results.get("right", []))
        return MaskedSlice(self.rows, self.outputs, reply.nonce, values)


class MaskedSlice(NamedTuple):
    """Quantized scores as (`outputs`, `rows`), each under a mask that follows from `nonce` and its row's secret."""

    rows: slice
    outputs: slice
    nonce: bytes
    values: np.ndarray


class Task(NamedTuple):
    """Work for one passive party. `byte_count` bounds its size in either direction."""

    party: str
    byte_count: int
    product_slice: ProductSlice | None = None


class Chunk:
    """Those of a step's `tasks` that are sent together, starting at `position`."""

    def __init__(self, channel: SecureChannel, position: ProtocolPosition, tasks: Sequence[Task]) -> None:
        pending = tasks[position.task_index :]
        cumulative_bytes = np.cumsum([task.byte_count for task in pending])
        selected = pending[: max(int((cumulative_bytes <= MAX_CHUNK_BYTES).sum()), 1)]
        self.end_index = position.task_index + len(selected)
        self.ends_step = self.end_index == len(tasks)
        self.next_position = position.advance(len(selected), len(tasks))
        self._channel = channel
        self._position = position
        self._slices_by_party: dict[str, list[ProductSlice]] = {task.party: [] for task in selected}
        for task in selected:
            if task.product_slice:
                self._slices_by_party[task.party].append(task.product_slice)

    def encrypt_requests(
        self, create_request: Callable[[str, list[ProductSlice]], LabelHolderRequest]
    ) -> dict[str, bytes]:
        """Encrypt `create_request(party, slices)` for each party that has a task in this chunk."""
        return {
            party: self._channel.encrypt(create_request(party, slices), party, self._position)
            for party, slices in self._slices_by_party.items()
        }

    def decrypt_replies(
        self, ciphertexts: Mapping[str, bytes]
    ) -> list[tuple[str, list[ProductSlice], PassivePartyReply]]:
        """Return each such party with its slices and its reply."""
        replies = []
        for party, slices in self._slices_by_party.items():
            reply = self._channel.decrypt(ciphertexts.get(party, b""), PassivePartyReply, party, self._position)
            replies.append((party, slices, reply))
        return replies


def create_match_task(party: str, id_count: int, party_row_count: int) -> Task:
    """Create the intersection of the label holder's `id_count` ids with those of `party`."""
    return Task(party, _BLINDED_ID_BYTES * id_count + _TAG_BYTES * party_row_count)


def create_product_tasks(
    party: str, row_count: int, feature_count: int, output_groups: list[slice], tile_widths: list[int] | None = None
) -> list[Task]:
    """Split a product with the (`row_count`, `feature_count`) matrix of `party` into tasks.

    `tile_widths` are those of each group's stored weights. By default each slice gets its best layout.
    """
    tasks = []
    for block_index, rows in enumerate(messages.split_into_blocks(row_count)):
        for group_index, outputs in enumerate(output_groups):
            shape = (outputs.stop - outputs.start, rows.stop - rows.start, feature_count)
            if tile_widths is None:
                layout = TileLayout.from_shape(*shape)
            else:
                layout = TileLayout(*shape, tile_widths[group_index])
            byte_count = sum(layout.grid_shape) * QUERY_CIPHERTEXT_BYTES
            tasks.append(Task(party, byte_count, ProductSlice(block_index, rows, group_index, outputs, layout)))
    return tasks


def group_outputs(row_count: int, output_count: int) -> list[slice]:
    """Split the outputs into the groups that share a ciphertext, for a passive party with `row_count` rows."""
    block_rows = min(max(row_count, 1), messages.BLOCK_ROWS)
    return split_into_batches(output_count, max(MAX_SLICE_VALUES // block_rows, 1))
