from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from kymatio import Scattering2D

from flower_base.errors import UserError
from flower_onoc import Scattering


@pytest.mark.parametrize(
    ("scales", "shape", "angles"),
    [
        (2, (28, 28), 8),
        (3, (32, 32), 8),
        (1, (8, 8), 8),
        (3, (8, 8), 4),
        (2, (21, 34), 5),
        (4, (32, 48), 2),
        (3, (72, 90), 3),  # Large enough for the FFT.
    ],
)
def test_coefficients_match_kymatio(scales, shape, angles):
    images = torch.rand(2, 3, *shape, generator=torch.Generator().manual_seed(0))
    expected = Scattering2D(scales, shape, angles, frontend="torch")(images)
    torch.testing.assert_close(Scattering(scales, shape, angles)(images), expected, rtol=1e-4, atol=1e-7)


def test_coefficients_are_independent_of_batching_and_memory_layout():
    images = torch.rand(300, 12, 12, generator=torch.Generator().manual_seed(0))
    scattering = Scattering(J=2, shape=(12, 12))
    torch.testing.assert_close(scattering(images)[-1], scattering(images[-1]))
    torch.testing.assert_close(scattering(images.mT)[0], scattering(images[0].T.contiguous()))


def test_empty_batch_gives_empty_output():
    assert Scattering(J=2, shape=(12, 12))(torch.zeros(0, 12, 12)).shape == (0, 81, 3, 3)


def test_shape_too_small_for_scales_is_rejected():
    with pytest.raises(UserError, match="Lower J"):
        Scattering(J=3, shape=(7, 20))


def test_channels_last_input_is_rejected():
    with pytest.raises(UserError, match="height and width last"):
        Scattering(J=1, shape=(8, 8))(torch.zeros(2, 8, 8, 3))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("side", [28, 96])
def test_cuda_matches_cpu(side):
    images = torch.rand(5, side, side)
    scattering = Scattering(J=2, shape=(side, side))
    expected = scattering(images)
    torch.testing.assert_close(scattering.cuda()(images.cuda()).cpu(), expected)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_threads_change_neither_result_nor_thread_count(mode):
    images = torch.rand(100, 28, 28, requires_grad=True)
    original_count = torch.get_num_threads()
    scattering = Scattering(2, (28, 28))
    results = []
    try:
        for thread_count in (1, 3):
            torch.set_num_threads(thread_count)
            with mode():
                results.append(scattering(images))
            with ThreadPoolExecutor(1) as pool:
                assert pool.submit(torch.get_num_threads).result() == thread_count
    finally:
        torch.set_num_threads(original_count)
    torch.testing.assert_close(*results)
