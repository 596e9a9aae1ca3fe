import json
import re
import sys
from typing import NamedTuple

import numpy as np
import pytest

from flower_base.errors import UserError
from sim.bench import GROUP_NAMES, run_benchmarks
from sim.bench.measurement import HEADER, BenchmarkRow, Measurement, run_isolated
from tests.support import run_command

# By group, the case and the reference of each row.
EXPECTED_ROWS = {
    "scattering": [("28×28, J=2", "kymatio")],
    "onoc": [("digits, local link", "plain pipeline")],
    "heads": [("class-means, 500 images, local", "NearestCentroid")],
    "hidden": [("2 classes, 1 at a time", "the aim")],
    "dmlp": [("500 × 30, defaults", "MLPClassifier"), ("500 × 30, same AUC", "MLPClassifier")],
    "blind": [("intersection, an id, both sides", "the aim"), ("training, 500 rows", "the aim")],
    "service": [
        ("blind, one row", "the aim"),
        ("blind, one row, explained", "the aim"),
        ("blind, 1,000 rows", "the aim"),
        ("blind, each of 32 rows from 16 clients", "the 32 before"),
        ("ON-OC, one node, one open image", "DMLP's aim"),
        ("ON-OC, 10 images", "DMLP's aim"),
    ],
    "links": [("DMLP round, gRPC, 2 nodes", "empty round")],
    "scaling": [("DMLP, 20 nodes", "2")],
    "commands": [
        ("flower-onoc --help", "the aim"),
        ("flower-dmlp --help", "the aim"),
        ("flower-sim --help", "the aim"),
        ("flower-dmlp check, 1,000 × 20", "pandas"),
    ],
}

# `flower-sim`, whose measured processes are forked after the large imports, which would take most of a quick run.
PRELOADING_CLI = """
import multiprocessing
from sim.bench import measurement
from sim.cli import app

multiprocessing.set_forkserver_preload(["torch", "pandas", "sklearn.datasets", "sklearn.neural_network"])
measurement.get_context = lambda _: multiprocessing.get_context("forkserver")
app()
"""


class TableRow(NamedTuple):
    case: str
    ours: str
    our_megabytes: str
    reference_name: str
    reference: str
    reference_megabytes: str
    ratio: str
    max_ratio: str
    is_met: str


def parse_seconds(cell):
    value, unit = cell.split()[:2]
    return float(value) * {"s": 1, "ms": 1e-3}[unit]


def parse_score(cell):
    value, percent_sign = re.search(r"\(([\d.]+)(%?)\)", cell).groups()
    return float(value) / 100 if percent_sign else float(value)


def test_row_shows_ratio_and_missed_target():
    row = BenchmarkRow("case", Measurement(0.5, "1%", 120), "peer", Measurement(2), max_ratio=0.2)
    assert row.format_cells() == ["case", "500 ms (1%)", "120", "peer", "2 s", "", "0.25", "0.2", "no"]


def test_memory_row_compares_megabytes():
    goal = Measurement(0, megabytes=500)
    row = BenchmarkRow("case", Measurement(3, megabytes=250), "goal", goal, max_ratio=1, compares_memory=True)
    assert row.format_cells() == ["case", "3 s", "250", "goal", "", "500", "0.50", "1", "yes"]


def test_isolated_process_excludes_parent_memory():
    allocation = np.ones(400_000_000, np.uint8)
    assert 0 < run_isolated(Measurement, 1.0).megabytes < allocation.nbytes / 1e6


def test_unknown_group_is_rejected():
    with pytest.raises(UserError, match="no benchmark group 'gosip'"):
        run_benchmarks(["gosip"])


def read_table(path):
    lines = [line for line in path.read_text(encoding="utf-8").splitlines() if line.startswith("|")]
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    assert header == HEADER
    return [TableRow(*row) for row in rows]


def assert_row_is_consistent(row):
    our_seconds = parse_seconds(row.ours)
    reference_seconds = parse_seconds(row.reference)
    assert our_seconds > 0
    assert reference_seconds > 0
    # Durations are rounded to three significant digits, and the ratio to two decimals.
    expected_ratio = our_seconds / reference_seconds
    assert abs(float(row.ratio) - expected_ratio) <= 0.011 * expected_ratio + 0.005
    if not row.max_ratio:
        assert row.is_met == ""
    elif float(row.ratio) != float(row.max_ratio):  # If they are equal after rounding, either value is correct.
        assert row.is_met == ("yes" if float(row.ratio) < float(row.max_ratio) else "no")


def test_quick_run_saves_consistent_tables(group, tmp_path, subtests):
    run_command(group, sys.executable, "-c", PRELOADING_CLI, "bench", "--quick", "--out", tmp_path)
    tables = {path.stem: read_table(path) for path in tmp_path.glob("*.md")}
    assert set(tables) == set(GROUP_NAMES)
    assert json.loads((tmp_path / "config.json").read_text())["config"]["groups"] == list(GROUP_NAMES)

    for name, rows in tables.items():
        with subtests.test("rows are complete and consistent", group=name):
            assert [(row.case, row.reference_name) for row in rows] == EXPECTED_ROWS[name]
            for row in rows:
                assert_row_is_consistent(row)

    for name in ("scattering", "onoc", "heads", "dmlp", "scaling"):
        with subtests.test("both sides report peak memory", group=name):
            assert int(tables[name][0].our_megabytes) > 0
            assert int(tables[name][0].reference_megabytes) > 0

    with subtests.test("ON-OC is as accurate as the reference pipeline"):
        (row,) = tables["onoc"]
        assert parse_score(row.ours) < min(0.03, parse_score(row.reference) + 0.01)

    with subtests.test("class means agree with NearestCentroid"):
        (row,) = tables["heads"]
        assert parse_score(row.ours) < 0.3
        assert parse_score(row.ours) == pytest.approx(parse_score(row.reference), abs=0.03)

    with subtests.test("DMLP's AUC agrees with the pooled MLP's"):
        for row in tables["dmlp"]:
            assert parse_score(row.ours) > 0.9
            assert parse_score(row.ours) == pytest.approx(parse_score(row.reference), abs=0.02)
