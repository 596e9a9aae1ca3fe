"""A node that restarts during an ON-OC job."""

from itertools import count

import numpy as np
import pytest

from flower_base.errors import UserError
from flower_base.node.identity import NodeIdentity
from tests.onoc.federation import TINY_CONFIG, create_runtime, load_digit_images, run_job

PROBES = load_digit_images(1, slice(50, 53))
TRAIN_MESSAGE_INDEX = 1
QUERY_MESSAGE_INDEX = 2


def create_restarting_node(message_index, before_restart=lambda identity: load_digit_images(1)):
    """Return a handler that loses one reply, and then restarts with the data that `before_restart` returns."""
    identity = NodeIdentity("b", seed=1)
    runtime = create_runtime("b", load_digit_images(1), 1, identity=identity)
    message_indices = count()

    def handle_request(request):
        nonlocal runtime
        reply = runtime(request)
        if next(message_indices) != message_index:
            return reply
        runtime = create_runtime("b", before_restart(identity), 1, identity=identity)
        return None

    return handle_request


@pytest.mark.parametrize(
    ("message_index", "query_mode"),
    [(TRAIN_MESSAGE_INDEX, "open"), (QUERY_MESSAGE_INDEX, "open"), (QUERY_MESSAGE_INDEX, "hidden")],
)
def test_restarted_node_rejoins(message_index, query_mode):
    def predict_with(second_node):
        return run_job([create_runtime("a", load_digit_images(0), 0), second_node], PROBES, query_mode=query_mode)

    expected = predict_with(create_runtime("b", load_digit_images(1), 1))
    prediction = predict_with(create_restarting_node(message_index))
    np.testing.assert_allclose(prediction.errors, expected.errors, atol=1e-2)


@pytest.mark.parametrize(
    ("message_index", "new_rows"), [(TRAIN_MESSAGE_INDEX, slice(20)), (QUERY_MESSAGE_INDEX, slice(1, 41))]
)
def test_node_that_restarts_with_another_model_fails_job(message_index, new_rows):
    def refit(identity):
        x = load_digit_images(1, new_rows)
        create_runtime("b", x, 1, identity=identity).node.fit(TINY_CONFIG, overwrite=True)
        return x

    runtimes = [create_runtime("a", load_digit_images(0), 0), create_restarting_node(message_index, refit)]
    with pytest.raises(UserError, match=r"b: .*restarted during the job"):
        run_job(runtimes, PROBES)
