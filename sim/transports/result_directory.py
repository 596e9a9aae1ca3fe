"""The files through which the `ServerApp` reports to `flower-sim`, because `flwr run` returns no result."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from flower_base.errors import UserError
from flower_base.protocol.progress import ProgressEvent
from flower_base.storage.atomic_write import write_atomically
from flower_base.storage.store import Record
from sim.spec import Outcome


class ResultDirectory:
    """Holds a run's progress log, and finally a record of its outcome or its error, which appears atomically."""

    def __init__(self, directory: Path) -> None:
        self._progress_path = directory / "progress"
        self._result_path = directory / "result"
        self._read_offset = 0
        self._progress_path.touch()

    def write_progress(self, event: ProgressEvent) -> None:
        """Append `event` to the progress log, as one line of JSON."""
        with self._progress_path.open("a") as file:
            print(json.dumps([event.activity, event.progress, dict(event.metrics)]), file=file)

    def read_progress(self) -> list[ProgressEvent]:
        """Return the events that were written since the previous call."""
        with self._progress_path.open("rb") as file:
            file.seek(self._read_offset)
            entries = [json.loads(line) for line in file]
            self._read_offset = file.tell()
        return [
            ProgressEvent(activity=activity, progress=(completed, total), metrics=metrics)
            for activity, (completed, total), metrics in entries
        ]

    def write_outcome(self, outcome: Outcome) -> None:
        fields = vars(outcome) | {"predictions": outcome.predictions.tolist()}
        arrays = {} if outcome.probabilities is None else {"probabilities": fields.pop("probabilities")}
        self._write_result(Record(fields, arrays))

    def write_error(self, error: UserError) -> None:
        self._write_result(Record({"error": str(error)}))

    def _write_result(self, record: Record) -> None:
        with write_atomically(self._result_path) as file:
            file.write(record.to_bytes())

    def is_finished(self) -> bool:
        return self._result_path.exists()

    def read_outcome(self) -> Outcome:
        """Return the outcome of the finished run, or raise its error."""
        record = Record.from_bytes(self._result_path.read_bytes())
        if "error" in record.meta:
            raise UserError(record.meta["error"])
        fields: dict[str, Any] = record.meta | record.arrays | {"predictions": np.array(record.meta["predictions"])}
        return Outcome(**fields)
