"""`flower-sim reproduce dmlp`: the paper's experiments, and the evaluation of the default preset."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from flower_base.evaluation.html_page import ReportSection
from sim.cache import RunCache
from sim.datasets.sources import find_credit_default_files
from sim.reproduce import UCI_TABLES, find_uci_tables, save_sections
from sim.reproduce.dmlp import default, encrypted, paper, privacy, synthetic
from sim.reproduce.dmlp.experiments import Cases, ExperimentRunner
from sim.reproduce.dmlp.label_holder_leakage import report_label_holder_leakage


def run_experiments(output_directory: Path, quick: bool) -> None:
    """Write the tables, figures and report to `output_directory`. Runs that are cached there are not repeated."""
    cache = RunCache(output_directory / "runs")
    runner = ExperimentRunner(cache, seed_count=1, job_count=1) if quick else ExperimentRunner(cache)
    sections = _run_quick(runner) if quick else _run_full(runner)
    save_sections(output_directory, "DMLP, reproduced", sections, {"quick": quick, "trials": runner.seed_count})


def _run_quick(runner: ExperimentRunner) -> Iterator[ReportSection]:
    cases = {"breast cancer": {"dataset": "breast-cancer", "nodes": 3}}
    yield paper.run_paper_experiments(runner, paper.QUICK_CASES)
    yield default.compare_with_pooled_mlp(runner, cases, [{"joint_units": 4}], weight_decays=[1e-3])
    yield default.compare_variants(runner, cases)
    yield default.compare_with_split_learning(runner, cases, default.SPLIT_LEARNING_GRID[3:4])
    yield privacy.report_gossip_leakage(runner, cases)
    encrypted_cases = {"breast cancer": {"spec": {"dataset": "breast-cancer", "max_rows": 100}}}
    yield encrypted.compare_with_xgboost(runner, encrypted_cases, encrypted.PARTIAL_COVERAGE)
    yield from report_label_holder_leakage(runner, encrypted_cases, max_values=2, training_count=1, max_row_count=80)


def _run_full(runner: ExperimentRunner) -> Iterator[ReportSection]:
    yield paper.run_paper_experiments(runner, paper.PAPER_CASES)
    node_counts = {"pen digits": 8, "letters": 4}
    tables = {title: spec | {"nodes": node_counts.get(title, 10)} for title, spec in find_uci_tables().items()}
    if missing_paths := [spec["dataset"] for title, spec in UCI_TABLES.items() if title not in tables]:
        yield ReportSection("Left out", f"FLOWER_SIM_DATA does not contain {', '.join(missing_paths)}.")
    cases = {case.name: case.get_spec() for case in paper.PAPER_CASES} | tables

    yield default.compare_with_pooled_mlp(runner, _select_cases(cases, [*tables, "ht-sensor"]), default.JOINT_UNIT_GRID)
    yield synthetic.evaluate_rare_class(runner.seed_count)
    yield synthetic.evaluate_sparse_signal(runner.seed_count)
    yield synthetic.evaluate_many_nodes()
    main_cases = _select_cases(cases, ["mnist-balanced", "spambase", "pen digits"])
    yield default.compare_variants(runner, main_cases)
    cost_cases = {title: spec for title, spec in cases.items() if title not in ("gisette", "ht-sensor", "red wine")}
    yield default.compare_with_split_learning(runner, cost_cases, default.SPLIT_LEARNING_GRID)
    leakage_cases = dict(main_cases)
    if "spambase" in cases:
        leakage_cases["spambase, 2 nodes"] = cases["spambase"] | {"nodes": 2}
        leakage_cases["spambase, 32 joint units"] = cases["spambase"] | {"settings": {"joint_units": 32}}
    yield privacy.report_gossip_leakage(runner, leakage_cases)
    yield from _run_encrypted_mode(runner)


def _run_encrypted_mode(runner: ExperimentRunner) -> Iterator[ReportSection]:
    cases: Cases = {title: {"spec": spec} for title, spec in find_uci_tables().items()}
    cases |= {name: {"spec": {"dataset": name}} for name in ("madelon", "arcene", "dexter")}
    if paths := find_credit_default_files():  # FATE's two-party example.
        cases["credit default"] = {"spec": {"dataset": str(paths[0]), "label": "y"}, "passive_path": str(paths[1])}

    table_titles = ["credit default", "adult", "bank marketing", "spambase", "pen digits"]
    other_titles = ["madelon", "arcene", "dexter", "white wine"]
    yield encrypted.compare_with_xgboost(runner, _select_cases(cases, table_titles + other_titles))
    yield encrypted.compare_with_xgboost(runner, _select_cases(cases, table_titles), encrypted.PARTIAL_COVERAGE)
    leakage_cases = _select_cases(cases, ["credit default", "adult", "spambase"])
    for title, case in _select_cases(cases, ["credit default", "pen digits"]).items():
        leakage_cases[f"{title}, 2,000 rows"] = case | {"max_row_count": 2000}
    if "adult" in cases:
        small_adult = cases["adult"] | {"max_row_count": 5000}
        categorical = ["workclass", "marital-status", "relationship", "race", "sex"]
        leakage_cases["adult, two numbers"] = small_adult | {"passive_columns": ["age", "hours-per-week"]}
        leakage_cases["adult, five categories"] = small_adult | {"passive_columns": categorical}
    yield from report_label_holder_leakage(runner, leakage_cases)


def _select_cases(cases: Cases, titles: Iterable[str]) -> Cases:
    return {title: cases[title] for title in titles if title in cases}
