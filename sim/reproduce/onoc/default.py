"""Evaluate ON-OC's default preset: accuracy, class imbalance, sentinel values, rejection and calibration."""

import copy
import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss

from flower_base.errors import UserError
from flower_base.evaluation.html_page import ReportSection
from flower_base.evaluation.metrics import compute_auc, compute_wilson_interval
from flower_onoc.estimator import OnocClassifier
from sim.datasets import Dataset, load
from sim.datasets.dataset import split_holdout, take_rows
from sim.reproduce import create_table_section, find_uci_tables
from sim.reproduce.onoc.attack_targets import FULL_EFFORT, QUICK_EFFORT
from sim.reproduce.onoc.differential_privacy import evaluate_differential_privacy
from sim.reproduce.onoc.extraction import evaluate_model_extraction
from sim.reproduce.onoc.membership import evaluate_membership_inference
from sim.reproduce.onoc.privacy import (
    Classifiers,
    Datasets,
    FitFunction,
    evaluate_encrypted_probes,
    format_error_rate,
    sample_per_class,
)
from sim.reproduce.onoc.shared_classes import evaluate_shared_classes

log = logging.getLogger(__name__)

_PRETRAINED_ENCODER = "facebook/dinov2-small"
_SMALL_CIFAR = "CIFAR-10, small"
_SENTINEL_VALUES = (-999, -1, 9999, 1e9)
_REJECTION_RATES = (0.01, 0.05, 0.1)
_IMBALANCE_VARIANTS = {
    "Default": {},
    "augment=false": {"augment": False},
    "balance=false too": {"augment": False, "balance": False},
}


def evaluate_default_preset(quick: bool, device: str) -> Iterator[ReportSection]:
    """Yield each section. With `quick`, the data are five classes of the embedded digits, and breast cancer."""
    fit = partial(_fit_classifier, device=device, image_size=8 if quick else None)
    tables = {"breast cancer": load("breast-cancer")}
    if quick:
        images = {"digits": _load_digits(class_count=5, max_rows=400)}
    else:
        images = {"MNIST": load("mnist"), "Fashion-MNIST": load("fashion-mnist")}
        tables |= _load_uci_tables()
    main_datasets = images | tables
    all_datasets = dict(main_datasets)
    classifiers = {name: fit(dataset) for name, dataset in main_datasets.items()}
    notes = []
    if not quick:
        if len(tables) == 1:
            notes.append("The UCI tables are left out, since FLOWER_SIM_DATA does not contain them.")
        all_datasets[_SMALL_CIFAR] = load("cifar10", max_rows=3000)
        classifiers[_SMALL_CIFAR] = fit(all_datasets[_SMALL_CIFAR])
        cifar = all_datasets["CIFAR-10"] = load("cifar10")
        classifiers["CIFAR-10"] = fit(cifar)
        if cifar.note:
            notes.append(f"CIFAR-10: {cifar.note}")
        try:
            classifiers[f"CIFAR-10, {_PRETRAINED_ENCODER}"] = fit(cifar, encoder=_PRETRAINED_ENCODER)
            all_datasets[f"CIFAR-10, {_PRETRAINED_ENCODER}"] = cifar
        except UserError as error:
            notes.append(f"The pretrained encoder is left out. {error}")

    large_class_size = 30 if quick else 5000
    small_class_size = 10 if quick else 100
    yield _evaluate_accuracy(classifiers, all_datasets, " ".join(notes))
    yield evaluate_encrypted_probes(fit, classifiers, all_datasets)
    yield _evaluate_class_imbalance(fit, images, large_class_size, small_class_size)
    yield _evaluate_sentinel_values(fit, classifiers, tables)
    yield evaluate_shared_classes(images, tables, quick)
    yield _evaluate_rejection(classifiers, main_datasets)
    yield _evaluate_calibration(classifiers, main_datasets)
    effort = QUICK_EFFORT if quick else FULL_EFFORT
    yield evaluate_membership_inference(fit, images if quick else main_datasets, effort)
    yield evaluate_model_extraction(fit, main_datasets, effort)
    private_datasets = {name: dataset for name, dataset in all_datasets.items() if _PRETRAINED_ENCODER not in name}
    audited_datasets = {"digits": _load_digits(class_count=2)} if quick else images
    yield evaluate_differential_privacy(fit, private_datasets, audited_datasets, [50] if quick else [1, 3, 8], effort)


def _load_digits(class_count: int, max_rows: int | None = None) -> Dataset:
    digits = load("digits", max_rows=max_rows)
    return digits.select_rows(np.flatnonzero(digits.y_train < class_count), np.flatnonzero(digits.y_test < class_count))


def _load_uci_tables() -> dict[str, Dataset]:
    """Load the classification tables with independent rows. A quarter of each training file is the test set."""
    return {
        title: load(spec["dataset"], label=spec["label"], drop=spec.get("drop", ()))
        for title, spec in find_uci_tables().items()
        if "task" not in spec and not title.startswith("HT")
    }


def _fit_classifier(dataset: Dataset, rows: np.ndarray | None = None, **settings: object) -> OnocClassifier:
    if rows is None:
        rows = np.arange(len(dataset.y_train))
    log.info("Fitting the default preset to %d rows of %s.", len(rows), dataset.name)
    return OnocClassifier().set_params(**settings).fit(take_rows(dataset.x_train, rows), dataset.y_train[rows])


def _evaluate_accuracy(classifiers: Classifiers, datasets: Datasets, text: str) -> ReportSection:
    rows = []
    for name, dataset in datasets.items():
        prediction = classifiers[name].vote(dataset.x_test)
        error_rate = float((prediction.labels != dataset.y_test).mean())
        lower, upper = compute_wilson_interval(error_rate, len(dataset.y_test))
        scores = [f"{error_rate:.2%}", f"{lower:.2%} to {upper:.2%}", f"{prediction.confidence.mean():.1%}"]
        rows.append([name, f"{len(dataset.y_train):,}", *scores])
    header = ["Data", "Training rows", "Test error", "95% interval", "Mean confidence"]
    note = "One node per class, and one run. A table's test rows are a stratified quarter."
    return create_table_section("The default", header, rows, note, heading="Accuracy", text=text)


def _evaluate_class_imbalance(fit: FitFunction, datasets: Datasets, large_size: int, small_size: int) -> ReportSection:
    """Measure the test error when the class sizes alternate between `large_size` and `small_size`."""
    rows = []
    for name, dataset in datasets.items():
        for sizes in ((large_size, small_size), (small_size, large_size)):
            train_rows = sample_per_class(dataset.y_train, np.arange(len(dataset.y_train)), sizes)
            classifiers = (fit(dataset, train_rows, **settings) for settings in _IMBALANCE_VARIANTS.values())
            error_rates = [format_error_rate(classifier, dataset) for classifier in classifiers]
            rows.append([name, f"{sizes[0]:,}, {sizes[1]:,}, ...", *error_rates])
    return create_table_section("Unequal classes", ["Data", "Class sizes", *_IMBALANCE_VARIANTS], rows, "Test error.")


def _insert_sentinel_values(x: pd.DataFrame | np.ndarray, seed: int) -> pd.DataFrame | np.ndarray:
    """Return a copy of `x` with one of `_SENTINEL_VALUES` in a random 1% of its numeric cells."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(x, copy=True)
    numeric = frame.select_dtypes("number").astype(float)
    mask = rng.random(numeric.shape) < 0.01
    frame[numeric.columns] = numeric.mask(mask, rng.choice(_SENTINEL_VALUES, mask.shape))
    return frame if isinstance(x, pd.DataFrame) else frame.to_numpy()


def _evaluate_sentinel_values(fit: FitFunction, classifiers: Classifiers, tables: Datasets) -> ReportSection:
    """Measure the test error when some training or test cells hold a sentinel in place of a measurement."""
    rows = []
    for name, clean in tables.items():
        x_train = _insert_sentinel_values(clean.x_train, seed=0)
        corrupted = replace(clean, x_train=x_train, x_test=_insert_sentinel_values(clean.x_test, seed=1))
        models = classifiers[name], fit(corrupted)
        rows.append([name, *(format_error_rate(model, dataset) for dataset in (clean, corrupted) for model in models)])
    header = ["Data", "Clean", "In training", "In probes", "In both"]
    return create_table_section("Sentinels", header, rows, "Test error with −999, −1, 9999 or 1e9 in 1%.")


def _evaluate_rejection(classifiers: Classifiers, datasets: Datasets) -> ReportSection:
    """Measure how well the probes of two removed classes are rejected, on data sets with at least five classes."""
    rows = []
    for name, dataset in datasets.items():
        classes = classifiers[name].classes_
        if len(classes) < 5:
            continue
        rejected_fractions = []
        aucs = []
        for pair in classes[: 2 * min(5, len(classes) // 2)].reshape(-1, 2):
            classifier = copy.copy(classifiers[name]).remove_class(pair[0]).remove_class(pair[1])
            is_removed = np.isin(dataset.y_test, pair)
            predictions = [classifier.vote(dataset.x_test, reject=rate) for rate in _REJECTION_RATES]
            masks = [prediction.unknown for prediction in predictions]
            rejected_fractions.append([(mask[~is_removed].mean(), mask[is_removed].mean()) for mask in masks])
            aucs.append(compute_auc(is_removed, predictions[1].novelty))
        cells = (f"{known:.1%} / {unknown:.0%}" for known, unknown in np.mean(rejected_fractions, axis=0))
        rows.append([name, *cells, f"{np.mean(aucs):.3f}"])
    note = (
        "Known probes rejected / unknown probes rejected, at each requested rate. The AUROC is that of the "
        f"novelty at {_REJECTION_RATES[1]:.0%}. Means over up to five pairs of removed classes."
    )
    header = ["Data", *(f"{rate:.0%}" for rate in _REJECTION_RATES), "AUROC"]
    return create_table_section("Rejection", header, rows, note)


def _evaluate_calibration(classifiers: Classifiers, datasets: Datasets) -> ReportSection:
    """Measure the effect of calibrating on a tenth of the test rows, on the remaining test rows."""
    rows = []
    for name, dataset in datasets.items():
        test_rows, calibration_rows = split_holdout(dataset.y_test, 0.1, seed=0)
        x = take_rows(dataset.x_test, test_rows)
        y = dataset.y_test[test_rows]
        calibration_set = take_rows(dataset.x_test, calibration_rows), dataset.y_test[calibration_rows]
        predictions = classifiers[name].vote(x), classifiers[name].vote(x, labelled=calibration_set)
        error_rates = (f"{(prediction.labels != y).mean():.2%}" for prediction in predictions)
        losses = (log_loss(y, prediction.probabilities, labels=prediction.classes) for prediction in predictions)
        rows.append([name, f"{len(calibration_rows):,}", *error_rates, *(f"{loss:.3f}" for loss in losses)])
    header = ["Data", "Labelled", "Error", "Calibrated", "Log loss", "Calibrated"]
    return create_table_section("Calibration", header, rows, "A tenth of the test rows calibrate; the rest are scored.")
