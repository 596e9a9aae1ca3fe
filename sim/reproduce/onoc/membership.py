"""Measure how well a querier can tell whether a node trained on a sample."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from flower_base.evaluation.html_page import ReportSection
from flower_base.evaluation.metrics import compute_auc
from flower_base.evaluation.report_table import ReportTable
from sim.reproduce.onoc.attack_targets import AttackEffort, AttackSetup, ModelPair
from sim.reproduce.onoc.form_oracle import FormOracle
from sim.reproduce.onoc.membership_attacks import (
    compute_crafted_directions,
    score_by_calibrated_error,
    score_by_error,
    score_by_mean_probes,
    score_by_subspace_probe,
)
from sim.reproduce.onoc.privacy import Datasets, FitFunction

_GRAINS = {"grain=5": 5, "Default": None, "grain=40": 40}
ATTACKS = ("Plain", "Calibrated", "Calibrated, hidden", "Crafted, mean", "Crafted, subspace")
_ATTACKS_BY_GRAIN = ("Calibrated", "Crafted, subspace")


def evaluate_membership_inference(fit: FitFunction, datasets: Datasets, effort: AttackEffort) -> ReportSection:
    """Run every attack on each data set, class size and grain."""
    attack_rows = []
    grain_rows = []
    for name, dataset in datasets.items():
        setup = AttackSetup.from_dataset(fit, dataset, effort.class_sizes)
        for class_size in setup.class_sizes:
            grain_row = [name, f"{class_size:,}"]
            for grain, aucs, error_rate in attack_each_grain(setup, class_size, effort.shadow_count, _GRAINS.values()):
                if grain is None:
                    attack_rows.append([name, f"{class_size:,}", *(f"{aucs[attack]:.3f}" for attack in ATTACKS)])
                grain_row.append(
                    ", ".join([*(f"{aucs[attack]:.2f}" for attack in _ATTACKS_BY_GRAIN), f"{error_rate:.1%}"])
                )
            grain_rows.append(grain_row)
    attack_note = "The AUC of members against non-members of their class, as a mean over classes; 0.5 is chance."
    grain_note = "The AUC of the calibrated and of the subspace attack, and the error rate on the non-members."
    tables = [
        ReportTable("Membership inference", ["Data", "Samples a class", *ATTACKS], attack_rows, attack_note),
        ReportTable("Membership by grain", ["Data", "Samples a class", *_GRAINS], grain_rows, grain_note),
    ]
    return ReportSection("Membership", tables=tables)


def attack_each_grain(
    setup: AttackSetup, class_size: int, shadow_count: int, grains: Iterable[int | None]
) -> Iterator[tuple[int | None, dict[str, float], float]]:
    """Yield each grain, the mean AUC of each attack, and the error rate on non-members with plaintext probes."""
    shadows = setup.fit_shadows(class_size, shadow_count)
    targets = {grain: setup.fit_target(class_size, grain) for grain in grains}
    candidates = [split.get_candidates(class_size) for split in setup.splits]
    x = setup.get_samples(np.concatenate([rows for rows, _ in candidates]))
    boundaries = np.cumsum([len(rows) for rows, _ in candidates])[:-1]

    def query_plaintext(models: ModelPair) -> list[np.ndarray]:
        """Return the errors (candidates, classes) for the candidates of each class."""
        return np.split(models.plaintext.reconstruction_error(x), boundaries)

    shadow_errors = list(map(query_plaintext, shadows))
    target_errors = {grain: query_plaintext(target) for grain, target in targets.items()}
    aucs: dict[int | None, dict[str, list[float]]] = {grain: defaultdict(list) for grain in targets}
    error_rates = defaultdict(list)
    for index, (rows, is_member) in enumerate(candidates):
        features = shadows[0].encode_form_features(setup.get_samples(rows))
        public = shadows[0].encode_form_features(setup.get_samples(setup.splits[index].public))
        directions = compute_crafted_directions(features, public)
        shadow_form_errors = [FormOracle(shadow.load_form_model(index)).query_errors(features) for shadow in shadows]
        for grain, target in targets.items():
            errors = target_errors[grain][index]
            oracle = FormOracle(target.load_form_model(index))
            scores = (
                score_by_error(errors[:, index]),
                score_by_calibrated_error(errors[:, index], [shadow[index][:, index] for shadow in shadow_errors]),
                score_by_calibrated_error(oracle.query_errors(features), shadow_form_errors),
                score_by_mean_probes(oracle.query_dense, oracle.scale, directions, public),
                score_by_subspace_probe(oracle.query_dense, directions),
            )
            for attack, attack_scores in zip(ATTACKS, scores, strict=True):
                aucs[grain][attack].append(compute_auc(is_member, attack_scores))
            error_rates[grain].append((errors[~is_member].argmin(axis=1) != index).mean())
    for grain in targets:
        mean_aucs = {attack: float(np.mean(class_aucs)) for attack, class_aucs in aucs[grain].items()}
        yield grain, mean_aucs, float(np.mean(error_rates[grain]))
