"""Measure the accuracy of private class models, and audit them with the membership attacks."""

from collections.abc import Sequence
from functools import partial
from statistics import NormalDist

import numpy as np

from flower_base.crypto.gaussian_mechanism import compute_noise_scale
from flower_base.errors import UserError
from flower_base.evaluation.html_page import ReportSection
from flower_base.evaluation.report_table import ReportTable
from flower_onoc.limits import DEFAULT_DELTA
from sim.datasets import Dataset
from sim.datasets.dataset import take_rows
from sim.reproduce.onoc.attack_targets import AttackEffort, AttackSetup
from sim.reproduce.onoc.membership import ATTACKS, attack_each_grain
from sim.reproduce.onoc.privacy import Datasets, FitFunction, split_reference_rows

_REJECTION_RATE = 0.05


def evaluate_differential_privacy(
    fit: FitFunction, datasets: Datasets, audited_datasets: Datasets, epsilons: Sequence[float], effort: AttackEffort
) -> ReportSection:
    """Score `datasets` at each of `epsilons`, and attack models of `audited_datasets`."""
    fit = partial(fit, image_size=None)  # Only the default size is whitened.
    accuracy_rows = [
        [name, *(_format_scores(partial(fit, epsilon=epsilon), dataset, effort.noise_draws) for epsilon in epsilons)]
        for name, dataset in datasets.items()
    ]
    audit_rows = []
    for name, dataset in audited_datasets.items():
        for epsilon in epsilons:
            setup = AttackSetup.from_dataset(partial(fit, epsilon=epsilon), dataset, [effort.private_class_size])
            ((_, aucs, _),) = attack_each_grain(setup, effort.private_class_size, effort.shadow_count, grains=[None])
            max_auc = NormalDist().cdf(1 / compute_noise_scale(epsilon, DEFAULT_DELTA) / 2**0.5)
            audit_rows.append([name, f"{epsilon:g}", *(f"{auc:.3f}" for auc in (*aucs.values(), max_auc))])
    accuracy_note = (
        f"Test accuracy, and in brackets the test rows rejected at a requested {_REJECTION_RATE:.0%}. "
        f"Means of {effort.noise_draws} fits, at δ = {DEFAULT_DELTA:g}."
    )
    audit_note = f"AUC in classes of {effort.private_class_size:,}. No attack's expected AUC can exceed the bound."
    accuracy_header = ["Data", *(f"ε = {epsilon:g}" for epsilon in epsilons)]
    tables = [
        ReportTable("Differential privacy", accuracy_header, accuracy_rows, accuracy_note),
        ReportTable("Membership under differential privacy", ["Data", "ε", *ATTACKS, "Bound"], audit_rows, audit_note),
    ]
    return ReportSection("Differential privacy", tables=tables)


def _format_scores(fit: FitFunction, dataset: Dataset, fit_count: int) -> str:
    """Format the mean accuracy and rejection rate of `fit_count` fits. A table gets the kernel decoder."""
    if dataset.is_table:
        reference_rows, rows = split_reference_rows(len(dataset.y_train))
        fit = partial(fit, rows=rows, decoder="kernel", reference=take_rows(dataset.x_train, reference_rows))
    try:
        predictions = [fit(dataset).vote(dataset.x_test, reject=_REJECTION_RATE) for _ in range(fit_count)]
    except UserError as error:
        if "too small for epsilon" in str(error):
            return "refused"
        raise
    accuracy = np.mean([prediction.labels == dataset.y_test for prediction in predictions])
    rejection_rate = np.mean([prediction.unknown for prediction in predictions])
    return f"{accuracy:.2%} ({rejection_rate:.1%})"
