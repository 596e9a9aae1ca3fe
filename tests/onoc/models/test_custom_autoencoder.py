"""A user's autoencoder as the class model."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from flower_base.errors import UserError
from flower_base.node.identity import NodeIdentity
from flower_base.storage.store import Store
from flower_onoc import OnocClassifier, OnocConfig, Owner
from flower_onoc.node.model_index import load_current_index
from tests.onoc.federation import create_runtime, generate_blob_probes, generate_blobs, load_digit_images, run_job

CONFIG = OnocConfig(max_epochs=1, balance=False)
ROWS = generate_blobs(0)


def build_row_module(width=8, activation=nn.ReLU):
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), activation(), nn.Dropout(0.1), nn.Linear(width, 4))


def build_image_module():
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(4), nn.Linear(4, 64), nn.Unflatten(1, (1, 8, 8)))


class ConstantModule(nn.Module):
    """Learns the mean of its class, within one epoch."""

    def __init__(self):
        super().__init__()
        self.basis = nn.Parameter(torch.zeros(4))  # Also the name of an array of the subspace decoder.

    def forward(self, x):
        return 200 * self.basis.expand_as(x)


class SquareRoot(nn.Module):
    def forward(self, x):
        return x.sqrt()


def create_node(x=ROWS, build_module=build_row_module, identity=None, **options):
    return create_runtime("node", x, 0, Owner(autoencoder=build_module, **options), identity)


@pytest.fixture(scope="module")
def image_classifier():
    images = np.concatenate([load_digit_images(label) for label in (0, 1)])
    classifier = OnocClassifier(autoencoder=build_image_module, balance=False, settings={"max_epochs": 3})
    return classifier.fit(images, np.repeat([0, 1], 40))


def test_images_are_classified(image_classifier):
    probes = np.concatenate([load_digit_images(label, slice(40, 60)) for label in (0, 1)])
    prediction = image_classifier.vote(probes)
    assert (prediction.labels == np.repeat([0, 1], 20)).mean() >= 0.9
    assert prediction.confidence.mean() > 0.8


def test_probes_of_other_size_are_refused(image_classifier):
    with pytest.raises(UserError, match=r"trained on shape \(N, 1, 8, 8\), but the probes have shape \(N, 1, 9, 9\)"):
        image_classifier.predict(np.zeros((1, 9, 9)))


def test_shared_classes_are_calibrated_and_unseen_class_is_rejected():
    owner = Owner(autoencoder=ConstantModule)
    runtimes = [
        create_runtime(f"node-{index}", generate_blobs(label, 100, seed=2 + index), label, owner)
        for index, label in enumerate([0, 1, 1])
    ]
    probes, labels = generate_blob_probes(20)
    prediction = run_job(runtimes, probes, CONFIG, reject=0.05, labelled=(probes[:40], labels[:40]))
    assert prediction.labels[:40].tolist() == labels[:40]
    assert prediction.unknown[:40].mean() < 0.2
    assert prediction.unknown[40:].all()


def test_error_is_log_mean_squared_error_of_stored_weights():
    runtime = create_node(build_module=ConstantModule)
    errors = run_job([runtime], ROWS[:3], CONFIG).errors
    reconstruction = 200 * runtime.node.models[0].fitted.arrays["weights.basis"]
    np.testing.assert_allclose(reconstruction, ROWS.mean(axis=0), atol=0.5)
    np.testing.assert_allclose(errors[:, 0], np.log(np.square(ROWS[:3] - reconstruction).mean(axis=1)), atol=1e-4)


def test_large_class_is_corrected_for_its_size():
    runtime = create_node(load_digit_images(1, slice(60)).reshape(60, 64) / 255, lambda: nn.Linear(64, 64))
    run_job([runtime], config=OnocConfig(max_epochs=3))
    assert runtime.node.models[0].compute_offset(common_size=6, is_encrypted=False) > 0.1


@pytest.mark.parametrize("row_count", [1, 2])
def test_tiny_class_is_fitted(row_count):
    runtime = create_node(ROWS[:row_count], ConstantModule, small_classes="keep")
    errors = run_job([runtime], np.vstack([ROWS[0], ROWS[0] + 9]), CONFIG).errors
    assert errors[0] < errors[1]


def test_training_is_seeded_and_changes_no_state_of_user():
    module = build_row_module()
    initial_weights = module[0].weight.clone()
    rng_state = torch.get_rng_state()
    first, second = (run_job([create_node(build_module=lambda: module)], ROWS[:3], CONFIG).errors for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert torch.equal(module[0].weight, initial_weights)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_reference_table_encodes_text_and_missing_values():
    frame = pd.DataFrame({"age": [np.nan, *range(39)], "ward": ["east", "west"] * 20})
    runtime = create_node(frame, ConstantModule, reference=frame)
    errors = run_job([runtime], pd.DataFrame({"age": [np.nan, 500], "ward": "east"}), CONFIG).errors
    assert errors[0] < 0 < errors[1]


class TestRestart:
    @pytest.fixture(scope="class")
    @staticmethod
    def directory_and_errors(tmp_path_factory):
        directory = tmp_path_factory.mktemp("store")
        runtime = create_node(identity=NodeIdentity("node", Store(directory)))
        return directory, run_job([runtime], ROWS[:3], CONFIG).errors

    def test_stored_model_gives_same_errors(self, directory_and_errors):
        directory, expected = directory_and_errors
        runtime = create_node(None, identity=NodeIdentity("node", Store(directory)))
        np.testing.assert_array_equal(run_job([runtime], ROWS[:3], config=None).errors, expected)

    @pytest.mark.parametrize(
        "build_module",
        [partial(build_row_module, width=9), partial(build_row_module, activation=nn.Tanh), None],
        ids=["width", "activation", "absent"],
    )
    def test_changed_architecture_is_refused(self, directory_and_errors, build_module):
        runtime = create_node(None, build_module, NodeIdentity("node", Store(directory_and_errors[0])))
        with pytest.raises(UserError, match=r"fitted with autoencoder architecture \w+, not .* into a new store"):
            run_job([runtime], ROWS[:3], config=None)


def test_encrypted_probes_stop_job_before_training():
    runtime = create_node()
    with pytest.raises(UserError, match=r"needs plaintext probes.*open_probes=True"):
        run_job([runtime], ROWS, CONFIG, query_mode="hidden")
    assert load_current_index(runtime.identity.store) is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"autoencoder": nn.Linear(4, 4)}, r"but is a Linear. Pass `build_module`, not `build_module\(\)`"),
        ({"autoencoder": build_row_module, "quantizer": np.zeros}, "`autoencoder` replaces `quantizer`"),
    ],
)
def test_invalid_owner_is_rejected(options, message):
    with pytest.raises(UserError, match=message):
        Owner(**options)


@pytest.mark.parametrize(
    ("x", "build_module", "message"),
    [
        (ROWS, lambda: None, "must return a torch.nn.Module, but returned a NoneType"),
        (ROWS, nn.Identity, "without trainable parameters"),
        (ROWS, lambda: nn.Linear(4, 1), r"the shape of its input, \(64, 4\), but returned \(64, 1\)"),
        (ROWS, lambda: nn.Sequential(SquareRoot(), nn.Linear(4, 4)), "loss is NaN or infinite in epoch 1"),
        (np.where(ROWS > 7, np.nan, ROWS), build_row_module, "missing or larger ones. Impute them"),
        (pd.DataFrame({"ward": list("abcdef")}), build_row_module, "only numeric columns"),
        ([np.zeros((8, side)) for side in range(8, 14)], build_image_module, "one shape, but these have 6 shapes"),
    ],
    ids=["no-module", "no-parameters", "output-shape", "nan-loss", "missing-values", "text", "mixed-sizes"],
)
def test_mistake_is_reported(x, build_module, message):
    with pytest.raises(UserError, match=message):
        run_job([create_node(x, build_module)], config=CONFIG)


def test_message_of_modules_exception_stays_on_node(caplog):
    class FailingModule(ConstantModule):
        def forward(self, x):
            raise ValueError("private value")

    with pytest.raises(UserError, match="`autoencoder` raised ValueError") as error:
        run_job([create_node(build_module=FailingModule)], config=CONFIG)
    assert "private value" not in str(error.value)
    assert "private value" in caplog.text


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize(
    ("x", "build_module"),
    [(ROWS, build_row_module), (load_digit_images(0), build_image_module)],
    ids=["rows", "images"],
)
def test_cuda_training_is_seeded_and_gives_same_errors_on_cpu(x, build_module):
    first, second = (create_node(x, build_module, device="cuda") for _ in range(2))
    expected = run_job([first], x[:5], CONFIG).errors
    torch.rand(1, device="cuda")
    np.testing.assert_allclose(run_job([second], x[:5], CONFIG).errors, expected, atol=1e-4)
    on_cpu = run_job([create_node(None, build_module, first.identity)], x[:5], config=None)
    np.testing.assert_allclose(on_cpu.errors, expected, atol=2e-3)
