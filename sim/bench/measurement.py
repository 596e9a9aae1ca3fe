"""Measure time and peak memory in a new process, and format the measurements as table rows."""

import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import TYPE_CHECKING

from flower_base.errors import import_optional_dependency

if TYPE_CHECKING:
    from flower_base.protocol.progress import ProgressCallback
    from sim.spec import RunResult

HEADER = ["case", "ours", "MB", "beside", "time", "MB", "ratio", "target", "met"]


@dataclass(frozen=True)
class Measurement:
    """A duration, a remark such as the test score, and the peak memory. Zero means not measured."""

    seconds: float
    remark: str = ""
    megabytes: float = 0.0

    def format_cells(self) -> list[str]:
        # 0.9995 s and above would be formatted as 1e+03 ms.
        duration = f"{self.seconds:.3g} s" if self.seconds >= 0.9995 else f"{self.seconds * 1000:.3g} ms"
        remark = f" ({self.remark})" if self.remark else ""
        return [duration + remark if self.seconds else remark, f"{self.megabytes:.0f}" if self.megabytes else ""]


@dataclass(frozen=True)
class BenchmarkRow:
    """This library's measurement beside a reference: another library, a lower bound or a fixed goal."""

    case: str
    ours: Measurement
    reference_name: str
    reference: Measurement
    max_ratio: float | None = None
    compares_memory: bool = False

    @classmethod
    def from_goal(cls, case: str, ours: Measurement, goal_seconds: float) -> BenchmarkRow:
        """Create a row whose reference is a duration that must not be exceeded."""
        return cls(case, ours, "the aim", Measurement(goal_seconds), max_ratio=1)

    def format_cells(self) -> list[str]:
        """Format the row for the columns in `HEADER`."""
        if self.compares_memory:
            ratio = self.ours.megabytes / self.reference.megabytes
        else:
            ratio = self.ours.seconds / self.reference.seconds
        cells = [self.case, *self.ours.format_cells(), self.reference_name, *self.reference.format_cells()]
        if self.max_ratio is None:
            return [*cells, f"{ratio:.2f}", "", ""]
        return [*cells, f"{ratio:.2f}", f"{self.max_ratio:.3g}", "yes" if ratio <= self.max_ratio else "no"]


@dataclass(frozen=True)
class BenchmarkGroup:
    """One table of docs/benchmarks.md. `measure` takes `quick`, which selects a few small cases."""

    title: str
    measure: Callable[[bool], Iterator[BenchmarkRow]]
    note: str


def run_isolated[**P, T](function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `function` in a new process. If it returns a `Measurement` without memory, add the process's peak."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_call_and_add_peak_memory, partial(function, *args, **kwargs)).result()


def _call_and_add_peak_memory[T](function: Callable[[], T]) -> T:
    result = function()
    if isinstance(result, Measurement) and not result.megabytes:
        return replace(result, megabytes=_get_peak_bytes() / 1e6)
    return result


def _get_peak_bytes() -> int:
    """Return the peak resident memory of this process or of any terminated child, whichever is larger."""
    if sys.platform == "win32":
        return int(import_optional_dependency("psutil", "sim").Process().memory_info().peak_wset)
    import resource  # psutil reports the peak only on Windows.

    children_peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    if sys.platform == "darwin":
        return max(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, children_peak)
    # On Linux, a process inherits its parent's `ru_maxrss`, but not its VmHWM. Both are in KiB.
    status = Path("/proc/self/status").read_text()
    return 1024 * max(int(status.partition("VmHWM:")[2].split()[0]), children_peak)


def time_call[T](function: Callable[[], T]) -> tuple[T, float]:
    """Return the result of `function` and its wall time in seconds."""
    start_time = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start_time


def measure_seconds(function: Callable[[], object], repeats: int = 1) -> float:
    """Return the shortest wall time of `repeats` calls."""
    return min(time_call(function)[1] for _ in range(repeats))


def time_simulation(on_progress: ProgressCallback = lambda _: None, **spec: object) -> tuple[RunResult, float]:
    """Run the simulation with the `RunSpec` fields in `spec`. Return its result and wall time, without imports."""
    from sim.run import run
    from sim.spec import RunSpec

    return time_call(lambda: run(RunSpec.parse(spec), on_progress))


def get_executable_path(name: str) -> Path:
    """Return the path of a command in this Python environment."""
    return Path(sys.executable).with_name(name)
