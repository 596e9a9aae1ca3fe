"""Measure what the messages of gossip disclose, by simple inference attacks."""

from collections.abc import Callable
from functools import partial

import numpy as np

from flower_base.evaluation.html_page import ReportSection
from flower_base.evaluation.metrics import compute_auc
from flower_base.node.runtime import NodeRuntime
from flower_base.protocol.serialization import decode
from flower_base.transport.local import run_local_job
from flower_dmlp import messages
from flower_dmlp.disclosure import compute_reconstruction_r2
from flower_dmlp.node.dispatcher import DmlpNode
from flower_dmlp.node.gossip.learner import GossipLearner
from flower_dmlp.node.gossip.training_handler import GossipTrainingHandler
from sim.methods import dmlp
from sim.reproduce import create_table_section
from sim.reproduce.dmlp.experiments import Cases, ExperimentRunner, Result, SpecFields, create_dmlp_nodes
from sim.spec import RunSpec

_KNOWN_ROW_COUNT = 100  # The attacker knows the victim's inputs for this many rows.
_MAX_ROW_COUNT = 3000

# Column titles, by result key.
_GOSSIP_COLUMNS = {
    "unsealed": "Labels, unsealed",
    "sealed": "Labels, sealed",
    "before": "Columns, no vectors",
    "partner": "Columns, partner",
    "outputs_r2": "Columns, unmasked outputs",
}


def report_gossip_leakage(runner: ExperimentRunner, cases: Cases) -> ReportSection:
    """Report what an honest-but-curious server and peer can infer from a recording of gossip training."""
    groups = {title: [partial(measure_gossip_leakage, spec=spec)] for title, spec in cases.items()}
    rows = [
        [title, str(result["columns"]), str(result["outputs"]), *(f"{result[key]:.2f}" for key in _GOSSIP_COLUMNS)]
        for title, (result,) in runner.run("Leakage", groups).items()
    ]
    note = (
        "Labels: the AUC with which the server separates one class from the rest in a node's last vector; 0.5 is "
        f"chance. Columns: the mean R² on a node's inputs, given {_KNOWN_ROW_COUNT} known rows, by ridge regression or "
        "extra trees, whichever is better: from the peer's own columns and the labels; with the vectors that it "
        "received and sent; and from the node's outputs, which masks hide from the server. A better attack may "
        "learn more."
    )
    header = ["Data", "Node's inputs", "Values a row", *_GOSSIP_COLUMNS.values()]
    return create_table_section("Leakage", header, rows, note)


def measure_gossip_leakage(spec: SpecFields) -> Result:
    """Record the first node's vectors, and measure what the server and the second node can infer."""
    run_spec = RunSpec(**{"method": "dmlp"} | spec)
    runtimes, (victim, attacker, *_) = create_dmlp_nodes(run_spec)
    learners: dict[DmlpNode, GossipLearner] = {}  # Kept here, since prediction replaces each node's handler.
    victim_ciphertexts: list[bytes] = []
    victim_vectors: list[np.ndarray] = []
    exchanged_vectors: list[np.ndarray] = []

    def add_recorder(runtime: NodeRuntime, node: DmlpNode, peer: DmlpNode) -> Callable[[bytes], bytes]:
        def handle_request(request: bytes) -> bytes:
            reply = runtime(request)
            try:
                handler = node.get_handler(GossipTrainingHandler)
            except TypeError:  # The node is not training.
                return reply
            state = handler.state
            if state.peer and state.last_reply and state.last_reply.ciphertext in reply:
                learners[node] = handler.learner
                vector = handler.learner.quantizer.decode(handler.learner.sent_vector)
                if node is victim:
                    victim_ciphertexts.append(decode(reply, [messages.StepReply]).ciphertext)
                    victim_vectors.append(vector)
                if state.peer == peer.identity.name:
                    exchanged_vectors.append(vector)
            return reply

        return handle_request

    recorders = [add_recorder(runtimes[0], victim, attacker), add_recorder(runtimes[1], attacker, victim)]
    run_local_job(dmlp.METHOD.create_job_spec(run_spec), [*recorders, *runtimes[2:]])
    learner = learners[victim]
    rows = slice(_MAX_ROW_COUNT)
    victim_inputs = learner.data.inputs[rows]
    is_positive = learner.data.targets[0] > 0
    prior = [learners[attacker].data.inputs[rows], learner.data.targets.T[rows]]
    return {
        "columns": victim_inputs.shape[1],
        "outputs": len(victim_vectors[-1]),
        "unsealed": compute_auc(is_positive, learner.rule.predict(victim_vectors[-1])[0]),
        "sealed": _compute_ciphertext_auc(victim_ciphertexts[-1], learner.sent_vector.nbytes, is_positive),
        "before": _compute_mean_r2(prior, victim_inputs),
        "partner": _compute_mean_r2(prior + [vector.T[rows] for vector in exchanged_vectors], victim_inputs),
        "outputs_r2": _compute_mean_r2([learner.rule.compute_outputs(victim_inputs).T], victim_inputs),
    }


def _compute_ciphertext_auc(ciphertext: bytes, plaintext_size: int, is_positive: np.ndarray) -> float:
    """Select the byte window that best predicts half of the labels, and return its AUC on the other half."""
    values = np.frombuffer(ciphertext, np.uint8)
    half = len(is_positive) // 2
    windows = [values[offset : offset + len(is_positive)] for offset in range(len(values) - plaintext_size + 1)]
    best_window = max(windows, key=lambda window: compute_auc(is_positive[:half], window[:half]))
    return compute_auc(is_positive[half:], best_window[half:])


def _compute_mean_r2(observations: list[np.ndarray], victim_inputs: np.ndarray) -> float:
    return float(np.nanmean(compute_reconstruction_r2(observations, victim_inputs, _KNOWN_ROW_COUNT)))
