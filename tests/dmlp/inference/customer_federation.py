"""A bank with labels, a shop and a telco, with named columns, in one process."""

import numpy as np
import pandas as pd

from flower_base.node.identity import create_seeded_identity
from flower_base.storage.store import Store
from flower_base.transport.local import run_local_job
from flower_dmlp.config import DmlpConfig
from flower_dmlp.inference.querier import create_querier_spec
from flower_dmlp.rows import Rows
from tests.dmlp.federation import make_node, predict_rows, train_model

NAMES = "bank", "shop", "telco"
MODES = "encrypted", "gossip"
COLUMNS = {"bank": ["a", "idle", "plan", "since"], "shop": ["b"], "telco": ["c"]}
UNKNOWN_NEW_CUSTOMERS = {"bank": slice(0), "shop": slice(30), "telco": slice(30, 50)}
CLASS_THRESHOLDS = {2: [0], 3: [-1, 1]}


def make_customers(row_count, seed, class_count):
    """Return features and labels, for regression if `class_count` is 0. `b` matters most, `idle` and `since` never."""
    rng = np.random.default_rng(seed)
    ids = pd.Index([f"{seed}-{row:04d}" for row in range(row_count)], name="id")
    x = pd.DataFrame(rng.normal(size=(row_count, 4)).round(4), ids, ["a", "idle", "b", "c"])
    x["plan"] = rng.choice(["basic", "gold"], row_count, p=[0.7, 0.3])
    x["since"] = (np.datetime64("2020-01-01") + rng.integers(900, size=row_count).astype("m8[D]")).astype(str)
    risk = x["a"] + (x["plan"] == "gold") + 2 * x["b"] + x["c"] + 0.3 * rng.normal(size=row_count)
    return x, np.digitize(risk, CLASS_THRESHOLDS[class_count]) if class_count else 50 + 10 * risk.to_numpy()


def make_rows(x, y=None):
    return Rows(x.astype({"since": "datetime64[us]"}) if "since" in x else x, y, x.index)


class CustomerFederation:
    """A trained model, and 300 new customers. The shop lacks the first 30 of them, and the telco the next 20.

    The first of `names` has the labels, and is the querier. `peer_options` configure the `Owner` of the others.
    """

    def __init__(self, mode, class_count=2, directory=None, settings=None, names=NAMES, **peer_options):
        self.mode = mode
        self.names = names
        self.store = Store(directory and directory / "bank")
        x, y = make_customers(600, 0, class_count)
        self.x, self.y = make_customers(300, 1, class_count)
        querier_options = {
            "share_labels_with": names[1:] if mode == "gossip" else (),
            "allow_missing": True,
            "share_predictions": True,
            "task": "classification" if class_count else "regression",
        }
        self.nodes = []
        for index, name in enumerate(names):
            identity = create_seeded_identity(name, 0, index, Store(directory and directory / name))
            data = make_rows(x[COLUMNS[name]], None if index else y)
            prediction_data = make_rows(self.get_new_customers(name))
            options = {"accept_labels_from": names[:1]} | peer_options if index else querier_options
            self.nodes.append(make_node(name, data, prediction_data, identity=identity, max_joint_units=4, **options))
        self.local_node = self.nodes[0].node
        self.training = self.train_model(**settings or {})

    def get_new_customers(self, name):
        return self.x[COLUMNS[name]].drop(self.x.index[UNKNOWN_NEW_CUSTOMERS[name]])

    def train_model(self, overwrite=False, **settings):
        config = DmlpConfig.parse({"max_rounds": 2 if self.mode == "encrypted" else 25} | settings)
        return train_model(self.nodes, config, alone=True, store=self.store, overwrite=overwrite)

    def predict_rows(self, training=None, **options):
        return predict_rows(training or self.training, self.nodes, **options)

    def explain_rows(self, ids=None, **options):
        spec = create_querier_spec(
            self.training,
            self.local_node,
            lambda querier: querier.predict_with_attributions(ids, balanced=False),
            **options,
        )
        return run_local_job(spec, self.nodes).frame().set_index("id")

    def evaluate_model(self, y=None, as_party=True, **options):
        y = self.y if y is None else y
        x = self.get_new_customers(self.names[0])
        data = make_rows(x, y[self.x.index.isin(x.index)])
        node = self.local_node if as_party else None
        spec = create_querier_spec(self.training, node, lambda querier: querier.evaluate(data), **options)
        return run_local_job(spec, self.nodes).to_json()
