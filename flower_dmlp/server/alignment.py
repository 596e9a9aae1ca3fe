"""The server's part of sample alignment: validates the nodes' metadata, and relays the matching of their ids."""

import logging
from collections.abc import Iterator, Mapping

from flower_base.errors import UserError, format_bullet_list
from flower_base.protocol.serialization import ProtocolMessage
from flower_base.protocol.workflow import Job, Replies, Round
from flower_dmlp import messages as m
from flower_dmlp.rows import ID_MISMATCH_HINT

log = logging.getLogger(__name__)

_LOW_OVERLAP_FRACTION = 0.25  # A smaller overlap usually means that the nodes format their ids differently.


class NodeRestartedError(UserError):
    """A node lost its run state. A training run then returns to its last checkpoint."""

    def __init__(self, node: str) -> None:
        super().__init__(f"{node} restarted during the job. Run the job again.")
        self.node = node


def check_restarts[P: ProtocolMessage](replies: Replies[P]) -> None:
    """Raise `NodeRestartedError` if any node reports a restart."""
    for name, failure in replies.failures.items():
        if failure.code == "restarted":
            raise NodeRestartedError(name)


def send_to_all[P: ProtocolMessage](
    requests: Mapping[str, ProtocolMessage], reply_type: type[P], activity: str = "Aligning rows"
) -> Job[dict[str, P]]:
    """Run one round of a job's setup, in which every node must reply."""
    replies = yield Round(requests, reply_type, activity=activity)
    check_restarts(replies)
    return replies.require_all("The job cannot start:")


def choose_leader(metadata: Mapping[str, m.NodeMetadata]) -> str:
    """Return the node that determines the rows and labels, or raise a `UserError` that lists every incompatibility."""
    if problems := list(_find_incompatibilities(metadata)):
        raise UserError(format_bullet_list("These nodes cannot train together:", problems))
    unlabeled = {name for name, node in metadata.items() if not node.has_labels}

    def rank_candidate(name: str) -> tuple[bool, bool, int, int]:
        node = metadata[name]
        passive_count = len(unlabeled - set(node.shares_labels_with))
        refusal_count = len(_list_refusing_nodes(metadata, name))
        return not node.has_repeated_ids, not node.has_custom_split, passive_count, refusal_count

    return min((name for name in metadata if name not in unlabeled), key=rank_candidate)


def _list_refusing_nodes(metadata: Mapping[str, m.NodeMetadata], leader: str) -> list[str]:
    """Return the nodes without labels that do not accept those of `leader`."""
    return [name for name, node in metadata.items() if not (node.has_labels or leader in node.accepts_labels_from)]


def _find_incompatibilities(metadata: Mapping[str, m.NodeMetadata]) -> Iterator[str]:
    if not any(node.has_labels for node in metadata.values()):
        yield "No node has labels. Start the node that has them with --label COLUMN."
    without_ids = [name for name, node in metadata.items() if not node.has_ids]
    if 0 < len(without_ids) < len(metadata):
        yield f"{', '.join(without_ids)} gave no ids, and the other nodes did. Provide ids at every node."
    elif without_ids and len({node.row_count for node in metadata.values()}) > 1:
        yield format_row_count_mismatch({name: node.row_count for name, node in metadata.items()})


def format_row_count_mismatch(row_counts: Mapping[str, int]) -> str:
    """Return the error message for nodes without ids whose `row_counts` differ."""
    counts = ", ".join(f"{name} {count:,}" for name, count in row_counts.items())
    return f"Without ids, rows are matched by position, but the row counts differ: {counts}. Provide ids."


def requires_encrypted_mode(metadata: Mapping[str, m.NodeMetadata]) -> bool:
    """Return whether any node has no labels and may not receive them from the leader.

    Raise `UserError` if the owners' choices fit neither mode. The nodes enforce them too, but only once the job opens.
    """
    leader = choose_leader(metadata)
    recipients = metadata[leader].shares_labels_with
    labeled = [name for name, node in metadata.items() if node.has_labels]
    passive = [name for name in metadata if name not in labeled and name not in recipients]
    if passive and len(labeled) > 1:
        raise UserError(
            f"{', '.join(labeled)} each have labels, but {passive[0]} may not receive them, and the encrypted mode "
            "has only one label holder. Start the others without --label, and --drop that column. Or, for gossip, "
            f"start one of them with --share-labels-with {','.join(passive)}, and {', '.join(passive)} with "
            "--accept-labels-from and that node's name."
        )
    if not passive and (refusing_nodes := _list_refusing_nodes(metadata, leader)):
        refusal = f"{', '.join(refusing_nodes)}: {m.format_gossip_refusal(leader)}"
        raise UserError(format_bullet_list("These nodes cannot train together:", [refusal]))
    return bool(passive)


def match_ids[R: (m.AlignmentReply, m.ListRowsReply)](
    leader: str, request: m.AlignmentRequest, reply_type: type[R]
) -> Job[R]:
    """Send `request` to the leader, relay any private set intersections that it starts, and return its final reply."""
    reply = (yield from send_to_all({leader: request}, reply_type))[leader]
    if not reply.queries:
        return reply
    queries = {name: m.IntersectRequest(ciphertext=query) for name, query in reply.queries.items()}
    intersections = yield from send_to_all(queries, m.EncryptedReply)
    responses = {name: intersection.ciphertext for name, intersection in intersections.items()}
    request = request.model_copy(update={"responses": responses})
    return (yield from send_to_all({leader: request}, reply_type))[leader]


def check_overlap(alignment: m.AlignmentReply, row_counts: Mapping[str, int], leader: str) -> None:
    """Log the nodes' overlap if it is partial, and raise `UserError` if the leader found it too small to train on."""
    common_count = alignment.common_id_count
    if common_count >= max(row_counts.values()):
        return
    details = [f"{leader} has {row_counts[leader]:,} rows."]
    for name, overlap_count in alignment.overlap_counts.items():
        details.append(f"{name} has {row_counts[name]:,} rows, {overlap_count:,} of them in common with {leader}.")
    if not alignment.ciphertexts:
        headline = f"Only {common_count:,} ids are common to all nodes, too few to train. {ID_MISMATCH_HINT}"
        raise UserError(format_bullet_list(headline, details))
    log.info(format_bullet_list(f"{common_count:,} rows are common to all nodes.", details))
    if common_count < _LOW_OVERLAP_FRACTION * min(row_counts.values()):
        log.warning("That is under a quarter of the smallest node's rows. %s", ID_MISMATCH_HINT)
