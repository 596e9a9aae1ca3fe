"""Helpers for the tests of simulated methods."""


def create_stateless_handlers(method, spec):
    """Create one handler per node that handles every request twice, each time in a new runtime from a snapshot."""
    return [_create_stateless_handler(method, spec, index) for index in range(spec.nodes)]


def _create_stateless_handler(method, spec, index):
    snapshot = None

    def handle_request(request):
        nonlocal snapshot
        for _ in range(2):
            runtime = method.create_runtime(spec, index)
            if snapshot is not None:
                runtime.restore_snapshot(snapshot)
            reply = runtime(request)
            snapshot = runtime.save_snapshot()
        return reply

    return handle_request
