"""Starting Flower and Ray processes without telemetry, and terminating all of their descendants."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import getproxies_environment

from flower_base.cli.command import NO_TELEMETRY_ENV
from flower_base.errors import UserError, import_optional_dependency
from sim.datasets.download import get_cache_directory

_LOG_TAIL_LENGTH = 3000
_PR_SET_CHILD_SUBREAPER = 36  # From <linux/prctl.h>.
_MAX_TEMP_PATH_LENGTH = 20  # A socket path is limited to 103 bytes, of which Ray adds about 70.


def find_free_port() -> int:
    """Return a loopback port that is currently unused."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return int(sock.getsockname()[1])


def is_listening(port: int) -> bool:
    """Return whether the loopback `port` accepts connections."""
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0


class ProcessGroup:
    """Named child processes with a private `home_directory`, which also contains their logs."""

    def __init__(self, home_directory: Path) -> None:
        self.home_directory = home_directory
        self.children: dict[str, subprocess.Popen[bytes]] = {}
        # Without this file, Ray queries cloud metadata addresses at startup.
        (home_directory / "ray_bootstrap_config.yaml").write_text("{}")
        (home_directory / "flwr").mkdir()
        # Traffic between Flower's processes is unencrypted, so it must bypass any proxy. Downloads may use one.
        no_proxy = f"localhost,127.0.0.1,::1,{getproxies_environment().get('no', '')}".strip(",")
        self.env = {
            **os.environ,
            **NO_TELEMETRY_ENV,
            **dict.fromkeys(["no_proxy", "NO_PROXY", "no_grpc_proxy"], no_proxy),
            **dict.fromkeys(["HOME", "USERPROFILE", "RAY_TMPDIR"], str(home_directory)),
            "FLWR_HOME": str(home_directory / "flwr"),
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
            "FLOWER_SIM_CACHE": str(get_cache_directory()),
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # Nodes see all GPUs, as on the other transports.
            # Flower starts its own commands by name.
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            # Children must find the same packages despite their different HOME, and also the user's modules.
            "PYTHONPATH": os.pathsep.join([*filter(None, sys.path), str(Path.cwd())]),
            "PYTHONUNBUFFERED": "1",
        }

    def start(self, name: str, *command: object, **env: str) -> subprocess.Popen[bytes]:
        """Start `command` as the child `name`, in a new session so that it does not receive Ctrl-C."""
        with (self.home_directory / f"{name}.log").open("ab") as log_file:
            self.children[name] = subprocess.Popen(
                list(map(str, command)),
                env=self.env | env,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        return self.children[name]

    def read_log(self, name: str) -> str:
        """Return the standard output and standard error of the child `name`."""
        return (self.home_directory / f"{name}.log").read_text(errors="replace")

    def create_error(self, name: str) -> UserError:
        """Create an error that quotes the end of the log of the child `name`."""
        return UserError(f"`{name}` failed. The end of its log:\n{self.read_log(name)[-_LOG_TAIL_LENGTH:]}")

    def wait_until(self, condition: Callable[[], object], *required_children: str) -> None:
        """Poll `condition` without a timeout. Raise `UserError` if one of `required_children` exits first."""
        while not condition():
            for name in required_children:
                if self.children[name].poll() is not None and not condition():
                    raise self.create_error(name)
            time.sleep(0.05)

    def kill_all(self) -> None:
        """Kill the children and all of their descendants, including those in other sessions."""
        psutil = import_optional_dependency("psutil", "sim")
        processes = []
        for child in self.children.values():
            with suppress(psutil.NoSuchProcess):
                if child.poll() is None:
                    process = psutil.Process(child.pid)
                    processes += [process, *process.children(recursive=True)]
        with _enable_subreaper():
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            for child in self.children.values():
                if hasattr(os, "killpg"):  # Reaches orphaned descendants. Windows has no POSIX process groups.
                    with suppress(ProcessLookupError, PermissionError):
                        os.killpg(child.pid, signal.SIGKILL)
                child.wait()
            psutil.wait_procs(processes, timeout=5)


@contextmanager
def _enable_subreaper() -> Iterator[None]:
    """On Linux, reparent orphaned descendants to this process, because a container's init may never reap them."""
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *_: 0
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


@contextmanager
def open_process_group() -> Iterator[ProcessGroup]:
    """Create a `ProcessGroup` whose children are killed on exit from the block, even after SIGTERM."""
    import_optional_dependency("psutil", "sim")
    is_main_thread = threading.current_thread() is threading.main_thread()
    if is_main_thread:
        previous_handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    is_temp_path_too_long = os.name == "posix" and len(tempfile.gettempdirb()) > _MAX_TEMP_PATH_LENGTH
    parent_directory = "/tmp" if is_temp_path_too_long else None
    with tempfile.TemporaryDirectory(prefix="flwr-", dir=parent_directory, ignore_cleanup_errors=True) as directory:
        group = ProcessGroup(Path(directory))
        try:
            yield group
        finally:
            group.kill_all()
            if is_main_thread:
                signal.signal(signal.SIGTERM, previous_handler)


def count_cores_per_node(node_count: int) -> int:
    """Divide the cores available to this process, within a container's CPU quota, by `node_count`."""
    return max(1, int(import_optional_dependency("joblib", "sim").cpu_count()) // node_count)


def get_thread_limit_env(node_count: int) -> dict[str, str]:
    """Return the environment variables that divide the cores among `node_count` concurrent nodes."""
    return {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(count_cores_per_node(node_count)))}
