"""The server's side of the handshake: it authenticates nodes, and records their names, metadata and addresses."""

import logging
import secrets
from typing import Any

from flower_base.crypto.keys import KeyPair
from flower_base.errors import RemoteSafeError, UserError, format_bullet_list
from flower_base.protocol.limits import MAX_NODES
from flower_base.protocol.messages import (
    SERVE_PURPOSE,
    ErrorReply,
    HandshakeRejection,
    HandshakeReply,
    HandshakeRequest,
)
from flower_base.protocol.serialization import ProtocolMessage, decode, encode
from flower_base.protocol.workflow import LOCAL_ADDRESS, JobSpec, Participant
from flower_base.retry_timer import RetryTimer
from flower_base.storage.pinned_keys import PinnedKeyStore, format_trust_remedy

log = logging.getLogger(__name__)


class _NodeStartError(RemoteSafeError):
    """The node reported a failure of its own, so a later handshake may succeed."""


class NodeRegistry:
    """The participants of one job. It creates and checks handshake messages, which the session transmits."""

    def __init__(self, job_spec: JobSpec[Any], pinned_keys: PinnedKeyStore) -> None:
        self.participants: dict[str, Participant[Any]] = {}
        self.addresses: dict[str, str] = {}  # The address of each connected participant, by name.
        self.pending_challenges: dict[str, KeyPair] = {}  # The challenge of each unanswered handshake, by address.
        self.rejections: dict[str, str] = {}  # The reason for each rejection, by address.
        self.failed_nodes: set[str] = set()  # The names of authenticated nodes that could not start the job.
        self.has_lost_handshake = False  # Whether a handshake was lost since `create_handshakes` was last called.
        self.has_late_node = False  # Whether an eligible node was rejected because it came after `close`.
        self.is_closed = False
        self._job_spec = job_spec
        self._pinned_keys = pinned_keys
        self._session_id = secrets.token_bytes(16)
        self._broken_addresses: set[str] = set()  # The addresses whose app failed before the node could send its name.
        self._retry_timers: dict[str, RetryTimer] = {}  # In a service, for each address whose node failed to start.
        self._duplicate_addresses: dict[str, str] = {}
        """The address of a participant's rejected second connection, by name."""

    def create_handshakes(self, connected_addresses: set[str]) -> dict[str, bytes]:
        """Unregister the addresses that have disconnected, and return an encoded handshake for each new one."""
        for name, address in list(self.addresses.items()):
            if address not in connected_addresses:
                self.mark_disconnected(name)
        self.has_lost_handshake = False
        due_addresses = {address for address, timer in self._retry_timers.items() if timer.is_due}
        known_addresses = {*self.addresses.values(), *self.pending_challenges, *self.rejections.keys() - due_addresses}
        return {address: self._create_handshake(address) for address in sorted(connected_addresses - known_addresses)}

    def mark_disconnected(self, name: str) -> None:
        """Remove the address of the participant `name`, so that it gets a new handshake."""
        self.addresses.pop(name, None)
        # A restarted node may have been rejected while its old connection was still open.
        if name in self._duplicate_addresses:
            self.rejections.pop(self._duplicate_addresses.pop(name), None)

    def handle_handshake_reply(self, address: str, encoded_reply: bytes | None) -> bytes | None:
        """Register the node at `address`, or return a `HandshakeRejection` for it. A lost reply is passed as None."""
        challenge = self.pending_challenges.pop(address)
        if encoded_reply is None:
            self.has_lost_handshake = True
            return None
        previous_reason = self.rejections.pop(address, None)
        retry_timer = self._retry_timers.pop(address, None) or RetryTimer()
        try:
            self._register_node(address, encoded_reply, challenge)
        except RemoteSafeError as error:
            self.rejections[address] = str(error)
            if isinstance(error, _NodeStartError) and self._job_spec.purpose == SERVE_PURPOSE:
                retry_timer.record_failure()
                self._retry_timers[address] = retry_timer
            if str(error) == previous_reason:
                return None
            log.warning("Refused a client. %s", error)
            if address not in self._broken_addresses:
                return encode(HandshakeRejection(reason=str(error)))
        return None

    def describe_missing_nodes(self) -> str:
        """Return the names or the number of the required nodes that are not connected, or "" if all are."""
        required = self._job_spec.nodes
        if isinstance(required, int):
            missing_count = required - len(self.addresses)
            return f"{missing_count} of {required} nodes" if missing_count > 0 else ""
        return ", ".join(name for name in required if name not in self.addresses)

    def should_wait(self) -> bool:
        """Return whether a missing node may still join, and would allow the job to start."""
        if not self.describe_missing_nodes():
            return False
        required = self._job_spec.nodes
        required_count = required if isinstance(required, int) else len(required)
        replied_names = {*self.addresses, *self.failed_nodes}
        if self._broken_addresses and len(replied_names) + len(self._broken_addresses) >= required_count:
            return bool(self.pending_challenges)
        if isinstance(required, int):
            return len(replied_names) < required or bool(self.pending_challenges)
        can_start = self._job_spec.allow_missing or not self.failed_nodes
        return can_start and not replied_names.issuperset(required)

    def check_enough_nodes(self, join_timeout: float) -> None:
        """Raise `UserError` if the job cannot start with the nodes that joined within `join_timeout` seconds."""
        missing_nodes = self.describe_missing_nodes()
        if not missing_nodes or (self._job_spec.allow_missing and self.addresses):
            return
        if self.failed_nodes:
            headline = f"{', '.join(sorted(self.failed_nodes))} cannot take part."
        elif self._broken_addresses:
            headline = f"The app failed on {len(self._broken_addresses)} of the nodes."
        else:
            headline = (
                f"Too few nodes: {missing_nodes} did not join within {join_timeout:g} s. "
                "Start them, raise the timeout, or require fewer nodes."
            )
        details = [f"Joined: {', '.join(sorted(self.addresses)) or 'none'}."]
        details += [f"Refused: {reason}" for reason in dict.fromkeys(self.rejections.values())]
        raise UserError(format_bullet_list(headline, details))

    def close(self) -> None:
        """Make the connected nodes the job's participants, sorted by name, and pin their keys."""
        self.is_closed = True
        self.participants = {name: self.participants[name] for name in sorted(self.addresses)}
        self._pinned_keys.pin_keys({name: participant.public_key for name, participant in self.participants.items()})

    def _create_handshake(self, address: str) -> bytes:
        challenge = self.pending_challenges[address] = KeyPair()
        request = HandshakeRequest(
            method=self._job_spec.method,
            purpose=self._job_spec.purpose,
            session_id=self._session_id,
            challenge=challenge.public_key,
        )
        return encode(request)

    def _register_node(self, address: str, encoded_reply: bytes, challenge: KeyPair) -> None:
        """Add a participant, or raise `RemoteSafeError` with the reason for its rejection."""
        reply = decode(encoded_reply, (HandshakeReply, ErrorReply))
        if isinstance(reply, ErrorReply):
            if reply.code == "broken":
                self._broken_addresses.add(address)
            raise _NodeStartError(reply.reason)
        assert isinstance(reply, HandshakeReply)
        self._authenticate_node(address, reply, challenge)
        metadata: ProtocolMessage = decode(reply.metadata, (self._job_spec.metadata_type, ErrorReply))
        if isinstance(metadata, ErrorReply) and self._is_eligible(reply.name):
            self.failed_nodes.add(reply.name)
            raise _NodeStartError(f"{reply.name}: {metadata.reason}")
        if reply.name not in self.participants:
            self._check_new_participant(reply.name, reply.public_key)
        self.participants[reply.name] = Participant(reply.public_key, reply.nonce, metadata)
        self.addresses[reply.name] = address
        self.failed_nodes.discard(reply.name)

    def _authenticate_node(self, address: str, reply: HandshakeReply, challenge: KeyPair) -> None:
        name = reply.name
        if not challenge.verify_proof(reply.proof, reply.public_key, name):
            raise RemoteSafeError(f"`{name}` did not prove that it holds its private key.")
        has_changed_key = name in self.participants and self.participants[name].public_key != reply.public_key
        if name in self.addresses:
            if not has_changed_key:
                self._duplicate_addresses[name] = address
            raise RemoteSafeError(f"The name `{name}` is taken. Give each node a unique name.")
        # A node in this process read its key from the same owner's store, so no pinned key overrules it.
        is_mismatch = address != LOCAL_ADDRESS and self._pinned_keys.find_mismatches({name: reply.public_key})
        if has_changed_key or is_mismatch:
            raise RemoteSafeError(
                f"`{name}` has another key than the one that the server knows for it. "
                f"{format_trust_remedy(name, 'the server')} Otherwise, start it with its old store."
            )

    def _is_eligible(self, name: str) -> bool:
        required = self._job_spec.nodes
        return isinstance(required, int) or name in required

    def _check_new_participant(self, name: str, public_key: bytes) -> None:
        for other_name, participant in self.participants.items():
            if participant.public_key == public_key:
                raise RemoteSafeError(f"`{name}` has the key of `{other_name}`. Give each node its own store.")
        is_eligible = self._is_eligible(name)
        if self.is_closed and is_eligible:
            self.has_late_node = True
        if self.is_closed or not is_eligible:
            raise RemoteSafeError(f"`{name}` is not part of this job. It can join the next one.")
        if len(self.participants) >= MAX_NODES:
            raise RemoteSafeError(f"A job takes at most {MAX_NODES} nodes.")
