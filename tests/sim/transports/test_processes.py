import os
import sys
import tempfile

import psutil
import pytest

from sim.transports.flwr_run import start_run
from sim.transports.processes import open_process_group
from tests.support import TIMEOUT_SECONDS, wait_until

RESOURCE_REPORT_APP = """
import os, time
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

server = ServerApp()
client = ClientApp()

@client.query()
def report_resources(message, context):
    import ray
    text = f"GPUs {os.environ['CUDA_VISIBLE_DEVICES']}, cores {ray.cluster_resources()['CPU']}"
    return Message(RecordDict({"report": ConfigRecord({"text": text})}), reply_to=message)

@server.main()
def main(grid, context):
    while not (node_ids := list(grid.get_node_ids())):
        time.sleep(0.02)
    (reply,) = grid.send_and_receive([Message(RecordDict(), node_ids[0], "query")])
    print(reply.content["report"]["text"])
"""


@pytest.mark.ray
def test_ray_starts_with_long_temp_path_and_cpu_quota_and_keeps_gpus_visible(tmp_path, monkeypatch):
    temp_directory = tmp_path / ("t" * 50)
    temp_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temp_directory))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setenv("TMPDIR", str(temp_directory))
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # joblib uses the minimum of this and the CPU quota.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with open_process_group() as group:
        start_run(group, RESOURCE_REPORT_APP, {}, node_count=1, simulated=True)
        group.children["flwr run"].wait(TIMEOUT_SECONDS)
        assert "GPUs 3, cores 1.0" in group.read_log("flwr run")


def test_grandchildren_are_killed_without_killpg(monkeypatch):
    monkeypatch.delattr(os, "killpg")
    sleep_command = [sys.executable, "-c", "import time; time.sleep(400)"]
    with open_process_group() as group:
        child = group.start("child", sys.executable, "-c", f"import subprocess; subprocess.run({sleep_command})")
        wait_until(psutil.Process(child.pid).children)
        (grandchild,) = psutil.Process(child.pid).children()
    assert not grandchild.is_running()
