import numpy as np

from tests.onoc.federation import create_blob_runtimes, create_runtime, generate_blobs, load_digit_images, run_job


def explain_probes(runtimes, probes):
    """Return the prediction file's rows, after checking that the node attributions sum to the log-odds."""
    predictions = []
    run_job(runtimes, probes, on_batch=predictions.append, explain=True)
    (prediction,) = predictions
    frame = prediction.frame()
    sorted_probabilities = np.sort(prediction.probabilities)
    log_odds = np.log(sorted_probabilities[:, -1] / sorted_probabilities[:, -2])
    attribution_sums = frame["base"] + frame.filter(regex="^from_").sum(axis=1)
    np.testing.assert_allclose(attribution_sums, log_odds, rtol=0, atol=1e-3)
    np.testing.assert_allclose(frame["score"], attribution_sums, rtol=1e-6, atol=1e-12)
    return frame


def test_table_prediction_is_attributed_to_informative_columns():
    runtimes = [*create_blob_runtimes(2), create_runtime("twin", generate_blobs(1, seed=5), 1)]
    frame = explain_probes(runtimes, np.vstack([generate_blobs(0, 10, seed=9), generate_blobs(1, 21, seed=9)]))
    column_sums = frame.filter(regex="^own_").sum(axis=1)
    np.testing.assert_allclose(column_sums, frame["score"] - frame["base"], rtol=1e-6, atol=1e-12)
    informative = frame[:10][["own_0", "own_1"]]
    uninformative = frame[["own_2", "own_3"]]
    assert informative.min(axis=None) > 2 * uninformative.abs().mean(axis=None)
    assert (frame[["from_node-1", "from_twin"]] != 0).all(axis=None)


def test_image_prediction_is_attributed_to_top_two_nodes():
    runtimes = [create_runtime(f"node-{label}", load_digit_images(label), label) for label in range(3)]
    frame = explain_probes(runtimes, load_digit_images(0, slice(50, 55)))
    assert (frame["from_node-0"] > 0).all()
    assert (frame[["from_node-1", "from_node-2"]] == 0).sum(axis=1).tolist() == [1] * 5


def test_small_table_has_no_column_attributions():
    frame = explain_probes(create_blob_runtimes(), generate_blobs(0, 3, seed=9))
    assert frame.filter(regex="^own_").empty
