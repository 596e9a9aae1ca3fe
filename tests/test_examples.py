"""Copies of the apps in examples/, under `flwr run`."""

import re
import shutil

import pytest

from sim.transports.flwr_run import start_superlink
from tests.support import ROOT, run_command


@pytest.mark.ray
def test_both_examples_train_and_report_their_test(group, tmp_path):
    start_superlink(group, "--simulation")
    # One worker is the quickest to start, and fits any machine.
    cores = "--federation-config", "client-resources-num-cpus=1 init-args-num-cpus=1"
    logs = {}
    for name in ("hospitals", "bank"):
        copy = shutil.copytree(ROOT / "examples" / name, tmp_path / name)
        logs[name] = run_command(group, "flwr", "run", ".", "--stream", *cores, cwd=copy).stdout
    assert re.search(r"Test accuracy: (0\.9|1\.0)", logs["hospitals"]), logs["hospitals"]
    assert "New images: [0, 1, 2, 3, 0, 1, 2, 3]" in logs["hospitals"]
    assert re.search(r"'test_auc'.*Test AUC: 0\.9", logs["bank"], re.DOTALL), logs["bank"]
