"""Jobs on a real SuperLink whose SuperNode and ClientApp processes are killed."""

import os
import signal

import pytest

from sim.method import get_node_name
from sim.transports.flwr_run import start_superlink, start_supernode, write_app
from sim.transports.processes import find_free_port
from tests.support import TIMEOUT_SECONDS, wait_until

# Each node blocks in its first fit, and writes its process id. The timeout is the default hour.
ONOC_APP = """
import os
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from flwr.server import ServerAppComponents
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import Strategy

import flower_onoc


def load_class(context):
    label = context.node_config["partition-id"]
    return np.random.default_rng(label).normal(9 * np.eye(4)[label], size=(40, 4)), label


def create_owner(context):
    pid_path = Path(context.run_config["directory"], str(context.node_config["partition-id"]))

    def encode(batch):
        if len(batch) > 4 and not pid_path.exists():
            pid_path.write_text(f"{os.getpid()}\\n")
            time.sleep(3600)
        return np.asarray(batch)

    return flower_onoc.Owner(encoder=encode)


def get_options(context):
    return {
        "nodes": 4,
        "probes": 9 * np.eye(4),
        "open_probes": True,
        "listen": context.run_config["listen"],
        "on_result": lambda prediction: print("Labels:", prediction.labels.tolist()),
    }
"""
COMPONENTS = {
    "message": """
client = ClientApp()
flower_onoc.register(client, load_class, create_owner)
server = ServerApp()

@server.main()
def main(grid, context):
    Strategy.start(flower_onoc.OnocStrategy(**get_options(context)), grid, ArrayRecord())
""",
    "classic": """
def client_fn(context):
    return flower_onoc.classic_client(context, load_class, create_owner)

def server_fn(context):
    return ServerAppComponents(strategy=flower_onoc.OnocClassicStrategy(**get_options(context)))

client = ClientApp(client_fn=client_fn)
server = ServerApp(server_fn=server_fn)
""",
}

# Trains twice. The second training pauses after round 3 until the test has killed a SuperNode.
DMLP_APP = """
import time
from pathlib import Path

import numpy as np
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

import flower_dmlp

X = np.random.default_rng(0).normal(size=(300, 4))
client = ClientApp()
server = ServerApp()


def load_columns(context):
    return X[:, context.node_config["partition-id"] :: 2], X.sum(axis=1) > 0


flower_dmlp.register(client, load_columns)


@server.main()
def main(grid, context):
    def pause_after_round_3(server_round, metrics):
        if server_round == 3:
            print("Paused")
            while not Path(context.run_config["directory"], "continue").exists():
                time.sleep(0.05)

    trainings = []
    for on_metrics in (None, pause_after_round_3):
        config = flower_dmlp.DmlpConfig(max_rounds=8)
        listen = context.run_config["listen"]
        strategy = flower_dmlp.DmlpStrategy(config, listen=listen, on_metrics=on_metrics)
        strategy.start(grid)
        trainings.append(strategy.result)
    print("Same losses:", trainings[0].history == trainings[1].history)
"""


def start_app(group, source, directory, listen):
    app = write_app(directory / "app", source, {"directory": str(directory), "listen": listen})
    group.start("run", "flwr", "run", app, "--stream")


def wait_for_run_log(group):
    group.children["run"].wait(TIMEOUT_SECONDS)
    return group.read_log("run")


def kill_supernode(group, index):
    supernode = group.children[get_node_name(index)]
    os.killpg(supernode.pid, signal.SIGKILL)
    supernode.wait()


@pytest.mark.parametrize("api", COMPONENTS)
def test_onoc_recovers_from_killed_client_apps_and_supernodes(api, group, tmp_path):
    listen = f"127.0.0.1:{find_free_port()}"
    server_addresses = ["", listen, "", listen]
    superlink_address = start_superlink(group)
    for index, server_address in enumerate(server_addresses):
        start_supernode(group, superlink_address, index, 4, server_address)
    start_app(group, ONOC_APP + COMPONENTS[api], tmp_path, listen)
    pid_paths = [tmp_path / str(index) for index in range(4)]
    group.wait_until(lambda: all(map(os.path.exists, pid_paths)), "run")
    wait_until(lambda: all(path.read_text().endswith("\n") for path in pid_paths))

    for index in (2, 3):
        kill_supernode(group, index)
        start_supernode(group, superlink_address, index, 4, server_addresses[index])
    for index in (0, 1):
        os.kill(int(pid_paths[index].read_text()), signal.SIGKILL)

    log = wait_for_run_log(group)
    assert "Labels: [0, 1, 2, 3]" in log, log
    assert "node-0, node-1, node-2, node-3 to reconnect" in log, log


def test_dmlp_reaches_the_same_model_after_a_supernode_is_killed(group, tmp_path):
    listen = f"127.0.0.1:{find_free_port()}"
    superlink_address = start_superlink(group)
    for index in range(2):
        start_supernode(group, superlink_address, index, 2, listen)
    start_app(group, DMLP_APP, tmp_path, listen)
    group.wait_until(lambda: "Paused" in group.read_log("run"), "run")

    kill_supernode(group, 1)
    start_supernode(group, superlink_address, 1, 2, listen)
    (tmp_path / "continue").touch()

    log = wait_for_run_log(group)
    assert "node-1 restarted" in log, log
    assert "Same losses: True" in log, log
