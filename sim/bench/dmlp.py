"""Benchmarks of DMLP: gossip and the encrypted mode, through the estimator and the commands."""

import json
import secrets
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sim.bench.datasets import DataLoader, DataSplit, generate_table, generate_word_counts, load_builtin
from sim.bench.measurement import (
    BenchmarkGroup,
    BenchmarkRow,
    Measurement,
    get_executable_path,
    measure_seconds,
    run_isolated,
    time_call,
)
from sim.datasets.sources import find_credit_default_files
from sim.transports.processes import find_free_port, open_process_group

if TYPE_CHECKING:
    import pandas as pd
    from sklearn.base import BaseEstimator
    from sklearn.pipeline import Pipeline

type TableLoader = Callable[[], tuple[pd.DataFrame, pd.DataFrame]]
"""Returns the tables of the two parties: the bank's, with the label column `y`, and the shop's."""

_ESTIMATOR_CASES: list[tuple[str, DataLoader]] = [
    ("500 × 30", partial(generate_table, 500, 30)),
    ("tall, 100,000 × 50", partial(generate_table, 100_000, 50)),
    ("wide, 1,000 × 5,000", partial(generate_table, 1000, 5000)),
    ("sparse, 5,000 × 30,000", partial(generate_word_counts, 5000, 30_000)),
    ("20,000 × 12", partial(generate_table, 20_000, 12)),
    ("mnist-balanced", partial(load_builtin, "mnist-balanced", flatten=True)),
]
_CURVE_ROUND_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48)
_CURVE_EPOCH_COUNT = 40
_AUC_TOLERANCE = 0.002
_GOSSIP_FLAGS = ("--share-labels-with", "shop", "--task", "classification")
_POOLED_SCRIPT = """
import sys, pandas, sklearn.neural_network as networks, sklearn.preprocessing as scaling
bank, shop = (pandas.read_csv(f"{sys.argv[1]}/{n}.csv", index_col="id") for n in ("bank", "shop"))
x = scaling.scale(bank.drop(columns="y").join(shop))
networks.MLPClassifier(early_stopping=True, random_state=0).fit(x, bank["y"])
"""


def _measure_gossip(quick: bool) -> Iterator[BenchmarkRow]:
    for case, load_data in _ESTIMATOR_CASES[:1] if quick else _ESTIMATOR_CASES:
        ours = run_isolated(_time_dmlp, load_data)
        reference = run_isolated(_time_mlp, load_data)
        yield BenchmarkRow(f"{case}, defaults", ours, "MLPClassifier", reference, max_ratio=0.5)
        curves = run_isolated(_time_dmlp_by_round, load_data), run_isolated(_time_mlp_by_epoch, load_data)
        # The remark of each point is its test AUC.
        goal_auc = min(max(float(point.remark) for point in curve) for curve in curves) - _AUC_TOLERANCE
        ours, reference = (next(point for point in curve if float(point.remark) >= goal_auc) for curve in curves)
        yield BenchmarkRow(f"{case}, same AUC", ours, "MLPClassifier", reference, max_ratio=1)
    if quick:
        return
    for row_count in (500, 30_000, 300_000):
        load_tables = partial(_generate_party_tables, row_count)
        ours = run_isolated(_time_training_commands, load_tables, _GOSSIP_FLAGS)
        reference = run_isolated(_time_pooled_script, load_tables)
        yield BenchmarkRow(f"commands, {row_count:,} rows", ours, "pooled script", reference)
    load_tables = partial(_generate_party_tables, 25_000, class_count=1000)
    ours = run_isolated(_time_training_commands, load_tables, (*_GOSSIP_FLAGS, "--set", "max-rounds=6"))
    case = "commands, 25,000 rows of 1,000 classes, six rounds: memory"
    yield BenchmarkRow(case, ours, "the aim", Measurement(0, megabytes=500), max_ratio=1, compares_memory=True)


def _format_test_auc(model: BaseEstimator, data: DataSplit) -> str:
    from flower_base.evaluation.metrics import compute_auc

    return f"{compute_auc(data.y_test == model.classes_[1], model.predict_proba(data.x_test)[:, 1]):.4f}"


def _time_fit(model: BaseEstimator, data: DataSplit) -> Measurement:
    seconds = measure_seconds(lambda: model.fit(data.x_train, data.y_train))
    return Measurement(seconds, _format_test_auc(model, data))


def _time_dmlp(load_data: DataLoader) -> Measurement:
    from flower_dmlp import DmlpClassifier

    return _time_fit(DmlpClassifier(n_nodes=10), load_data())


def _time_dmlp_by_round(load_data: DataLoader) -> list[Measurement]:
    from flower_dmlp import DmlpClassifier

    data = load_data()
    return [_time_fit(DmlpClassifier(n_nodes=10, max_rounds=count), data) for count in _CURVE_ROUND_COUNTS]


def _create_mlp_pipeline(x: Any) -> Pipeline:
    """Create a default `MLPClassifier` behind a scaler that suits the dense or sparse matrix `x`."""
    from scipy.sparse import issparse
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import MaxAbsScaler, StandardScaler

    scaler = MaxAbsScaler() if issparse(x) or x.min() >= 0 else StandardScaler()
    return make_pipeline(scaler, MLPClassifier(random_state=0))


def _time_mlp(load_data: DataLoader) -> Measurement:
    data = load_data()
    pipeline = _create_mlp_pipeline(data.x_train)
    warnings.simplefilter("ignore")  # MLPClassifier warns if it reaches its epoch limit.
    return _time_fit(pipeline, data)


def _time_mlp_by_epoch(load_data: DataLoader) -> list[Measurement]:
    data = load_data()
    pipeline = _create_mlp_pipeline(data.x_train)
    scaler, mlp = pipeline
    x, seconds = time_call(lambda: scaler.fit_transform(data.x_train))
    classes = sorted(set(data.y_train))
    curve = []
    for _ in range(_CURVE_EPOCH_COUNT):
        seconds += measure_seconds(lambda: mlp.partial_fit(x, data.y_train, classes=classes))
        curve.append(Measurement(seconds, _format_test_auc(pipeline, data)))
    return curve


def _measure_encrypted_mode(quick: bool) -> Iterator[BenchmarkRow]:
    ours = run_isolated(_time_intersection, 2000 if quick else 200_000)
    yield BenchmarkRow.from_goal("intersection, an id, both sides", ours, goal_seconds=200e-6)
    for row_count, goal_seconds in [(500, 20)] if quick else [(500, 20), (30_000, 20), (1_000_000, 600)]:
        ours = run_isolated(_time_encrypted_training, partial(_generate_party_tables, row_count))
        yield BenchmarkRow.from_goal(f"training, {row_count:,} rows", ours, goal_seconds)
    if not quick and (paths := find_credit_default_files()):
        ours = run_isolated(_time_encrypted_training, partial(_read_credit_default, *paths))
        yield BenchmarkRow.from_goal("training, credit default", ours, goal_seconds=20)


def _time_intersection(id_count: int) -> Measurement:
    """Measure the time per id of both sides of a private set intersection."""
    from flower_base.crypto import psi

    ids = list(map(str, range(id_count)))
    key = secrets.token_bytes(32)
    blinding_secret = secrets.token_bytes(32)

    def intersect() -> None:
        evaluated_ids = psi.evaluate_blinded_ids(psi.blind_ids(ids, blinding_secret), key)
        values = psi.unblind_ids(ids, evaluated_ids, blinding_secret)
        psi.find_matches(values, psi.get_tags(psi.evaluate_local_ids(ids, key)[0]))

    start_cpu_time = time.process_time()
    seconds = measure_seconds(intersect)
    cpu_seconds = time.process_time() - start_cpu_time
    return Measurement(seconds / id_count, f"{cpu_seconds / id_count * 1e6:.0f} µs of CPU")


def _time_encrypted_training(load_tables: TableLoader) -> Measurement:
    # Without a value for the memory, `run_isolated` reports the larger peak of the two commands.
    return replace(_time_training_commands(load_tables), megabytes=0)


def _time_training_commands(load_tables: TableLoader, train_flags: Sequence[str] = ()) -> Measurement:
    """Time `flower-dmlp train` at the bank, with `flower-dmlp node` at the shop. The memory is the shop's peak."""
    import psutil

    def get_children_cpu_seconds() -> float:
        cpu_times = psutil.Process().cpu_times()
        return cpu_times.children_user + cpu_times.children_system

    with open_process_group() as group:
        directory = group.home_directory
        run_isolated(_write_party_tables, directory, load_tables)
        program = get_executable_path("flower-dmlp")
        address = f"127.0.0.1:{find_free_port()}"

        def get_party_flags(name: str) -> list[object]:
            return ["--name", name, "--data", directory / f"{name}.csv", "--id", "id", "--store", directory / name]

        start_time = time.perf_counter()
        start_cpu_seconds = get_children_cpu_seconds()
        node_flags = "--server", address, "--accept-labels-from", "bank"
        shop = group.start("shop", program, "node", *get_party_flags("shop"), *node_flags)
        job_flags = "--label", "y", "--nodes", "shop", "--listen", address, "--json", *train_flags
        bank = group.start("bank", program, "train", *get_party_flags("bank"), *job_flags)
        shop_process = psutil.Process(shop.pid)
        peak_bytes = 0
        while bank.poll() is None and shop.poll() is None:
            peak_bytes = max(peak_bytes, shop_process.memory_info().rss)
            time.sleep(0.01)
        if bank.wait():
            raise group.create_error("bank")
        seconds = time.perf_counter() - start_time
        shop.terminate()
        shop.wait()  # A child's CPU time is counted only after it is reaped.
        cpu_seconds = get_children_cpu_seconds() - start_cpu_seconds
        summary = json.loads(group.read_log("bank").splitlines()[-1])
    sent_megabytes = (summary["bytes_up"] + summary["bytes_down"]) / 1e6
    return Measurement(seconds, f"{cpu_seconds:.3g} CPU-s, {sent_megabytes:,.0f} MB sent", peak_bytes / 1e6)


def _time_pooled_script(load_tables: TableLoader) -> Measurement:
    with open_process_group() as group:
        run_isolated(_write_party_tables, group.home_directory, load_tables)
        start_time = time.perf_counter()
        if group.start("pooled", sys.executable, "-c", _POOLED_SCRIPT, group.home_directory).wait():
            raise group.create_error("pooled")
        return Measurement(time.perf_counter() - start_time)


def _write_party_tables(directory: Path, load_tables: TableLoader) -> None:
    for name, table in zip(("bank", "shop"), load_tables(), strict=True):
        table.to_csv(directory / f"{name}.csv", index_label="id")


def _generate_party_tables(row_count: int, class_count: int = 2) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Generate 20 columns for each party. The shop's rows are shuffled."""
    import pandas as pd

    data = generate_table(row_count, 40, class_count=class_count)
    table = pd.DataFrame(data.x_train).add_prefix("x")
    return table.iloc[:, :20].assign(y=data.y_train), table.iloc[:, 20:].sample(frac=1)


def _read_credit_default(bank_path: Path, shop_path: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Read the training rows, which are all but every fourth id."""
    import pandas as pd

    bank, shop = (pd.read_csv(path, index_col="id").sort_index() for path in (bank_path, shop_path))
    return bank.drop(bank.index[::4]), shop.drop(shop.index[::4])


GOSSIP = BenchmarkGroup(
    "Gossip",
    _measure_gossip,
    "In brackets, the test AUC. DmlpClassifier has ten nodes. MLPClassifier has its defaults, on scaled columns. "
    "`defaults` times each until its own stopping rule ends it. `same AUC` times the fewest rounds or epochs that "
    f"come within {_AUC_TOLERANCE} of the lower of the two best AUCs. `commands` times `train` and `node`, beside a "
    "script that joins their files and fits MLPClassifier with early stopping; MB is the peak of `node`.",
)
ENCRYPTED_MODE = BenchmarkGroup(
    "Blind partners",
    _measure_encrypted_mode,
    "A training is `flower-dmlp train` at the label holder and `flower-dmlp node` at the passive party, on "
    "loopback, from launch to exit, intersection included. MB is the larger process's peak.",
)
