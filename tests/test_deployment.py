"""docs/deployment.md, on a real SuperLink and SuperNodes, with TLS and node authentication."""

import json
import re
import shlex
import subprocess
import tomllib

import numpy as np
import pytest
import tomli_w
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from sklearn.datasets import load_iris

from flower_base.storage.store import Store
from sim.transports.flwr_run import start_run, write_app
from sim.transports.processes import find_free_port, is_listening
from tests.support import TIMEOUT_SECONDS, encode_private_key, read_code_blocks, run_command

PAGE = "docs/deployment.md"
X, Y = load_iris(return_X_y=True)
TEST_MASK = np.arange(150) % 5 == 0
TRAIN_MASK = ~TEST_MASK


def write_node_data(directory, index):
    (directory / "data").mkdir(parents=True)
    class_mask = TRAIN_MASK & (index == Y % 2)
    np.savez(directory / "data/own_classes.npz", x=X[class_mask], y=Y[class_mask])
    np.savez(directory / "data/own_columns.npz", x=X[TRAIN_MASK, index::2], y=Y[TRAIN_MASK])
    np.savez(directory / "data/new_rows.npz", x=X[TEST_MASK, index::2])


def write_key(path):
    key = ec.generate_private_key(ec.SECP384R1())
    path.write_bytes(encode_private_key(key, serialization.PrivateFormat.OpenSSH))
    ssh_format = serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    path.with_suffix(".pub").write_bytes(key.public_key().public_bytes(*ssh_format))


@pytest.fixture
def listen_address(group, tmp_path, monkeypatch):
    """Start the page's SuperLink and two SuperNodes, and return the address for direct connections."""
    monkeypatch.chdir(tmp_path)
    subprocess.run(["bash", "-ec", *read_code_blocks(PAGE, "bash")], check=True, capture_output=True)
    superlink_port = find_free_port()
    direct_port = find_free_port()

    def use_local_addresses(text):
        text = text.replace("superlink.example", "127.0.0.1").replace("0.0.0.0", "127.0.0.1")
        ports = {"8000": superlink_port, "9100": direct_port}
        return re.sub(r"\b(8000|9100)\b", lambda match: str(ports[match[0]]), text)

    superlink_command, node_commands = read_code_blocks(PAGE, "sh")
    group.start("superlink", *shlex.split(use_local_addresses(superlink_command)))
    connections = tomllib.loads(use_local_addresses(*read_code_blocks(PAGE, "toml")))
    connections["superlink"]["own"]["root-certificates"] = str(tmp_path / "ca.pem")
    (group.home_directory / "flwr/config.toml").write_text(tomli_w.dumps(connections))
    group.wait_until(lambda: is_listening(superlink_port), "superlink")
    for index, name in enumerate(["north", "south"]):
        write_node_data(tmp_path / "srv" / name, index)
        write_key(tmp_path / name)
        commands = use_local_addresses(node_commands).replace("north", name).replace("9094", str(find_free_port()))
        register_command, start_command = commands.replace("/srv", f"{tmp_path}/srv").splitlines()
        run_command(group, *shlex.split(register_command))
        group.start(name, *shlex.split(start_command))
    return f"127.0.0.1:{direct_port}"


def test_documented_apps_run_on_one_deployment(listen_address, group, tmp_path):
    """Both apps share a deployment, which is slow to start, and so the nodes' stores."""
    np.save("probes.npy", X[TEST_MASK])
    config = {"probes": f"{tmp_path}/probes.npy", "store": f"{tmp_path}/model", "rounds": 1, "listen": listen_address}
    message_api_source, classic_source = read_code_blocks(PAGE, "py")

    app = write_app(tmp_path / "message_api", message_api_source, config)
    log = run_command(group, "flwr", "run", app, "--stream").stdout
    printed = {name: json.loads(value) for name, value in re.findall(r"(FedAvg|ON-OC|DMLP): (\[.*\])", log)}
    assert "Connecting directly" in group.read_log("north")
    assert printed.get("FedAvg") == [1.0], log
    assert np.mean(printed.get("ON-OC") == Y[TEST_MASK]) > 0.85, log
    assert np.mean(printed.get("DMLP") == Y[TEST_MASK]) > 0.7, log

    app = write_app(tmp_path / "classic", classic_source, {"rounds": 1})
    log = run_command(group, "flwr", "run", app, "--stream").stdout
    assert "Trained: 1" in log, log
    assert len(list((tmp_path / "srv/north/store").glob("model-*"))) == 2


PARTITIONED_APP = """
import numpy as np
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

import flower_onoc

client = ClientApp()
server = ServerApp()
Y = np.arange(120) % 3
X = np.random.default_rng(0).normal(9 * np.eye(4)[Y])
flower_onoc.register(client, lambda context: (X, Y))

@server.main()
def main(grid, context):
    strategy = flower_onoc.OnocStrategy(nodes=1, open_probes=True)
    if context.run_config["train"]:
        strategy.start(grid)
    else:
        print("Accuracy:", (strategy.predict(grid, X).labels == Y).mean())
"""


def test_supernode_with_only_partition_id_keeps_model_for_next_run(group):
    start_run(group, PARTITIONED_APP, {"train": True}, node_count=1, simulated=False)
    assert group.children["flwr run"].wait(TIMEOUT_SECONDS) == 0, group.read_log("flwr run")
    log = run_command(
        group, "flwr", "run", group.home_directory / "app", "--stream", "--run-config", "train=false"
    ).stdout
    assert re.search(r"Accuracy: (0\.9|1\.0)", log), log
    assert "onoc-index" in Store(group.home_directory / "flwr/stores/onoc/node-0")
