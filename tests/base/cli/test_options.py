import pytest
import typer

from flower_base.cli.options import (
    JsonOption,
    ServiceOptions,
    SettingsOptions,
    expand_option_groups,
    parse_nodes,
)
from flower_base.errors import UserError


def test_option_groups_are_passed_as_instances():
    received = []

    def command(service: ServiceOptions, settings: SettingsOptions, as_json: JsonOption = False) -> None:
        received.extend([service, settings, as_json])

    app = typer.Typer()
    app.command()(expand_option_groups(command))
    arguments = "--listen localhost:1 --http localhost:2 --insecure --seed 3 --set max_rounds=4 --json"
    app(arguments.split(), standalone_mode=False)
    service, settings, as_json = received
    assert service == ServiceOptions(address="localhost:1", http_address="localhost:2", insecure=True, timeout=60)
    assert settings.to_dict() == {"seed": 3, "max-rounds": "4"}
    assert as_json


def test_set_requires_key_and_value():
    with pytest.raises(UserError, match="--set takes KEY=VALUE, not 'seed'"):
        SettingsOptions(assignments=["seed"]).to_dict()


@pytest.mark.parametrize(("text", "expected"), [("3", 3), ("a, b,a", ["a", "b"])])
def test_parse_nodes_accepts_count_or_names(text, expected):
    assert parse_nodes(text) == expected


@pytest.mark.parametrize("text", ["0", "-1", ","])
def test_parse_nodes_rejects_empty_selection(text):
    with pytest.raises(UserError, match="--nodes takes a count"):
        parse_nodes(text)
