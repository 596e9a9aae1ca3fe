"""A grid whose nodes each handle one message at a time on a thread, as SuperNodes do."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

from flower_base.transport import client_app
from sim.transports.grids import LocalGrid


class Crash(BaseException):
    """Ends a handler as a killed process would: with no reply, and its context unsaved."""


class ThreadedGrid(LocalGrid):
    def __init__(self, app, node_configs):
        super().__init__(app, len(node_configs))
        for context, node_config in zip(self._nodes.values(), node_configs, strict=True):
            context.node_config.update(node_config)
        self._executors = {node_id: ThreadPoolExecutor(1) for node_id in self._nodes}
        self.message_counts = Counter()
        """By partition id."""

    def _deliver_messages(self, messages):
        for message in messages:
            node_id = message.metadata.dst_node_id
            self.message_counts[self._nodes[node_id].node_config["partition-id"]] += 1
            self._executors[node_id].submit(self._handle_message, message)
        return []

    def _handle_message(self, message):
        node_id = message.metadata.dst_node_id
        context = deepcopy(self._nodes[node_id])
        for method in ("onoc", "dmlp"):  # A SuperNode starts a new process for each message.
            client_app._runtime_cache.pop((method, node_id), None)
        reply = self._app(message, context)
        self._nodes[node_id] = context
        self._replies[message.metadata.message_id] = reply

    def pull_messages(self, message_ids):
        return [self._replies.pop(message_id) for message_id in message_ids if message_id in self._replies]

    def wait_until_idle(self, index, timeout):
        """Wait until the node with the partition id `index` is free for another message."""
        list(self._executors.values())[index].submit(lambda: None).result(timeout)
