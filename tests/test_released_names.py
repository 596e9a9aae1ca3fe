"""Names that users' scripts and files depend on. Renaming a Python identifier must not change any of them."""

import importlib
import json
import pkgutil
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import typer

from flower_base.protocol.serialization import ProtocolMessage
from flower_base.storage.store import StoredSchema
from flower_dmlp.node.dispatcher import DmlpNode
from flower_onoc.node.handler import OnocNode

RELEASED_FLAGS = json.loads(Path(__file__).with_name("released_flags.json").read_text())
RELEASED_AUDIT_NAMES = {
    OnocNode: "Codes Probes Test Train",
    DmlpNode: "Ask AskReference Begin BeginBlind Calibrate Compare Find Finish Forget Intersect Introduce Judge "
    "ListRows Lookup Open OpenBlind Relay Start Step",
}


@pytest.mark.parametrize("command_line", RELEASED_FLAGS)
def test_command_keeps_its_released_flags(command_line):
    program, command_name = command_line.split()
    app = entry_points(group="console_scripts")[program].load()
    parameters = typer.main.get_command(app).commands[command_name].params
    flags = {flag for parameter in parameters for flag in parameter.opts + parameter.secondary_opts}
    assert flags >= set(RELEASED_FLAGS[command_line].split())


@pytest.mark.parametrize("node_type", RELEASED_AUDIT_NAMES)
def test_requests_keep_their_released_audit_names(node_type):
    audit_names = [request_type.audit_name for request_type in node_type.request_types]
    assert set(audit_names) >= set(RELEASED_AUDIT_NAMES[node_type].split())
    assert len(set(audit_names)) == len(audit_names)
    assert ProtocolMessage.audit_name not in audit_names


def iter_subclasses(base):
    for subclass in base.__subclasses__():
        yield subclass
        yield from iter_subclasses(subclass)


def test_each_stored_field_declares_its_key():
    for package_name in ("flower_base", "flower_onoc", "flower_dmlp"):
        for module in pkgutil.walk_packages(importlib.import_module(package_name).__path__, f"{package_name}."):
            importlib.import_module(module.name)
    fields = {
        f"{schema.__name__}.{name}": field
        for schema in iter_subclasses(StoredSchema)
        for name, field in schema.model_fields.items()
    }
    assert fields
    assert [name for name, field in fields.items() if not field.alias] == []
