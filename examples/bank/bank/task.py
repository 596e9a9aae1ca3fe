"""The data: synthetic customers, with two columns at each firm."""

import numpy as np
import pandas as pd

from flower_dmlp import Rows


def load_data(partition_id: int, partition_count: int) -> tuple[Rows, Rows]:
    """Return a firm's training and test rows. Firm 0 has the labels; the others lack some rows."""
    random = np.random.default_rng(0)
    columns = random.normal(size=(1500, partition_count, 2))
    defaulted = columns.sum(axis=(1, 2)) + random.normal(size=1500) / 2 > 1
    table = pd.DataFrame(columns[:, partition_id], columns=["spend", "tenure"])
    table.index = [f"customer-{row}" for row in table.index]
    if partition_id:
        table = table.sample(frac=0.9, random_state=partition_id)
    else:
        table["defaulted"] = defaulted
    parts = table[~table.index.str.endswith("0")], table[table.index.str.endswith("0")]
    train, test = (Rows(p[["spend", "tenure"]], p.get("defaulted"), p.index) for p in parts)
    return train, test
