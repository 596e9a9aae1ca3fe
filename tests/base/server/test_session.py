"""The handshake and the session, on the local transport."""

import pytest

from flower_base.errors import RemoteSafeError, UserError
from flower_base.node.identity import NodeIdentity
from flower_base.node.runtime import NodeRuntime
from flower_base.protocol.messages import EmptyReply, HandshakeReply
from flower_base.protocol.serialization import decode, encode
from flower_base.server.session import Session
from flower_base.storage.pinned_keys import PinnedKeyStore
from flower_base.transport.local import LocalTransport, run_local_job
from tests.base.echo import EchoMessage, EchoNode, create_job_spec, create_runtime


def test_participants_are_sorted_by_name():
    (replies,) = run_local_job(create_job_spec(2), [create_runtime("b"), create_runtime("a")])
    assert list(replies.results) == ["a", "b"]


def test_error_for_too_few_nodes_lists_missing_joined_and_rejected_ones():
    with pytest.raises(UserError, match=r"(?s)b did not join.*Joined: a.*`c` is not part"):
        run_local_job(create_job_spec(["a", "b"]), [create_runtime("a"), create_runtime("c")])


def test_allow_missing_starts_without_missing_nodes():
    (replies,) = run_local_job(create_job_spec(["a", "b"], allow_missing=True), [create_runtime("a")])
    assert list(replies.results) == ["a"]


def create_handler_without_private_key(participant):
    """Return a handler that claims the name and the public key of `participant`."""
    runtime = create_runtime(participant.identity.name)

    def handle_request(request):
        reply = decode(runtime(request), [HandshakeReply, EmptyReply])
        if isinstance(reply, HandshakeReply):
            reply = reply.model_copy(update={"public_key": participant.identity.key_pair.public_key})
        return encode(reply)

    return handle_request


@pytest.mark.parametrize(
    ("create_client", "reason"),
    [
        (lambda participant: create_runtime("a"), "`a` is taken"),
        (create_handler_without_private_key, "did not prove"),
        (lambda participant: lambda request: b"\xc1invalid", "malformed"),
        (lambda participant: create_runtime("late"), "not part of this job"),
    ],
    ids=["duplicate name", "no private key", "malformed reply", "late node"],
)
def test_invalid_client_is_rejected_and_job_continues(create_client, reason):
    participant = create_runtime("a")
    transport = LocalTransport([participant, create_runtime("b")])

    def connect_client(round_index):
        transport.handlers.setdefault("client", create_client(participant))

    session = Session(create_job_spec(2, round_count=3, before_round=connect_client), transport, join_timeout=0)
    assert [list(replies.results) for replies in session.run()] == [["a", "b"]] * 3
    assert reason in session.registry.rejections["client"]


def test_two_nodes_with_one_store_are_rejected():
    first = create_runtime("a")
    second = NodeRuntime(NodeIdentity("b", first.identity.store), EchoNode())
    with pytest.raises(UserError, match="its own store"):
        run_local_job(create_job_spec(2), [first, second])


def run_with_pinned_keys(runtime, pinned_keys):
    return Session(create_job_spec(1), LocalTransport([runtime]), join_timeout=0, pinned_keys=pinned_keys).run()


def test_key_pinned_in_earlier_job_rejects_another_key():
    pinned_keys = PinnedKeyStore()
    run_with_pinned_keys(create_runtime("a"), pinned_keys)
    with pytest.raises(UserError, match="another key"):
        run_with_pinned_keys(create_runtime("a"), pinned_keys)


def test_trusted_key_replaces_pinned_key():
    pinned_keys = PinnedKeyStore()
    run_with_pinned_keys(create_runtime("a"), pinned_keys)
    replacement = create_runtime("a")
    pinned_keys.trusted_keys = {"a": replacement.identity.key_pair.public_key.hex()}
    (replies,) = run_with_pinned_keys(replacement, pinned_keys)
    assert list(replies.results) == ["a"]


def test_identity_and_pinned_keys_keep_their_stored_format():
    runtime = create_runtime("a")
    pinned_keys = PinnedKeyStore()
    run_with_pinned_keys(runtime, pinned_keys)
    key_pair = runtime.identity.key_pair
    assert runtime.identity.store.load("identity").meta == {"secret": key_pair.private_key.hex()}
    assert pinned_keys.store.load("pins").meta == {"a": key_pair.public_key.hex()}


def test_request_is_retried_after_lost_reply():
    runtime = create_runtime("a")
    requests = []

    def lose_second_message(request):
        requests.append(request)
        return None if len(requests) == 2 else runtime(request)

    (replies,) = run_local_job(create_job_spec(1), [lose_second_message])
    assert replies.results == {"a": EchoMessage(value=0)}


def test_restart_is_reported_to_job_once():
    identity = NodeIdentity("a")
    transport = LocalTransport([NodeRuntime(identity, EchoNode())])

    def restart_node(round_index):
        if round_index == 1:
            transport.handlers = {"restarted": NodeRuntime(identity, EchoNode())}

    job_spec = create_job_spec(1, round_count=3, before_round=restart_node)
    _, second_replies, third_replies = Session(job_spec, transport, join_timeout=0).run()
    assert second_replies.failures["a"].code == "restarted"
    assert third_replies.results == {"a": EchoMessage(value=2)}


def test_control_characters_in_node_error_are_replaced():
    error = RemoteSafeError("no\x1b[2J\nError: forged")
    (replies,) = run_local_job(create_job_spec(1), [create_runtime("a", error)])
    assert replies.failures["a"].reason == "no [2J Error: forged"


@pytest.mark.parametrize("error_type", [UserError, KeyError, OSError])
def test_node_error_is_logged_locally_and_redacted_for_server(error_type, caplog):
    error = error_type("cell 4711 of /private/file")
    (replies,) = run_local_job(create_job_spec(1), [create_runtime("a", error)])
    assert "4711" not in replies.failures["a"].reason
    assert "log" in replies.failures["a"].reason
    assert "4711" in caplog.text
