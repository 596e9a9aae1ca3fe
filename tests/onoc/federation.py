"""Small data sets and in-process federations for ON-OC's tests."""

import secrets

import numpy as np
from sklearn.datasets import load_digits

from flower_base.crypto.keys import KeyPair
from flower_base.errors import UserError
from flower_base.node.identity import NodeIdentity
from flower_base.node.runtime import NodeRuntime
from flower_base.protocol.messages import ErrorReply, HandshakeReply, HandshakeRequest
from flower_base.protocol.serialization import decode, encode
from flower_base.storage.query_budget import QueryBudget
from flower_base.transport.local import run_local_job
from flower_onoc.config import OnocConfig
from flower_onoc.limits import MAX_PROBES, PROBE_BUDGET
from flower_onoc.messages import METHOD, PREDICT_PURPOSE
from flower_onoc.node.handler import OnocNode
from flower_onoc.server.coordinator import Coordinator

TINY_CONFIG = OnocConfig(image_size=8, augment=False)


def generate_blobs(label, count=40, seed=0):
    """Return `count` Gaussian rows of four columns, around a centre that depends on `label`."""
    return np.random.default_rng([seed, label]).normal(6 * np.eye(4)[label], size=(count, 4))


def generate_blob_probes(count_per_class):
    """Return rows of the classes 0, 1 and 2 that differ from the training rows, and their labels."""
    probes = np.vstack([generate_blobs(label, count_per_class, seed=1) for label in range(3)])
    return probes, np.arange(3).repeat(count_per_class).tolist()


def load_digit_images(label, rows=slice(40)):
    digits = load_digits()
    return (digits.images[digits.target == label][rows] * 15).astype(np.uint8)


def create_runtime(name, x=None, y=None, owner=None, identity=None):
    """Create a node with the training data `(x, y)`, or one that only serves the store of `identity`."""
    identity = identity or NodeIdentity(name, seed=1)
    load_data = None if x is None else lambda: (x, y)
    return NodeRuntime(identity, OnocNode(identity, load_data, owner))


def create_blob_runtimes(count=3, size=40):
    return [create_runtime(f"node-{label}", generate_blobs(label, size), label) for label in range(count)]


def run_job(runtimes, probes=None, config=TINY_CONFIG, nodes=None, **options):
    """Train unless `config` is None, and classify `probes`. The `options` are those of `Coordinator`."""
    coordinator = Coordinator(config, nodes or len(runtimes), probes, **options)
    return run_local_job(coordinator.create_job_spec(), runtimes)


def start_job(runtime, purpose=PREDICT_PURPOSE):
    """Perform a handshake for a new job, and return the node's reply."""
    challenge = KeyPair().public_key
    request = HandshakeRequest(method=METHOD, purpose=purpose, session_id=secrets.token_bytes(16), challenge=challenge)
    return send_request(runtime, request, HandshakeReply)


def send_request(runtime, request, reply_type):
    """Return the node's reply to one message, or raise its refusal as a `UserError`."""
    reply = decode(runtime(encode(request)), [reply_type, ErrorReply])
    if isinstance(reply, ErrorReply):
        raise UserError(reply.reason)
    return reply


def get_spent_probes(runtime):
    return QueryBudget(runtime.identity.store, PROBE_BUDGET, MAX_PROBES).get_status().spent
