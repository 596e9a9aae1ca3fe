import numpy as np
import pandas as pd

from flower_onoc.samples import Table


def test_reorder_columns_matches_names_and_keeps_types_apart():
    table = Table.from_array_like(pd.DataFrame({"a": [1.0], "b": ["x"], "c": [2.0], "d": ["y"], "e": [3.0]}))
    reordered = table.reorder_columns({"E": "number", "D": "text", "A": "number", "B": "text", "C": "number"})
    np.testing.assert_array_equal(reordered.numbers, [[3, 1, 2]])
    assert reordered.texts.tolist() == [["y", "x"]]
