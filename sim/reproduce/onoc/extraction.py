"""Measure how much of a class model a querier can copy within a node's default query budget."""

from dataclasses import replace

import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge

from flower_base.evaluation.html_page import ReportSection
from flower_onoc.models.quadratic_form import compute_log_errors
from sim.datasets.dataset import InputData
from sim.reproduce import create_table_section
from sim.reproduce.onoc.attack_targets import AttackEffort, AttackSetup, ModelPair
from sim.reproduce.onoc.form_extraction import extract_quadratic_form
from sim.reproduce.onoc.form_oracle import FormOracle
from sim.reproduce.onoc.privacy import Datasets, FitFunction
from sim.reproduce.onoc.surrogates import create_blended_probes, fit_mixture_surrogate

_MAX_EXACT_DEVIATION = 1e-8  # Of an entry of BᵀB, whose fixed-point step is 4e-6.
_RIDGE = 0.01
_SURROGATE_COMPONENTS = 8


def evaluate_model_extraction(fit: FitFunction, datasets: Datasets, effort: AttackEffort) -> ReportSection:
    """Copy the model of each data set's first class, at each class size, with each kind of probe."""
    rows = []
    for name, dataset in datasets.items():
        setup = AttackSetup.from_dataset(fit, dataset, effort.class_sizes)
        setup = replace(setup, splits=setup.splits[:1])
        public = setup.get_samples(setup.splits[0].public)
        for class_size in setup.class_sizes:
            target = setup.fit_target(class_size)
            shadows = setup.fit_shadows(class_size, effort.shadow_count)
            x = setup.get_samples(setup.splits[0].get_candidates(class_size)[0])
            plaintext_cell = _copy_with_plaintext_probes(target, shadows, public, x, effort)
            encrypted_cells = _copy_with_encrypted_probes(target, shadows, public, x, effort.query_budget)
            rows.append([name, f"{class_size:,}", plaintext_cell, *encrypted_cells])
    header = ["Data", "Samples a class", "Open: errors", "Hidden: errors", "Hidden: BᵀB", "Hidden: probes"]
    note = (
        f"R² with shadow models alone → after up to {effort.query_budget:,} probes. Errors are those of real samples "
        "that were not among the probes."
    )
    return create_table_section("Model extraction", header, rows, note)


def _copy_with_plaintext_probes(
    target: ModelPair, shadows: list[ModelPair], public: InputData, x: InputData, effort: AttackEffort
) -> str:
    """Format how well a surrogate predicts the errors of `x`. A table with text columns is not attacked."""
    columns = target.plaintext.columns_
    if columns and "text" in columns.values():
        return ""

    def compute_shadow_errors(probes: InputData) -> np.ndarray:
        return np.asarray(np.mean([shadow.compute_plaintext_errors(probes, 0) for shadow in shadows], axis=0))

    baseline = compute_shadow_errors(x)
    probes = create_blended_probes(np.asarray(public), effort.query_budget)
    named_probes = pd.DataFrame(probes, columns=public.columns) if isinstance(public, pd.DataFrame) else probes
    errors = target.compute_plaintext_errors(named_probes, 0)
    if columns:
        predict_errors = fit_mixture_surrogate(probes, errors, _SURROGATE_COMPONENTS, effort.surrogate_steps)
        predicted = predict_errors(np.asarray(x))
    else:
        features = target.encode_form_features(probes).astype(np.float64)
        ridge = Ridge(_RIDGE).fit(features, errors - compute_shadow_errors(probes))
        predicted = baseline + ridge.predict(target.encode_form_features(x))
    return _format_fidelity(target.compute_plaintext_errors(x, 0), baseline, predicted)


def _copy_with_encrypted_probes(
    target: ModelPair, shadows: list[ModelPair], public: InputData, x: InputData, budget: int
) -> list[str]:
    """Format how well the extracted form predicts the errors of `x` and the entries of BᵀB, and its cost."""
    oracle = FormOracle(target.load_form_model(0))
    mean, matrix = extract_quadratic_form(
        oracle.query_sparse, oracle.scale, target.encode_form_features(public), budget
    )
    query_count = f"{oracle.query_count:,}"
    gram = oracle.matrix.T @ oracle.matrix
    has_exact_mean = np.array_equal(np.rint(mean * oracle.scale), np.rint(oracle.mean * oracle.scale))
    if has_exact_mean and np.abs(matrix.T @ matrix - gram).max() < _MAX_EXACT_DEVIATION:
        return ["exact", "exact", query_count]

    features = target.encode_form_features(x)
    forms = [FormOracle(shadow.load_form_model(0)) for shadow in shadows]
    errors = _format_fidelity(
        compute_log_errors(oracle.mean, oracle.matrix, features),
        np.mean([compute_log_errors(form.mean, form.matrix, features) for form in forms], axis=0),
        compute_log_errors(mean, matrix, features),
    )
    shadow_matrix = np.vstack([form.matrix for form in forms])
    return [errors, _format_fidelity(gram, shadow_matrix.T @ shadow_matrix, matrix.T @ matrix), query_count]


def _format_fidelity(expected: np.ndarray, baseline: np.ndarray, predicted: np.ndarray) -> str:
    """Format the squared correlations of `baseline` and of `predicted` with `expected`."""
    correlations = (np.corrcoef(expected.ravel(), values.ravel())[0, 1] for values in (baseline, predicted))
    return " → ".join(f"{correlation**2:.4f}" for correlation in correlations)
