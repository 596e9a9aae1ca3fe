"""Benchmarks of the commands, from launch to exit."""

import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sim.bench.datasets import generate_images, generate_table
from sim.bench.measurement import (
    BenchmarkGroup,
    BenchmarkRow,
    Measurement,
    get_executable_path,
    measure_seconds,
    run_isolated,
)


def _measure_commands(quick: bool) -> Iterator[BenchmarkRow]:
    def time_command(program: str, *arguments: str) -> Measurement:
        return run_isolated(_time_command, program, *arguments, repeats=1 if quick else 3)

    for name in ("flower-onoc", "flower-dmlp", "flower-sim"):
        yield BenchmarkRow.from_goal(f"{name} --help", time_command(name, "--help"), goal_seconds=0.3)
    with tempfile.TemporaryDirectory() as directory:
        for row_count in [1000] if quick else [1000, 500_000]:
            path = str(Path(directory, f"{row_count}.csv"))
            run_isolated(_write_table, path, row_count)
            ours = time_command("flower-dmlp", "check", "--data", path, "--id", "id", "--label", "y")
            script = f"import pandas; pandas.read_csv({path!r}).describe()"
            reference = time_command("python", "-c", script)
            yield BenchmarkRow(f"flower-dmlp check, {row_count:,} × 20", ours, "pandas", reference)
        if quick:
            return
        path = str(Path(directory, "images"))
        run_isolated(_write_images, path, 2000)
        store = str(Path(directory, "store"))
        ours = time_command("flower-onoc", "fit", "--data", path, "--store", store, "--overwrite")
        read_images = f"[PIL.Image.open(file).load() for file in pathlib.Path({path!r}).rglob('*.png')]"
        reference = time_command("python", "-c", f"import pathlib, torch, PIL.Image; {read_images}")
        yield BenchmarkRow("flower-onoc fit, 2,000 PNGs of 64×64", ours, "import torch, read them", reference)


def _time_command(program: str, *arguments: str, repeats: int) -> Measurement:
    command = [str(get_executable_path(program)), *arguments]
    return Measurement(measure_seconds(lambda: subprocess.run(command, check=True, capture_output=True), repeats))


def _write_table(path: str, row_count: int) -> None:
    import pandas as pd

    data = generate_table(row_count, 20)
    pd.DataFrame(data.x_train).add_prefix("x").assign(y=data.y_train).to_csv(path, index_label="id")


def _write_images(directory: str, image_count: int) -> None:
    from PIL import Image

    data = generate_images(image_count, 64)
    for index, (image, label) in enumerate(zip(data.x_train, data.y_train, strict=True)):
        path = Path(directory, str(label), f"{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)


COMMANDS = BenchmarkGroup(
    "Commands",
    _measure_commands,
    "From launch to exit, the best of three, or one run with `--quick`. The references are Python scripts.",
)
