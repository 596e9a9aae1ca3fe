"""The ClientApp of one hospital."""

from flwr.app import Context
from flwr.clientapp import ClientApp
from torch.utils.data import DataLoader

import flower_onoc
from hospitals.task import load_data

app = ClientApp()


def create_loaders(context: Context) -> tuple[DataLoader, DataLoader]:
    config = context.node_config
    return load_data(int(config["partition-id"]), int(config["num-partitions"]))


flower_onoc.register(
    app, lambda context: create_loaders(context)[0], load_test=lambda context: create_loaders(context)[1]
)
