"""The ClientApp of one firm."""

from flwr.app import Context
from flwr.clientapp import ClientApp

import flower_dmlp
from bank.task import load_data

app = ClientApp()


def load_rows(context: Context) -> tuple[flower_dmlp.Rows, flower_dmlp.Rows]:
    config = context.node_config
    return load_data(int(config["partition-id"]), int(config["num-partitions"]))


# To train by gossip, pass owner=flower_dmlp.Owner(share_labels_with=["node-1"], accept_labels_from=["node-0"]).
flower_dmlp.register(app, lambda context: load_rows(context)[0], load_test=lambda context: load_rows(context)[1])
