"""The library packages import only names that Flower exports from its public packages."""

import ast
import importlib

import pytest

from tests.support import ROOT

LIBRARY_PACKAGES = ["flower_base", "flower_onoc", "flower_dmlp"]
PUBLIC_MODULES = {
    "flwr.app",
    "flwr.client",
    "flwr.clientapp",
    "flwr.common",
    "flwr.server",
    "flwr.server.strategy",
    "flwr.serverapp",
    "flwr.serverapp.strategy",
}


def is_flower_module(name):
    return name.partition(".")[0] == "flwr"


def is_exported(module, name):
    return module in PUBLIC_MODULES and name in importlib.import_module(module).__all__


def find_private_uses(source):
    """Return the private imports, and each `import flwr...` or module name that could hide one."""
    uses = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.ImportFrom(module=str(module)) if is_flower_module(module):
                names = [alias.name for alias in node.names]
                uses += [f"{module}.{name}" for name in names if not is_exported(module, name)]
            case ast.Import():
                uses += [alias.name for alias in node.names if is_flower_module(alias.name)]
            case ast.Constant(value=str(text)) if is_flower_module(text):
                uses.append(text)
    return uses


@pytest.mark.parametrize("package", LIBRARY_PACKAGES)
def test_package_uses_only_public_flower_api(package):
    paths = list((ROOT / package).rglob("*.py"))
    uses = {path: find_private_uses(path.read_text()) for path in paths}
    assert paths
    assert not {path: names for path, names in uses.items() if names}


@pytest.mark.parametrize(
    "source",
    [
        "from flwr.common.constant import ErrorCode",
        "from flwr.common import serde",
        "import flwr.proto.transport_pb2",
        "'flwr.supernode.runtime.run_clientapp' in sys.modules",
    ],
)
def test_check_detects_private_use(source):
    assert len(find_private_uses(source)) == 1
