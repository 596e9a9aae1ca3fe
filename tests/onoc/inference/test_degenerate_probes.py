"""Probes without content are unknown, with or without rejection."""

import numpy as np
import pytest

from flower_onoc import OnocClassifier
from flower_onoc.inference.degenerate_probes import find_degenerate_probes
from flower_onoc.samples import to_samples
from tests.onoc.federation import load_digit_images

DIGITS = np.concatenate([load_digit_images(label, slice(20)) for label in range(2)])
LABELS = np.arange(2).repeat(20)
DEGENERATE_IMAGES = [
    np.zeros((8, 8), np.uint8),
    np.full((100, 70), 0.5, np.float32),
    np.full((8, 8, 3), [200, 0, 0], np.uint8),
    np.full((1, 1), 90, np.uint8),
    DIGITS[0, 2:5, 2:5],
    np.tile(np.linspace(126, 130, 32).astype(np.uint8), (32, 1)),
    np.random.default_rng(0).integers(3, size=(32, 32), dtype=np.uint8),
    np.pad(np.full((1, 1), 255, np.uint8), 14),
]


def compute_mean_pixel(images):
    return images.reshape(len(images), -1).mean(axis=1, keepdims=True) * np.ones(8) - 70


@pytest.mark.parametrize(
    "options", [{}, {"probes": "rounded"}, {"encoder": compute_mean_pixel}], ids=["plaintext", "encrypted", "custom"]
)
def test_degenerate_images_are_unknown_and_have_no_confident_class(options):
    classifier = OnocClassifier(image_size=8, augment=False, **options).fit(DIGITS, LABELS)
    for reject in (None, 0.05):
        prediction = classifier.vote(DEGENERATE_IMAGES * 2, reject=reject)
        assert set(prediction.to_columns()["status"]) == {"unknown"}
        assert set(prediction.confidence) == {0.5}
    assert not classifier.vote(DIGITS).unknown.any()


@pytest.mark.parametrize(
    "images",
    [DIGITS, (DIGITS > 120).astype(np.uint8), DIGITS / 65535, 0.25 + DIGITS / 25500],
    ids=["plain", "mask", "dim", "low contrast"],
)
def test_faint_images_with_content_are_not_degenerate(images):
    assert find_degenerate_probes(to_samples(images)) == []


def test_constant_rows_of_a_wide_table_are_unknown():
    rows = DIGITS.reshape(len(DIGITS), -1).astype(float)
    classifier = OnocClassifier(decoder="subspace").fit(rows, LABELS)
    assert classifier.vote(np.vstack([np.zeros(64), np.full(64, 70), rows[0]])).unknown.tolist() == [True, True, False]


def test_constant_row_of_a_narrow_table_is_not_degenerate():
    assert find_degenerate_probes(to_samples(np.zeros((1, 10)))) == []
