"""Compare the federated methods and their baselines on one data set."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from flower_base.errors import import_optional_dependency

if TYPE_CHECKING:
    from flower_base.protocol.progress import ProgressCallback
    from sim.compare.results import ComparisonResult


def compare(
    data: str | Path,
    out: str | Path,
    *,
    test_data: str | Path | None = None,
    label: str | None = None,
    task: str | None = None,
    drop: Sequence[str] = (),
    text: Sequence[str] = (),
    encoding: str | None = None,
    max_rows: int | None = None,
    split: str = "class",
    nodes: int | None = None,
    methods: Sequence[str] = (),
    seeds: int = 3,
    tune: int | None = None,
    model: str | None = None,
    link: str = "local",
    settings: Mapping[str, object] | None = None,
    sweep: Mapping[str, Sequence[object]] | None = None,
    quick: bool = False,
    on_stage: ProgressCallback = lambda _: None,
) -> ComparisonResult:
    """Run methods and baselines on the same test rows, and write tables and a report.

    Parameters
    ----------
    data : str or Path
        Name of a built-in data set, or path of a custom one.
    out : str or Path
        Output directory. Runs that are cached in it are not repeated.
    test_data, label, task, drop, text, encoding, max_rows : optional
        Passed to `sim.datasets.load`.
    split : str, default="class"
        How rows are partitioned among the nodes, or "column" to partition columns.
    nodes : int, optional
        Number of nodes. By default one per class for the "class" split, and otherwise 10.
    methods : sequence of str, optional
        Built-in names, or custom methods as "module:name". By default all that support `split`.
    seeds : int, default=3
        Number of runs of each method.
    tune : int, optional
        Maximum number of hyperparameter candidates per baseline. By default all.
    model : str, optional
        Network of the baselines, as "module:factory".
    link : {"local", "simulation", "grpc", "superlink", "direct"}, default="local"
        Transport of the federated methods.
    settings : mapping, optional
        Fixed settings, by "KEY" for every method that has the setting, or by "METHOD.KEY" for one method.
    sweep : mapping, optional
        Lists of values of a setting, of "split" or of "nodes". Every combination is run.
    quick : bool, default=False
        Use few rows and rounds, one seed and no tuning.
    on_stage : callable, optional
        Called with each progress event.

    Returns
    -------
    ComparisonResult
        The result of each method. A method that cannot run has a failure message in place of scores.

    Raises
    ------
    UserError
        If an option is invalid, or if no method ran.
    """
    import_optional_dependency("matplotlib", "sim")
    from sim.compare.plan import ComparisonOptions
    from sim.compare.report import save_comparison
    from sim.compare.runner import run_comparison

    data_options = {"data": data, "test_data": test_data, "label": label, "task": task, "drop": drop, "text": text}
    run_options = {"max_rows": max_rows, "split": split, "nodes": nodes, "link": link, "seeds": seeds, "quick": quick}
    method_options = {
        "methods": methods,
        "tune": tune,
        "model": model,
        "settings": settings or {},
        "sweep": sweep or {},
    }
    options = ComparisonOptions.parse({**data_options, "encoding": encoding, **run_options, **method_options})
    comparison = run_comparison(options, Path(out), on_stage)
    save_comparison(comparison, Path(out))
    return comparison
