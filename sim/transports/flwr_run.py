"""The `simulation`, `superlink` and `direct` transports: `flwr run` on a temporary SuperLink."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from flower_base.errors import import_optional_dependency
from flower_base.protocol.progress import ProgressCallback
from sim.datasets import NAMES
from sim.method import get_node_name
from sim.spec import Outcome, RunSpec
from sim.transports.processes import (
    ProcessGroup,
    count_cores_per_node,
    find_free_port,
    get_thread_limit_env,
    is_listening,
    open_process_group,
)
from sim.transports.result_directory import ResultDirectory

_APP_SOURCE = "from sim import app\n\nserver = app.server\nclient = app.client\n"


def run_flower_app(spec: RunSpec, on_progress: ProgressCallback) -> Outcome:
    """Run `sim.app` with `flwr run`, and return the outcome that its server reports."""
    with open_process_group() as group:
        results = ResultDirectory(group.home_directory)
        listen = f"127.0.0.1:{find_free_port()}" if spec.link == "direct" else ""
        spec_json = _make_paths_absolute(spec).model_dump_json()
        run_config = {"spec": spec_json, "result-directory": str(group.home_directory), "listen": listen}
        is_simulated = spec.link == "simulation"
        start_run(group, _APP_SOURCE, run_config, spec.nodes or 0, simulated=is_simulated, server_address=listen)

        def poll_results() -> bool:
            for event in results.read_progress():
                on_progress(event)
            return results.is_finished()

        # `flwr run` exits with status 0 even after a failure, so only the result files indicate success.
        group.wait_until(poll_results, *group.children)
        return results.read_outcome()


def _make_paths_absolute(spec: RunSpec) -> RunSpec:
    """Resolve the paths in `spec`, because the app runs in another working directory."""

    def resolve_existing(paths: Mapping[str, Any]) -> dict[str, Any]:
        return {key: str(Path(path).resolve()) for key, path in paths.items() if path and Path(path).exists()}

    datasets = {"dataset": spec.dataset, "test_data": spec.test_data}
    data_paths = resolve_existing({key: value for key, value in datasets.items() if value not in NAMES})
    encoder_paths = resolve_existing({key: spec.settings.get(key) for key in ("encoder", "reference")})
    return spec.model_copy(update=data_paths | {"settings": spec.settings | encoder_paths})


def write_app(directory: Path, source: str, run_config: Mapping[str, object]) -> Path:
    """Write a Flower app into `directory`. Its only module is `source`, which must define `server` and `client`."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "launched.py").write_text(source)
    components = {"serverapp": "launched:server", "clientapp": "launched:client"}
    app = {"publisher": "local", "components": components, "config": dict(run_config)}
    pyproject = {"project": {"name": "launched", "version": "1.0.0"}, "tool": {"flwr": {"app": app}}}
    (directory / "pyproject.toml").write_text(tomli_w.dumps(pyproject))
    return directory


def start_superlink(group: ProcessGroup, *options: object) -> str:
    """Start a SuperLink on loopback, make it the default connection of `group`, and return its address."""
    port = find_free_port()
    address = f"127.0.0.1:{port}"
    group.start("superlink", "flower-superlink", "--host", "127.0.0.1", "--port", port, "--insecure", *options)
    connections = {"superlink": {"default": "loopback", "loopback": {"address": address, "insecure": True}}}
    (group.home_directory / "flwr" / "config.toml").write_text(tomli_w.dumps(connections))
    group.wait_until(lambda: is_listening(port), "superlink")
    return address


def start_supernode(
    group: ProcessGroup, superlink_address: str, index: int, node_count: int, server_address: str = ""
) -> None:
    """Start the SuperNode of partition `index`. With `server_address`, it connects directly to the `ServerApp`."""
    node_config = f"partition-id={index} num-partitions={node_count}"
    if server_address:
        node_config += f' server-address="{server_address}"'
    options = ["--insecure", "--superlink", superlink_address, "--port", find_free_port(), "--node-config", node_config]
    group.start(get_node_name(index), "flower-supernode", *options, **get_thread_limit_env(node_count))


def start_run(
    group: ProcessGroup,
    source: str,
    run_config: Mapping[str, object],
    node_count: int,
    simulated: bool,
    server_address: str = "",
) -> None:
    """Start `flwr run` on the app `source`, with Flower's simulation engine if `simulated`, or else SuperNodes."""
    command = ["flwr", "run", str(write_app(group.home_directory / "app", source, run_config)), "--stream"]
    if simulated:
        import_optional_dependency("ray", "sim")
        start_superlink(group, "--simulation")
        # Pass the total core count too: Ray rounds a CPU quota down, which could leave no room for any node.
        federation_config = (
            f"num-supernodes={node_count} client-resources-num-cpus={count_cores_per_node(node_count)} "
            f"init-args-num-cpus={count_cores_per_node(1)}"
        )
        command += ["--federation-config", federation_config]
    else:
        superlink_address = start_superlink(group)
        for index in range(node_count):
            start_supernode(group, superlink_address, index, node_count, server_address)
    group.start("flwr run", *command)
