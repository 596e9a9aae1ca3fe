import gzip
import struct
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from flower_base.errors import UserError
from flower_base.files import limits
from flower_base.files.samples import iter_samples, read_samples

GRAYSCALE = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10
IMAGES = np.random.default_rng(0).integers(0, 256, (5, 6, 7, 3), dtype=np.uint8)


def save_image(path, pixels=GRAYSCALE, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def encode_idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def test_subdirectories_are_classes_and_other_files_are_skipped(tmp_path):
    save_image(tmp_path / "cat" / "a.PNG")
    save_image(tmp_path / "dog" / "june" / "b.png", np.dstack([GRAYSCALE] * 3))
    save_image(tmp_path / ".thumbnails" / "c.png")
    for name in ("cat/._a.png", "cat/Thumbs.db", "README.txt"):
        (tmp_path / name).write_text("not an image")
    (tmp_path / "dog" / "loop").symlink_to(tmp_path)
    x, y, ids = read_samples(tmp_path)
    assert ids == ["cat/a.PNG", "dog/june/b.png"]
    assert y.tolist() == ["cat", "dog"]
    np.testing.assert_array_equal(x, [GRAYSCALE, GRAYSCALE])


def test_16_bit_image_keeps_its_range(tmp_path):
    save_image(tmp_path / "a.png", GRAYSCALE.astype(np.uint16) * 257)
    x, y, _ = read_samples(tmp_path)
    assert y is None
    np.testing.assert_allclose(x, [GRAYSCALE / 255], atol=1e-6)


def test_transparent_pixels_become_white(tmp_path):
    save_image(tmp_path / "a.png", np.array([[[9, 0, 0, 255], [9, 0, 0, 0]]], np.uint8))
    assert read_samples(tmp_path / "a.png").x[0].tolist() == [[[9, 0, 0], [255, 255, 255]]]


@pytest.mark.parametrize(("name", "options"), [("a.jpg", {"quality": 100}), ("a.tif", {})])
def test_exif_orientation_is_applied(tmp_path, name, options):
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: rotate by 90 degrees.
    save_image(tmp_path / name, np.rot90(GRAYSCALE), exif=exif, **options)
    np.testing.assert_allclose(read_samples(tmp_path).x[0], GRAYSCALE, atol=3)


@pytest.mark.parametrize(
    ("names", "message"),
    [(["cat/a.png", "b.png"], "b.png is in none"), (["train/cat/a.png", "test/cat/a.png"], "splits, not classes")],
)
def test_ambiguous_directory_layout_is_readable_only_without_labels(tmp_path, names, message):
    for name in names:
        save_image(tmp_path / name)
    with pytest.raises(UserError, match=message):
        read_samples(tmp_path)
    assert [(len(batch.x), batch.y) for batch in iter_samples(tmp_path, 1, use_directory_labels=False)] == [
        (1, None)
    ] * 2


@pytest.mark.parametrize("name", ["truncated.png", "phone.heic"])
def test_unreadable_image_is_reported(tmp_path, name):
    save_image(tmp_path / "a.png")
    (tmp_path / name).write_bytes((tmp_path / "a.png").read_bytes()[:50])
    with pytest.raises(UserError, match=name):
        read_samples(tmp_path)


def test_image_above_pixel_limit_is_rejected(tmp_path, monkeypatch):
    save_image(tmp_path / "a.png")
    monkeypatch.setattr(limits, "MAX_IMAGE_PIXELS", 23)
    with pytest.raises(UserError, match="more than 23 pixels"):
        read_samples(tmp_path)


@pytest.mark.parametrize(
    "array",
    [
        pytest.param(IMAGES, id="uint8"),
        pytest.param(IMAGES / 255, id="unit range"),
        pytest.param(IMAGES.astype(">f4"), id="big-endian float"),
        pytest.param(IMAGES.astype(int), id="int64"),
        pytest.param(IMAGES.astype(np.uint16) * 257, id="uint16"),
        pytest.param(IMAGES.transpose(0, 3, 1, 2), id="channels first"),
        pytest.param(np.asfortranarray(IMAGES), id="Fortran order"),
    ],
)
def test_npz_images_are_independent_of_dtype_and_layout(tmp_path, array):
    np.savez_compressed(tmp_path / "a.npz", X=array, y=np.eye(3)[[0, 2, 1, 1, 0]])
    batches = list(iter_samples(tmp_path / "a.npz", 2))
    x = np.concatenate([batch.x for batch in batches])
    np.testing.assert_allclose(x if x.dtype == np.uint8 else x * 255, IMAGES, atol=1e-3)
    assert [batch.y.tolist() for batch in batches] == [[0, 2], [1, 1], [0]]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.array([{}, {}])}, "unpickling"),
        ({"x": IMAGES, "y": np.arange(4)}, "one label for each sample"),
        ({"x": IMAGES, "y": [1, 2, np.nan, 1, 2]}, "data row 3"),
        ({"x": IMAGES - 0.5 * 255}, "unnormalized"),
        ({"x": np.full((2, 3, 3), np.nan)}, "unnormalized"),
        ({"x": [[1, np.inf]]}, "infinite"),
        ({"x": np.zeros((0, 3))}, "empty"),
        ({"a": IMAGES, "b": IMAGES}, "neither x nor x_train"),
    ],
)
def test_invalid_npz_file_is_rejected(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UserError, match=message):
        read_samples(tmp_path / "a.npz")


def test_idx_images_are_paired_with_sibling_labels(tmp_path):
    path = tmp_path / "t10k-images-idx3-ubyte.gz"
    path.write_bytes(gzip.compress(encode_idx(IMAGES[..., 0])))
    labels = np.arange(5, dtype=np.uint8)
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(encode_idx(labels)))
    x, y, _ = read_samples(path)
    np.testing.assert_array_equal(x, IMAGES[..., 0])
    np.testing.assert_array_equal(y, labels)


def test_truncated_idx_file_is_rejected(tmp_path):
    path = tmp_path / "t10k-images-idx3-ubyte.gz"
    path.write_bytes(gzip.compress(encode_idx(IMAGES[..., 0])[:-1]))
    with pytest.raises(UserError, match="it is truncated"):
        read_samples(path)


def test_array_is_streamed_in_batches(tmp_path):
    images = np.zeros((20_000, 28, 28), np.uint8)
    np.savez_compressed(tmp_path / "a.npz", x=images)
    tracemalloc.start()
    sample_count = sum(len(batch.x) for batch in iter_samples(tmp_path / "a.npz", 100))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sample_count == len(images)
    assert peak_bytes < images.nbytes / 10


def test_table_is_split_into_features_labels_and_ids(tmp_path):
    (tmp_path / "a.csv").write_text("ID,size,Kind\n007,1,1.0\n7,2,2\n")
    x, y, ids = read_samples(tmp_path / "a.csv", label="kind", id_column="id")
    assert list(x) == ["size"]
    assert (y.tolist(), y.dtype) == ([1, 2], np.int64)
    assert ids == ["007", "7"]


@pytest.mark.parametrize(
    ("rows", "message"), [("1,cat\n2,\n", "no label"), ("1,a\n2,A\n", "letter case"), ("1,a\n,b\n", "no id")]
)
def test_missing_or_ambiguous_labels_and_ids_are_rejected(tmp_path, rows, message):
    (tmp_path / "a.csv").write_text("id,kind\n" + rows)
    with pytest.raises(UserError, match=message):
        read_samples(tmp_path / "a.csv", label="kind", id_column="id")
