"""Compare DMLP's default preset with a pooled MLP, with its own variants, and with split learning."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from math import inf

from flower_base.evaluation.html_page import ReportSection
from sim.reproduce import create_table_section
from sim.reproduce.dmlp.experiments import Cases, ExperimentRunner, Result, compute_mean, create_run, score_pooled_model

JOINT_UNIT_GRID = ({"joint_units": 32}, {"joint_units": 128, "hidden_units": 64})
SPLIT_LEARNING_GRID = [
    {"learning_rate": rate, "embedding": embedding_size, "batch_size": batch_size}
    for rate, (embedding_size, batch_size) in product((0.003, 0.01, 0.03), ((4, 128), (4, 1024), (16, 512)))
]
# Flower's vertical example sends four values per row, for all rows in every step.
_FULL_BATCH_GRID = [{"learning_rate": rate, "batch_size": 10**9, "max_rounds": 400} for rate in (0.01, 0.03)]
_VARIANTS: dict[str, dict[str, object]] = {
    "default: complete graph, 8 bits": {},
    "4 bits": {"vector_bits": 4},
    "16 bits": {"vector_bits": 16},
    "32 bits": {"vector_bits": 32},
    "ring": {"topology": "ring"},
    "star": {"topology": "star"},
    "regular:3": {"topology": "regular:3"},
    "no refit": {"refit": False},
}


def _select_by_validation(results: Sequence[Result]) -> Result:
    return min(results, key=lambda result: result["validation"])


def compare_with_pooled_mlp(
    runner: ExperimentRunner,
    cases: Cases,
    joint_grid: Sequence[dict[str, int]],
    weight_decays: Sequence[float] = (1e-5, 1e-4, 1e-3),
) -> ReportSection:
    """Compare with one network on all columns. The joint units and the pooled MLP are selected by validation loss."""
    tuning_runs = {title: [create_run(spec, **settings) for settings in joint_grid] for title, spec in cases.items()}
    tuning_results = runner.run("Tuning the joint units", tuning_runs)
    joint_settings = {}
    groups = {}
    for title, spec in cases.items():
        joint_settings[title] = joint_grid[tuning_results[title].index(_select_by_validation(tuning_results[title]))]
        groups[title, "pooled"] = [
            partial(score_pooled_model, spec=spec, model=model, weight_decay=decay)
            for model, decay in product(("deep", "shallow"), weight_decays)
        ]
        groups[title, "joint"] = runner.create_seeded_runs(spec, **joint_settings[title])
        groups[title, "default"] = runner.create_seeded_runs(spec)
        groups[title, "no gossip"] = runner.create_seeded_runs(spec, gossip=False)
    results = runner.run("Against a pooled network", groups)

    rows = []
    for title, spec in cases.items():
        scores = [compute_mean(results[title, key]) for key in ("no gossip", "default", "joint")]
        scores.append(_select_by_validation(results[title, "pooled"])["score"])
        rounds = " / ".join(f"{compute_mean(results[title, key], 'round'):.0f}" for key in ("default", "joint"))
        labels = [title, str(spec["nodes"]), results[title, "default"][0]["metric"]]
        rows.append([*labels, *(f"{score:.3f}" for score in scores), str(joint_settings[title]["joint_units"]), rounds])
    header = ["Data", "Nodes", "Score", "No gossip", "Default", "Joint units", "Pooled MLP", "Units", "Rounds"]
    text = "Test scores, as means over column splits."
    return create_table_section("Against a pooled network", header, rows, heading="Tables", text=text)


def compare_variants(runner: ExperimentRunner, cases: Cases) -> ReportSection:
    """Measure the score and the traffic with one setting changed at a time."""
    groups = {
        (variant, title): runner.create_seeded_runs(spec, **settings)
        for variant, settings in _VARIANTS.items()
        for title, spec in cases.items()
    }
    rows = {variant: [variant] for variant in _VARIANTS}
    for (variant, _), results in runner.run("Graphs and vectors", groups).items():
        rows[variant] += [f"{compute_mean(results):.4f}", f"{compute_mean(results, 'bytes') / 1e6:.1f}"]
    header = ["Setting", *(cell for title in cases for cell in (title, "MB"))]
    return create_table_section("Graphs and vectors", header, list(rows.values()))


def compare_with_split_learning(
    runner: ExperimentRunner, cases: Cases, grid: Sequence[dict[str, float]]
) -> ReportSection:
    """Compare the cost of each method until it first reaches a score that both methods reach."""
    groups = {}
    for title, spec in cases.items():
        split_spec = spec | {"method": "split"}
        groups[title, "dmlp"] = [create_run(spec)]
        groups[title, "mini-batch"] = [create_run(split_spec, **settings) for settings in grid]
        groups[title, "full batch"] = [create_run(split_spec, **settings) for settings in _FULL_BATCH_GRID]
    results = runner.run("Against split learning", groups)

    rows = []
    for title in cases:
        dmlp_runs = results[title, "dmlp"]
        full_batch_runs = results[title, "full batch"]
        split_runs = results[title, "mini-batch"] + full_batch_runs
        scores = dmlp_runs[0]["score"], _select_by_validation(split_runs)["score"]
        target = 1.01 * max(scores) if dmlp_runs[0]["metric"] == "rmse" else min(scores) - 0.005
        row = [title, *(f"{score:.3f}" for score in (*scores, target))]
        row.append(f"{_get_min_cost(dmlp_runs, target, 'round'):.0f}")
        costs = [(split_runs, "round"), (split_runs, "bytes"), (full_batch_runs, "bytes"), (split_runs, "seconds")]
        for runs, key in costs:
            ratio = _get_min_cost(runs, target, key) / _get_min_cost(dmlp_runs, target, key)
            row.append(f"{ratio:.1f}" if ratio < inf else "–")
        rows.append(row)
    header = ["Data", "DMLP", "Split", "Target", "DMLP's rounds"]
    header += ["Rounds ×", "Bytes ×", "Bytes ×, full batches", "CPU time ×"]
    note = (
        "× is split learning's cost over DMLP's; above 1, DMLP is cheaper. The target is half a point (1% of RMSE) "
        "short of the worse final score. Split learning's final score is that of the best of "
        f"{len(grid) + len(_FULL_BATCH_GRID)} settings by validation loss; each of its costs is the minimum over "
        "those settings. One trial, on the local link."
    )
    return create_table_section("Against split learning", header, rows, note, heading="Cost")


def _get_min_cost(results: Sequence[Result], target: float, key: str) -> float:
    """Return the lowest cost `key` at which any of the runs reached the `target` score, or infinity."""
    sign = -1 if results[0]["metric"] == "rmse" else 1
    points = [point for result in results for point in [*result["curve"], result]]
    return min((point[key] for point in points if sign * (point["score"] - target) >= 0), default=inf)
