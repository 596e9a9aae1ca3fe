"""Small DMLP federations in one process, for tests of the protocol."""

import numpy as np

from flower_base.node.identity import create_seeded_identity
from flower_base.node.runtime import NodeRuntime
from flower_base.protocol.messages import ErrorReply
from flower_base.protocol.serialization import decode, encode, has_type
from flower_base.transport.local import run_local_job
from flower_dmlp.config import DmlpConfig
from flower_dmlp.node.dispatcher import DmlpNode
from flower_dmlp.node.gossip.learner import GossipLearner
from flower_dmlp.node.gossip.training_set import TrainingSet
from flower_dmlp.owner import Owner
from flower_dmlp.server.coordinator import Coordinator
from flower_dmlp.server.predictor import create_prediction_spec

SHORT_CONFIG = DmlpConfig(max_rounds=12)


def make_table(row_count=400, column_count=6, seed=0):
    """Return features and binary labels. All columns are equally informative."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, column_count))
    return x, (x.sum(axis=1) + 0.3 * rng.normal(size=row_count) > 0).astype(int)


def make_learner(config, x, y, *, n_classes, n_nodes, private_seed, **options):
    return GossipLearner(config, TrainingSet.from_data(config, x, y, n_classes, **options), n_nodes, private_seed)


def make_node(name, data=None, prediction_data=None, store=None, identity=None, **owner_options):
    identity = identity or create_seeded_identity(name, 0, sum(name.encode()), store)
    node = DmlpNode(identity, lambda: data, lambda schema: prediction_data, Owner(**owner_options))
    return NodeRuntime(identity, node)


def make_nodes(x, y, x_test, names="abc", **owner_options):
    """Return nodes that all have the labels, with the columns assigned round-robin."""
    step = len(names)
    return [
        make_node(name, (x[:, index::step], y), x_test[:, index::step], **owner_options)
        for index, name in enumerate(names)
    ]


def train_model(nodes, config=SHORT_CONFIG, on_round=None, **options):
    return run_local_job(Coordinator(config, len(nodes), **options).create_job_spec(), nodes, on_round)


def predict_rows(training, nodes, **options):
    return run_local_job(create_prediction_spec(training, **options), nodes)


def get_error_reason(node, request):
    return decode(node(encode(request)), [ErrorReply]).reason


def decode_messages(traffic, message_type):
    return [decode(data, [message_type]) for data in traffic if has_type(data, message_type)]


def rewrite_requests(node, request_type, **fields):
    """Wrap `node` so that it receives each request of `request_type` with other `fields`, as from a faulty server."""

    def handle_request(request):
        if has_type(request, request_type):
            request = encode(decode(request, [request_type]).model_copy(update=fields))
        return node(request)

    return handle_request


def record_traffic(node, messages):
    """Wrap `node` so that each encoded request and reply is appended to `messages`."""

    def handle_request(request):
        reply = node(request)
        messages.extend([request, reply])
        return reply

    return handle_request
