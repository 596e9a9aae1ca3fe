"""A user's PyTorch module as the encoder."""

from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from flower_base.errors import RemoteSafeError, UserError
from flower_onoc import OnocClassifier, Owner
from flower_onoc.encoders.torch_module import ModuleEncoder
from flower_onoc.models.network_training import use_torch_seed
from flower_onoc.samples import to_samples
from tests.onoc.federation import create_runtime, generate_blob_probes, generate_blobs, load_digit_images, run_job


def create_encoder(seed=0, activation=nn.Tanh):
    with use_torch_seed(seed):
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), activation(), nn.Dropout())


def create_runtimes(*encoders):
    return [
        create_runtime(f"node-{label}", generate_blobs(label), label, Owner(encoder=encoder))
        for label, encoder in enumerate(encoders)
    ]


class ViewFlatten(nn.Module):
    """Fails on a tensor that is not contiguous."""

    def forward(self, x):
        return x.view(len(x), -1)


@pytest.mark.parametrize("shape", [(2, 5, 6), (2, 5, 6, 3)], ids=["grey", "colour"])
def test_images_are_channels_first_from_zero_to_one(shape):
    images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    expected = images.reshape(2, 5, 6, -1).transpose(0, 3, 1, 2).reshape(2, -1) / 255
    np.testing.assert_allclose(ModuleEncoder(ViewFlatten(), "cpu")(to_samples(images)), expected, rtol=1e-6)


def test_copy_of_module_runs_in_evaluation_mode():
    module = create_encoder().double()
    rows = generate_blobs(0)
    expected = deepcopy(module).eval()(torch.tensor(rows)).detach()
    features = ModuleEncoder(module, "cpu")(to_samples(pd.DataFrame(rows, columns=list("abcd"))))
    np.testing.assert_allclose(features, expected, atol=1e-5)
    assert module.training
    torch.testing.assert_close(module.state_dict(), create_encoder().double().state_dict())


@pytest.mark.parametrize("query_mode", ["open", "hidden"])
def test_equal_modules_classify_probes(query_mode):
    probes, labels = generate_blob_probes(2)
    runtimes = create_runtimes(*(create_encoder() for _ in range(3)))
    prediction = run_job(runtimes, probes, query_mode=query_mode, owner=Owner(encoder=create_encoder()))
    assert prediction.labels.tolist() == labels


@pytest.mark.parametrize("changes", [{"seed": 1}, {"activation": nn.ReLU}], ids=["weights", "layers"])
def test_handshake_refuses_different_module(changes):
    with pytest.raises(UserError, match=r"encoder is module \w+ at node-0; module \w+ at node-1"):
        run_job(create_runtimes(create_encoder(), create_encoder(**changes)))


def test_model_stored_under_class_name_still_passes_arrays():
    class ArrayEncoder(nn.Module):
        def forward(self, images):
            return torch.from_numpy(images).flatten(1)

    def encode_images(images):
        return ArrayEncoder()(images)

    encode_images.__name__ = "ArrayEncoder"  # The fingerprint of a module in store format 3.
    probes = load_digit_images(1, slice(3))
    fitted = create_runtime("node", load_digit_images(0), 0, Owner(encoder=encode_images))
    expected = run_job([fitted], probes).errors
    restarted = create_runtime("node", owner=Owner(encoder=ArrayEncoder()), identity=fitted.identity)
    np.testing.assert_array_equal(run_job([restarted], probes, config=None).errors, expected)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Linear(5, 2), r"raised RuntimeError on a float32 tensor of shape \(N, 4\)"),
        (nn.RNN(4, 2), "must return one tensor, but returned a tuple"),
    ],
)
def test_unsuitable_module_is_reported(module, message):
    with pytest.raises(RemoteSafeError, match=message):
        ModuleEncoder(module, "cpu")(to_samples(generate_blobs(0)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_gives_same_errors_and_leaves_module_on_cpu():
    module = create_encoder()
    x, y = generate_blob_probes(40)
    on_cuda = OnocClassifier(encoder=module, device="cuda").fit(x, y).reconstruction_error(x[:9])
    assert not next(module.parameters()).is_cuda
    on_cpu = OnocClassifier(encoder=module.cuda()).fit(x, y).reconstruction_error(x[:9])
    np.testing.assert_allclose(on_cuda, on_cpu, atol=0.01)
