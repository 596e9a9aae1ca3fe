"""How a command ends under a memory limit. The limit is generous, and each failure is raised on purpose."""

import signal
import subprocess
import sys

import pytest

from tests.support import TIMEOUT_SECONDS

APP = """
import os, resource, sys, threading
from flower_base.cli.command import CliApp
from flower_base.errors import UserError

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32))
app = CliApp("")

@app.command("run")
def run():
    {statement}

app(["run"])
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the limit.")


def run_statement(statement):
    command = [sys.executable, "-c", APP.format(statement=statement)]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=False)


@pytest.mark.parametrize(
    ("statement", "expected_status"),
    [
        ("os.abort()", -signal.SIGABRT),
        ("raise ImportError('failed to map segment from shared object')", 1),
        ("threading.Thread(target=bytes, args=[2**33]).start(); threading.Event().wait()", 1),
    ],
    ids=["native abort", "import", "thread"],
)
def test_unexpected_failure_ends_by_naming_the_limit(statement, expected_status):
    result = run_statement(statement)
    assert result.returncode == expected_status
    assert "lack of memory: the process is limited to 4,096 MiB of address space" in result.stderr.splitlines()[-1]


def test_memory_error_has_no_traceback():
    result = run_statement("bytes(2**33)")
    assert result.returncode == 1
    assert result.stderr.startswith("Error: Out of memory.")


@pytest.mark.parametrize(
    ("statement", "expected"), [("pass", (0, "")), ("raise UserError('Bad input.')", (1, "Error: Bad input.\n"))]
)
def test_other_endings_do_not_mention_memory(statement, expected):
    result = run_statement(statement)
    assert (result.returncode, result.stderr) == expected
