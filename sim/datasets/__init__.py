"""Datasets for simulations: built-in datasets by name, and the user's own files by path."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from flower_base.errors import UserError
from flower_base.files.labels import Task
from sim.datasets.builtin import LOADERS
from sim.datasets.custom import TableOptions, load_custom_dataset
from sim.datasets.dataset import Dataset, apply_task

__all__ = ["NAMES", "Dataset", "Task", "load"]

NAMES = tuple(LOADERS)


def load(
    data: str | Path,
    *,
    test_data: str | Path | None = None,
    label: str | None = None,
    seed: int = 0,
    task: Task | None = None,
    drop: Sequence[str] = (),
    max_rows: int | None = None,
    text: Sequence[str] = (),
    encoding: str | None = None,
    prefer_classes: bool = False,
) -> Dataset:
    """Load a dataset by name or path, split into training and test rows.

    Parameters
    ----------
    data : str or Path
        One of `NAMES`, or the path of a table, an npz or IDX file, or a directory with one subdirectory per class.
    test_data : str or Path, optional
        The test set for a `data` path. By default, a stratified quarter of the rows is held out.
    label : str, optional
        The label column of a table. By default, the column named label, class, target or y.
    seed : int, default=0
        Seed for selecting the test rows, the negatives of a balanced dataset, and the `max_rows` sample.
    task : {"classification", "regression"}, optional
        By default, inferred from the labels. Required for integer labels that could be either.
    drop : sequence of str, default=()
        Table columns to exclude, such as ids.
    max_rows : int, optional
        Keep a stratified sample of about this many training rows, and as many test rows.
    text : sequence of str, default=()
        Table columns to read as categories, such as postcodes.
    encoding : str, optional
        The encoding of a text table, such as "gbk". By default it is detected.
    prefer_classes : bool, default=False
        Without `task`, read integer labels as classes, unless most of their values are rare.

    Returns
    -------
    Dataset
        The training and test rows, with their labels.

    Raises
    ------
    UserError
        If the data cannot be found, downloaded or read, or its labels do not match `task`.
    """
    name = str(data).lower().replace("_", "-")
    if name in LOADERS:
        if test_data or label or drop or text or encoding:
            raise UserError(
                f"{name} is a built-in dataset, so `test_data`, `label`, `drop`, `text` and `encoding` do not apply. "
                f"Remove these options, or write ./{data} for a file or directory of that name."
            )
        dataset = apply_task(replace(LOADERS[name](seed), name=name), task)
    elif Path(data).exists():
        dataset = load_custom_dataset(
            Path(data), test_data, TableOptions(label, drop, text, encoding), task, seed, prefer_classes
        )
    else:
        matches = get_close_matches(name, NAMES, n=1)
        hint = f"Did you mean {matches[0]}?" if matches else f"The built-in datasets are {', '.join(NAMES)}."
        raise UserError(f"{str(data)!r} is not a file, a directory or a built-in dataset. {hint}")
    return dataset.subsample(max_rows, seed) if max_rows else dataset
