"""Class models of images: the default subspace model, and the paper's autoencoder."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from sklearn.datasets import load_digits

from flower_base.errors import UserError
from flower_onoc import OnocClassifier, OnocConfig, Owner, distortions
from flower_onoc.encoders.images import ScatteringEncoder
from flower_onoc.models.autoencoder import Autoencoder, ChannelEncoder, has_converged
from flower_onoc.models.subspace_decoders import SubspaceDecoder
from flower_onoc.samples import Images
from tests.onoc.federation import create_runtime, load_digit_images, run_job

DIGITS = load_digits()


def compute_accuracy(create_image, samples_per_class, class_count=2, **params):
    """Train on images from `create_image(label, rng)`, and test on ten more of each class."""
    rng = np.random.default_rng(0)
    y = np.arange((samples_per_class + 10) * class_count) % class_count
    x = [create_image(label, rng) for label in y]
    split = samples_per_class * class_count
    return OnocClassifier(**params).fit(x[:split], y[:split]).score(x[split:], y[split:])


def create_stripes(shape, period, axis, rng):
    wave = np.sin(2 * np.pi * (np.indices(shape)[int(axis)] / period + rng.random()))
    return (128 + 60 * wave + rng.normal(0, 10, shape)).astype(np.uint8)


def test_subspace_error_matches_closed_form():
    decoder = SubspaceDecoder(rank=1)
    arrays = decoder.fit(np.array([[-1, 0, 0, 0], [1, 0, 0, 0]], np.float32), np.array([5, 5]))
    (error,) = decoder.errors(arrays, np.array([[0, 2, 0, 0]], np.float32))
    # The probe is at distance 2 from the line, midway between the centroids. The ridge is a tenth of the squared
    # distance to the nearest centroid, 5, and both weights are one half.
    assert error == pytest.approx((np.log(4) + 0.75 * np.log(4 + 0.5 / 2)) / 1.75)


def test_five_samples_of_mixed_sizes_and_modes_suffice():
    def create_image(label, rng):
        shape = rng.integers(16, 90, 2)
        image = create_stripes(shape, shape[label] / 3, label, rng)
        return [image, np.dstack([image] * 3), image / np.float32(255)][rng.integers(3)]

    assert compute_accuracy(create_image, 5) == 1


def test_texture_finer_than_image_size_separates_classes():
    assert compute_accuracy(lambda label, rng: create_stripes((256, 200), 4, label, rng), 6) == 1


@pytest.mark.parametrize("colour", ["coarse", "full"])
def test_colour_and_brightness_separate_classes(colour):
    colours = np.array([[150, 100, 100], [100, 125, 100], [40, 40, 40], [200, 200, 200]])

    def create_image(label, rng):
        return (colours[label] + rng.integers(-25, 25, (20, 20, 3))).astype(np.uint8)

    assert compute_accuracy(create_image, 10, 4, colour=colour, augment=False) == 1


@pytest.mark.parametrize("colour", ["coarse", "full"])
def test_warped_features_are_nearest_to_those_of_shifted_image(colour):
    encoder = ScatteringEncoder(28, 2, 4, colour, "cpu")
    images = np.pad(np.random.default_rng(0).random((2, 4, 4, 3), np.float32), [(0, 0), (1, 2), (2, 1), (0, 0)])
    images = images.repeat(4, 1).repeat(4, 2)
    views = encoder.encode_with_warps(Images.from_arrays(images), 4)
    np.testing.assert_allclose(views[:, 0], encoder(Images.from_arrays(images)), atol=1e-4)
    for view_index, (shift, axis) in enumerate([(-1, 2), (1, 2), (-1, 1), (1, 1)], 3):
        shifted = encoder(Images.from_arrays(np.roll(images, shift, axis)))
        assert np.square(views - shifted[:, None]).sum(2).argmin(1).tolist() == [view_index] * 2


@pytest.mark.parametrize("colour", ["coarse", "full"])
def test_black_image_has_zero_features_in_all_warps(colour):
    encoder = ScatteringEncoder(28, 2, 4, colour, "cpu")
    assert not encoder.encode_with_warps(Images.from_arrays(np.zeros((1, 28, 28))), 4).any()


@pytest.mark.parametrize(("sample_count", "max_share"), [(150, 0.9), (400, 0.7), (450, 0.7)])
def test_only_required_warps_are_encoded(sample_count, max_share, monkeypatch):
    encode_with_warps = ScatteringEncoder.encode_with_warps

    def fit_and_count_views(forced_pair_count):
        view_counts = []

        def record_call(encoder, data, pair_count):
            views = encode_with_warps(encoder, data, forced_pair_count or pair_count)
            view_counts.append(views.shape[0] * views.shape[1])
            return views

        monkeypatch.setattr(ScatteringEncoder, "encode_with_warps", record_call)
        model = OnocClassifier(image_size=8, angles=2).fit(DIGITS.images[:sample_count], np.zeros(sample_count, int))
        return model.vote(DIGITS.images[-20:], reject=0.1).novelty, sum(view_counts)

    novelty, view_count = fit_and_count_views(None)
    expected_novelty, max_view_count = fit_and_count_views(4)
    np.testing.assert_allclose(novelty, expected_novelty, atol=1e-3)
    assert 0 < view_count <= max_share * max_view_count


def test_constant_images_are_classified():
    assert compute_accuracy(lambda label, rng: np.full((8, 8), 200 * label + rng.integers(9)), 5) == 1


def test_balance_improves_accuracy_with_unequal_class_sizes():
    index_in_class = np.array([np.sum(DIGITS.target[:row] == label) for row, label in enumerate(DIGITS.target)])
    is_train = index_in_class < np.where(DIGITS.target % 2, 10, 130)
    is_test = index_in_class >= 130

    def fit_and_score(*, balance):
        model = OnocClassifier(image_size=8, augment=False, balance=balance)
        model.fit(DIGITS.images[is_train], DIGITS.target[is_train])
        return model.score(DIGITS.images[is_test], DIGITS.target[is_test])

    assert fit_and_score(balance=True) > fit_and_score(balance=False) + 0.05


def test_pixels_out_of_range_are_rejected():
    with pytest.raises(UserError, match="Rescale"):
        run_job([create_runtime("a", DIGITS.images[:9], 0)])


def test_paper_latent_is_nearest_centroid_and_kept_channels():
    encoder = ChannelEncoder(OnocConfig(preset="paper", kept_from=79), "cpu")
    features = encoder(Images.from_arrays(load_digit_images(0, slice(2))))
    network = Autoencoder(features, 2)
    network.codebook.copy_(features.low_pass.flip(0) + 0.001)
    maps = encoder.scattering(features.images[:, 0])
    expected = torch.cat([maps[:, :1] + 0.001, maps[:, 79:]], 1)
    torch.testing.assert_close(network.compute_latent(features), expected)
    assert expected.shape == (2, 3, 7, 7)


def test_paper_distortions_match_closed_form():
    images = torch.zeros(1, 1, 2, 2)
    reconstructions = torch.tensor([0.1, 0.5, 0.25, 0.75]).view(1, 1, 2, 2)
    assert distortions.compute_l1_distortion(images, reconstructions).item() == pytest.approx(0.4)
    assert distortions.compute_threshold_distortion(images, reconstructions, 0.5).item() == pytest.approx(2 + 0.2)


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        pytest.param([0.2] + [0.064] * 5 + [0.06] * 5, True, id="low and stable"),
        pytest.param([0.06] * 9, False, id="too few epochs"),
        pytest.param([0.07] * 10, False, id="too high"),
        pytest.param([0.07] + [0.06] * 9, False, id="still changing"),
    ],
)
def test_paper_stopping_rule(losses, expected):
    assert has_converged(losses, 0.065) is expected


def save_random_vgg_weights(path):
    torch.manual_seed(0)
    shapes = {index: (8, 8 if index else 3, 3, 3) for index in (0, 2, 5, 7, 10, 12, 14)}
    weights = {f"features.{index}.weight": torch.randn(shape) for index, shape in shapes.items()}
    save_file(weights | {f"features.{index}.bias": torch.ones(8) for index in shapes}, path)
    return path


@pytest.mark.parametrize(("distortion", "use_vgg"), [("l1", False), ("threshold", False), ("l1", True)])
def test_paper_preset_classifies_digits(distortion, use_vgg, tmp_path):
    vgg = distortions.Vgg(save_random_vgg_weights(tmp_path / "vgg")) if use_vgg else None
    owner = Owner(distortion=vgg, allow_paper_decoder=True)
    config = OnocConfig(preset="paper", image_size=12, max_epochs=3, distortion=distortion)
    runtimes = [create_runtime(f"n{label}", load_digit_images(label), label, owner) for label in range(2)]
    probes = np.vstack([load_digit_images(label, slice(40, 60)) for label in range(2)])
    assert (run_job(runtimes, probes, config).labels == np.arange(40) // 20).mean() > 0.8


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("preset", ["default", "paper"])
def test_model_fitted_on_cuda_gives_same_errors_on_cpu(preset):
    images = np.kron(load_digit_images(0), np.ones((5, 5), np.uint8))[..., None].repeat(3, 3)
    cuda_runtime = create_runtime("a", images, 0, Owner(device="cuda", allow_paper_decoder=True))
    on_cuda = run_job([cuda_runtime], load_digit_images(1), OnocConfig(preset=preset, max_epochs=2))
    cpu_runtime = create_runtime("a", None, None, None, cuda_runtime.identity)
    on_cpu = run_job([cpu_runtime], load_digit_images(1), config=None)
    np.testing.assert_allclose(on_cuda.errors, on_cpu.errors, atol=2e-3)
