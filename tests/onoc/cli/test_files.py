import tracemalloc

import numpy as np
import pytest
from PIL import Image

from flower_base.errors import UserError
from flower_base.files import images
from flower_base.files.samples import read_samples
from flower_onoc.cli import files
from flower_onoc.cli.files import PredictionStream, read_calibration_data, read_labelled_samples
from flower_onoc.config import OnocConfig
from flower_onoc.owner import Owner
from tests.onoc.federation import create_runtime, run_job

OWNER = Owner(allow_paper_decoder=True)


def save_random_images(directory, count, side):
    directory.mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (count, 4, 4, 3))):
        Image.fromarray(pixels.astype(np.uint8)).resize((side, side)).save(directory / f"{index}.jpg")
    return directory


def create_directory_runtime(directory):
    return create_runtime("a", *read_labelled_samples(directory), OWNER)


@pytest.mark.parametrize("config", [OnocConfig(image_size=8), OnocConfig(preset="paper", image_size=8, max_epochs=1)])
def test_lazy_and_eager_reading_give_same_model(tmp_path, monkeypatch, config):
    monkeypatch.setattr(images, "_CACHE_BYTES", 2000)
    save_random_images(tmp_path / "cat", count=7, side=16)
    save_random_images(tmp_path / "dog", count=9, side=12)
    x, y, _ = read_samples(tmp_path)
    eager = run_job([create_runtime("a", x, y, OWNER)], x, config)
    lazy = run_job([create_directory_runtime(tmp_path)], x, config)
    np.testing.assert_array_equal(lazy.errors, eager.errors)


def test_fit_does_not_keep_all_images_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "_CACHE_BYTES", 2**20)
    # The first fit imports modules, whose memory must not be measured.
    run_job([create_directory_runtime(save_random_images(tmp_path / "warm-up", count=5, side=8))])
    directory = save_random_images(tmp_path / "cat", count=100, side=400)
    tracemalloc.start()
    run_job([create_directory_runtime(directory)])
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    image_bytes = 100 * 400 * 400 * 3
    assert peak_bytes < image_bytes / 4


def test_duplicate_in_another_file_format_is_not_distinct_sample(tmp_path):
    directory = save_random_images(tmp_path / "cat", count=4, side=8)
    with Image.open(directory / "0.jpg") as image:
        image.save(directory / "copy.png")
    with pytest.raises(UserError, match="fewer than 5 distinct"):
        run_job([create_directory_runtime(directory)])


def test_corrupt_calibration_image_is_reported_on_reading(tmp_path):
    directory = save_random_images(tmp_path / "cat", count=2, side=8)
    (directory / "corrupt.jpg").write_text("not an image")
    with pytest.raises(UserError, match=r"corrupt\.jpg"):
        read_calibration_data(tmp_path)


def test_large_probe_images_are_downscaled_and_batched_by_size(tmp_path, monkeypatch):
    for index in range(3):
        Image.new("RGB", (2000, 1000), (index, 0, 9)).save(tmp_path / f"{index}.png")
    monkeypatch.setattr(files, "MAX_BATCH_BYTES", 1_000_000)
    batches = list(PredictionStream(tmp_path, id_columns=(), drop=(), write_frame=print).iter_probes({}))
    assert [[image[0, 0, 0] for image in batch] for batch in batches] == [[0, 1], [2]]
    assert batches[1][0].shape == (256, 512, 3)
