"""The owner's consent to gossip, and to new peers.

Two secure aggregations over different sets of nodes reveal their difference, which can be one node's outputs, even
if they belong to two models. So every set but the first needs the owner's consent, once. So does every label holder
but the first, since a passive party gives it scores.
"""

from collections.abc import Collection
from itertools import chain

from pydantic import Field

from flower_base.errors import RemoteSafeError, UserError
from flower_base.node.identity import NodeIdentity
from flower_base.storage.store import Record, Store, StoredSchema
from flower_dmlp.messages import BeginGossipRequest, format_gossip_refusal
from flower_dmlp.node.model_records import migrate_peer_sets
from flower_dmlp.owner import Owner

_PEER_SETS_RECORD = "peer-sets"
_LABEL_HOLDERS_RECORD = "holders"
_NEW_PEERS_REMEDY = "To consent, start the node once with --allow-new-peers, or pass `Owner(allow_new_peers=True)`."


class _PeerSets(StoredSchema):
    peer_sets: list[list[str]] = Field(alias="sets")


class _LabelHolders(StoredSchema):
    names: list[str] = Field(alias="names")


def require_gossip_consent(request: BeginGossipRequest, name: str, owner: Owner, *, has_labels: bool) -> None:
    """Raise `RemoteSafeError` unless `owner` allows the node `name` to take part in the training that `request` opens.

    A node without labels decrypts them only from `request.leader`, so that is the peer that needs the consent.
    """
    if request.leader not in request.peers.keys or (request.leader == name and not has_labels):
        raise RemoteSafeError("The leader must be one of the job's nodes, and have labels. Run the job again.")
    if not has_labels and request.leader not in owner.accept_labels_from:
        raise RemoteSafeError(format_gossip_refusal(request.leader))
    joint_units = request.config.joint_units
    if joint_units > owner.max_joint_units:
        raise RemoteSafeError(
            f"Joint units disclose more about the node's rows to its peers, and it allows {owner.max_joint_units}. "
            f"To consent, start the node with --max-joint-units {joint_units}, or pass "
            f"`Owner(max_joint_units={joint_units})`."
        )


def require_min_peers(owner: Owner, node_count: int) -> None:
    """Raise `RemoteSafeError` if `node_count` nodes, including this one, are fewer than `owner` requires."""
    if node_count <= owner.min_peers:
        raise RemoteSafeError(
            f"The node's owner requires at least {owner.min_peers + 1} nodes, since with fewer the server could read "
            f"this node's outputs. Add nodes or, to consent, pass `Owner(min_peers={node_count - 1})`."
        )


def require_peer_consent(identity: NodeIdentity, owner: Owner, nodes: Collection[str]) -> None:
    """Raise `RemoteSafeError` for a new set of `nodes`, unless it is the first or `owner` allows new peers."""
    peer_sets = _load_peer_sets(identity.store)
    label_holders = _load_label_holders(identity.store)
    if label_holders and not peer_sets and set(label_holders).isdisjoint(nodes):
        peer_sets = [sorted([*label_holders, identity.name])]
    if peer_sets and sorted(nodes) not in peer_sets and not owner.allow_new_peers:
        raise RemoteSafeError(
            "The node has a model with other nodes. Predictions with both sets would reveal the outputs of single "
            f"nodes to the server. {_NEW_PEERS_REMEDY}"
        ) from UserError(f"They are: {', '.join(peer_sets[-1])}.")


def record_peer_set(store: Store, nodes: Collection[str]) -> None:
    """Store a set of `nodes`. Call it before any sum over that set can be read."""
    peer_sets = _load_peer_sets(store)
    if sorted(nodes) not in peer_sets:
        store.save(_PEER_SETS_RECORD, Record(_PeerSets(peer_sets=[*peer_sets, sorted(nodes)]).model_dump()))


def admit_label_holder(identity: NodeIdentity, owner: Owner, label_holder: str) -> None:
    """Store a passive party's `label_holder`, which needs consent unless it is the first or a former gossip peer."""
    store = identity.store
    label_holders = _load_label_holders(store)
    known_peers = sorted({*label_holders, *chain(*_load_peer_sets(store))} - {identity.name})
    if known_peers and label_holder not in known_peers and not owner.allow_new_peers:
        raise RemoteSafeError(
            f"The node has not worked with {label_holder}, which would learn a score for each of its own ids. "
            f"{_NEW_PEERS_REMEDY}"
        ) from UserError(f"It has worked with {', '.join(known_peers)}.")
    if label_holder not in label_holders:
        store.save(_LABEL_HOLDERS_RECORD, Record(_LabelHolders(names=[*label_holders, label_holder]).model_dump()))


def _load_peer_sets(store: Store) -> list[list[str]]:
    if _PEER_SETS_RECORD not in store:
        return migrate_peer_sets(store)
    return _PeerSets.model_validate(store.load(_PEER_SETS_RECORD).meta).peer_sets


def _load_label_holders(store: Store) -> list[str]:
    if _LABEL_HOLDERS_RECORD not in store:
        return []
    return _LabelHolders.model_validate(store.load(_LABEL_HOLDERS_RECORD).meta).names
