"""Split learning, as in Flower's vertical-fl example: nodes send embeddings, and the server returns gradients.

The server has the labels and the top network. For a fair comparison, this baseline uses DMLP's input encoding,
initialization, per-node penalties adapted on validation rows, early stopping, refit on all rows, and quantizer (in both
directions). A step takes one round trip instead of two. Its nodes also receive the labels for feature screening, which
in a deployment they would have to infer from the gradients.
"""

from flower_base.errors import UserError
from sim.method import JobMethod, MethodMetadata, MethodVariant
from sim.methods.split.messages import SplitConfig
from sim.methods.split.node import SplitNode
from sim.methods.split.server import SplitServer
from sim.partitions import partition_dataset
from sim.spec import RunSpec

__all__ = ["METHOD", "SplitConfig", "SplitNode", "SplitServer"]


def _prepare(spec: RunSpec) -> tuple[SplitConfig, int]:
    config = SplitConfig.parse(spec.settings)
    if spec.split not in (None, "column") or spec.model:
        raise UserError("Split learning splits by column and trains its own networks. Remove --split and --model.")
    return config, len(partition_dataset(spec.load_dataset(), "column", spec.nodes, config.overlap_ratio, config.seed))


_CANDIDATES = [
    {"learning-rate": rate, "embedding": embedding_size, "batch-size": batch_size}
    for embedding_size, batch_size in ((4, 512), (16, 512), (4, 128))
    for rate in (0.01, 0.003, 0.03)
]
_VARIANT = MethodVariant("Split learning", "Embeddings for each row, to the server", SplitConfig, {}, _CANDIDATES)
_METADATA = MethodMetadata("Split learning", SplitConfig, by_column={"split": _VARIANT})
METHOD = JobMethod(_METADATA, _prepare, lambda spec: SplitServer(spec).create_job_spec(), SplitNode, SplitNode.method)
