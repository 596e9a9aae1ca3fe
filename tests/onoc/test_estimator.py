import numpy as np
import pytest
from sklearn.datasets import load_digits, load_iris
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from flower_base.errors import UserError
from flower_onoc import OnocClassifier
from tests.onoc.federation import generate_blobs

PROBES = np.vstack([generate_blobs(label, count=1, seed=1) for label in range(4)])


@pytest.fixture
def classifier():
    return OnocClassifier().fit(np.vstack([generate_blobs(0), generate_blobs(2)]), ["a"] * 40 + ["c"] * 40)


@parametrize_with_checks([OnocClassifier()])
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def test_grid_search_over_pipeline():
    pipeline = make_pipeline(PCA(3), OnocClassifier())
    search = GridSearchCV(pipeline, {"onocclassifier__centroids": [1, 10]}, cv=2)
    assert search.fit(*load_iris(return_X_y=True)).best_score_ > 0.9


def test_images_with_nonstandard_pixel_range_are_classified():
    digits = load_digits()
    x = digits.images[digits.target < 4]
    y = digits.target[digits.target < 4]
    assert OnocClassifier().fit(x[:60], y[:60]).score(x[60:200], y[60:200]) > 0.93


def test_fit_class_adds_class(classifier):
    classifier.fit_class(generate_blobs(1), "bee")
    assert classifier.predict(PROBES[:3]).tolist() == ["a", "bee", "c"]


def test_fit_class_replaces_existing_class(classifier):
    classifier.fit_class(generate_blobs(1), "bee").fit_class(generate_blobs(3), "bee")
    assert classifier.predict(PROBES[3:]).tolist() == ["bee"]


def test_adding_and_removing_class_preserves_other_models(classifier):
    expected_errors = classifier.reconstruction_error(PROBES)
    classifier.fit_class(generate_blobs(1), "bee").fit_class(generate_blobs(3), "bee").remove_class("bee")
    np.testing.assert_array_equal(classifier.reconstruction_error(PROBES), expected_errors)


def test_remove_class_rejects_unknown_label(classifier):
    with pytest.raises(UserError, match="Cannot remove 'bee'"):
        classifier.remove_class("bee")
