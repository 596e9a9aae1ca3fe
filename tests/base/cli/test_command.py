import signal
import subprocess
import sys

from tests.support import TIMEOUT_SECONDS

APP_WITH_SIGTERM_IN_FINALIZER = """
import signal, time
from flower_base.cli.command import CliApp

class Resource:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

app = CliApp("")

@app.command("wait")
def wait():
    Resource()
    time.sleep(20)

app(["wait"])
"""


def test_sigterm_inside_a_finalizer_still_stops_the_command():
    result = subprocess.run([sys.executable, "-c", APP_WITH_SIGTERM_IN_FINALIZER], timeout=TIMEOUT_SECONDS, check=False)
    assert result.returncode == 128 + signal.SIGTERM
