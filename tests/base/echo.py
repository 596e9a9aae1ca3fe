"""A minimal method, whose nodes return each request unchanged."""

from flower_base.node.identity import NodeIdentity
from flower_base.node.runtime import NodeRuntime
from flower_base.protocol.messages import EmptyReply
from flower_base.protocol.serialization import ProtocolMessage
from flower_base.protocol.workflow import JobSpec, Round
from flower_base.storage.audit_log import Disclosure


class EchoMessage(ProtocolMessage):
    audit_name = "Echo"

    value: int


class EchoNode:
    """Raises `error` for each request, if it is given."""

    method = "echo"
    request_types = (EchoMessage,)

    def __init__(self, error=None):
        self.error = error

    def start_job(self, nonce, purpose):
        return EmptyReply()

    def handle_request(self, request):
        if self.error:
            raise self.error
        return request

    def describe_disclosure(self, request, reply):
        return Disclosure(description="an echo", row_count=2, model_id="m1", peers=["b"])


def create_runtime(name, error=None):
    return NodeRuntime(NodeIdentity(name), EchoNode(error))


def create_job_spec(nodes, round_count=1, before_round=lambda index: None, **options):
    """Return a job that sends each round's index to all nodes. Its result is the list of each round's `Replies`."""

    def run_job(participants):
        all_replies = []
        for index in range(round_count):
            before_round(index)
            replies = yield Round(dict.fromkeys(participants, EchoMessage(value=index)), EchoMessage)
            all_replies.append(replies)
        return all_replies

    return JobSpec("echo", EmptyReply, run_job, nodes, **options)
