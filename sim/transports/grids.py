"""Flower `Grid` implementations that run stock strategies without a SuperLink."""

from collections.abc import Callable, Iterable
from itertools import count

from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from flower_base.protocol.workflow import Transport
from flower_base.storage.store import Record

_RUN_ID = 1
_SERVER_NODE_ID = 1


def _set_task_identity() -> None:
    """Allow this process to create a `Message`. Flower has no public API for this."""
    TaskIdentity.task_id = 1
    TaskIdentity.run_id = _RUN_ID
    TaskIdentity.node_id = _SERVER_NODE_ID


class LocalGrid(Grid):
    """Passes each message synchronously to `app`, in this process. The `partition-id` of a node is its index."""

    def __init__(self, app: ClientApp, node_count: int) -> None:
        _set_task_identity()
        self._run = Run.create_empty(_RUN_ID)
        self._app = app
        self._nodes: dict[int, Context] = {}
        for index in range(node_count):
            node_id = _SERVER_NODE_ID + 1 + index
            node_config: dict[str, str | int | float | bool] = {"partition-id": index, "num-partitions": node_count}
            self._nodes[node_id] = Context(_RUN_ID, node_id, node_config, RecordDict(), run_config={})
        self._replies: dict[str, Message] = {}
        self._message_ids = map(str, count())

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        return list(self._nodes)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        messages = list(messages)
        for message in messages:
            # Flower's own grids assign the id in the same way. A reply refers to its request by this id.
            message.metadata.__dict__["_message_id"] = next(self._message_ids)
        # Strategies shuffle their nodes and sum the replies in order, so sorting makes a run reproducible.
        sorted_messages = sorted(messages, key=lambda message: message.metadata.dst_node_id)
        for reply in self._deliver_messages(sorted_messages):
            self._replies[reply.metadata.reply_to_message_id] = reply
        return [message.metadata.message_id for message in messages]

    def _deliver_messages(self, messages: list[Message]) -> list[Message]:
        return [self._app(message, self._nodes[message.metadata.dst_node_id]) for message in messages]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:  # type: ignore[override]
        requested_ids = set(message_ids)
        available_ids = [message_id for message_id in self._replies if message_id in requested_ids]
        return [self._replies.pop(message_id) for message_id in available_ids]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))


class TransportGrid(LocalGrid):
    """Sends messages concurrently to the nodes of `transport`, which must all be connected."""

    def __init__(self, transport: Transport) -> None:
        addresses = list(transport.get_addresses())
        super().__init__(ClientApp(), len(addresses))
        self._transport = transport
        self._addresses = dict(zip(self.get_node_ids(), addresses, strict=True))

    def _deliver_messages(self, messages: list[Message]) -> list[Message]:
        requests = {self._addresses[message.metadata.dst_node_id]: message for message in messages}
        self._transport.send_requests("query", {address: _serialize(request) for address, request in requests.items()})
        received: dict[str, bytes | None] = {}
        while len(received) < len(requests):
            received |= self._transport.collect_replies(timeout=1.0)
        replies = []
        for address, request in requests.items():
            if data := received[address]:
                replies.append(Message(_read_content(Record.from_bytes(data)), reply_to=request))
            else:
                replies.append(Message(Error(0, "The connection was lost."), reply_to=request))
        return replies


def handle_serialized_message(handle_message: Callable[[Message], Message], data: bytes) -> bytes:
    """Reply to one request of a `TransportGrid`, in a node's process."""
    _set_task_identity()
    record = Record.from_bytes(data)
    message = Message(_read_content(record), 0, record.meta["message_type"])
    return _serialize(handle_message(message))


def _serialize(message: Message) -> bytes:
    content = message.content
    metadata = {
        "message_type": message.metadata.message_type,
        "configs": {name: dict(record) for name, record in content.config_records.items()},
        "metrics": {name: dict(record) for name, record in content.metric_records.items()},
        "array_counts": {name: len(record) for name, record in content.array_records.items()},
    }
    arrays = {
        f"{name}.{index}": array
        for name, record in content.array_records.items()
        for index, array in enumerate(record.to_numpy_ndarrays())
    }
    return Record(metadata, arrays).to_bytes()


def _read_content(record: Record) -> RecordDict:
    content = RecordDict()
    for name, values in record.meta["configs"].items():
        content[name] = ConfigRecord(values)
    for name, values in record.meta["metrics"].items():
        content[name] = MetricRecord(values)
    for name, array_count in record.meta["array_counts"].items():
        content[name] = ArrayRecord([record.arrays[f"{name}.{i}"] for i in range(array_count)])
    return content
