"""Compares the ids and columns in a service's requests with the local node's training data."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from flower_base.errors import UserError
from flower_base.files.json_rows import Columns, JsonRows, collect_cells
from flower_dmlp.ids import is_unpadded
from flower_dmlp.node.data_profile import ColumnModel, DataProfile, convert_to_numbers
from flower_dmlp.owner import Owner
from flower_dmlp.rows import Rows

_WINDOW_ROWS = 64


@dataclass
class RequestValidator:
    """Tests a large request by itself, and small ones together with the rows that came before them."""

    profile: DataProfile
    model: ColumnModel
    owner: Owner
    _recent_values: dict[str, bytes] = field(default_factory=dict, init=False)  # By id, oldest first.

    def check_ids(self, rows: JsonRows, id_columns: Sequence[str]) -> None:
        """Raise `UserError` for a JSON number, or too few digits, in an id column that had leading zeros."""
        widths = {} if self.owner.allow_drift else self.profile.padded_id_widths
        width_by_name = {name: widths[index] for index, name in enumerate(id_columns) if index in widths}
        for name, cells in collect_cells(rows, width_by_name).items():
            for row_number, cell in enumerate(cells, 1):
                is_short = isinstance(cell, str) and is_unpadded(cell, width_by_name[name])
                if is_short or isinstance(cell, int | float):
                    raise UserError(
                        f"Row {row_number}: {name!r} is {cell!r}, but ids had leading zeros in training. Send it as a "
                        "string, with its zeros."
                    )

    def find_readable_rows(self, data: Rows, batches: Sequence[Columns], *, is_large: bool) -> np.ndarray:
        """Return a mask of the rows of `data` that can be scored, or raise `RemoteSafeError` if it has drifted.

        `batches` hold the same rows as arrays, which are much faster to read than a small DataFrame.
        """
        if is_large:
            self.profile.check_drift(self.model, data, self.owner)
        elif self.model.encoder.columns and self.profile.profiled_columns and not self.owner.allow_drift:
            self._check_with_recent_rows(data.ids or [], batches)
        return self.profile.find_scorable_rows(self.model, data.x)

    def _check_with_recent_rows(self, ids: list[str], batches: Sequence[Columns]) -> None:
        """Reject only rows that themselves show a drift, so that one client's fault does not affect the others."""
        encodings = self.model.encoder.columns or []
        columns = [
            convert_to_numbers(np.concatenate([batch[encoding.name] for batch in batches]), encoding.kind)
            for encoding in map(encodings.__getitem__, self.profile.profiled_columns)
        ]
        new_values = [row.tobytes() for row in np.column_stack(columns)]
        values_by_id = self._recent_values | dict(zip(ids, new_values, strict=True))
        self._recent_values = dict(list(values_by_id.items())[-_WINDOW_ROWS:])
        # A repeated id or row, as in a retry or a load test, is no further evidence.
        distinct_values = list(dict.fromkeys(values_by_id.values()))
        window = np.frombuffer(b"".join(distinct_values)).reshape(len(distinct_values), -1)
        is_new = [values in new_values for values in distinct_values]
        is_shifted = self.profile.values.find_shifted_cells(window)[is_new]
        self.profile.require_no_drift(self.model.encoder, is_shifted.any(axis=0))
