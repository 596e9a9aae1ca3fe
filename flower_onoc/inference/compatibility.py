"""Checks that the nodes' data, components and settings agree, so that their errors are comparable."""

from collections import defaultdict
from collections.abc import Mapping

from flower_base.errors import UserError, format_bullet_list
from flower_base.name_matching import match_columns
from flower_onoc.config import OnocConfig
from flower_onoc.messages import NodeMetadata

_MAX_LISTED_MISMATCHES = 12


def check_compatibility(metadata: Mapping[str, NodeMetadata], training_config: OnocConfig | None) -> None:
    """Raise one `UserError` that lists the mismatches between the nodes, and with `training_config`."""
    nodes = {name: node for name, node in metadata.items() if node.classes}
    if not nodes:
        raise UserError("No node has a class with enough samples. Give the nodes more data.")
    data_types = {name: {"data": "a table" if node.columns else "images"} for name, node in nodes.items()}
    components = {name: node.component_fingerprints for name, node in nodes.items()}
    settings = {name: node.config.get_shared_settings() for name, node in nodes.items() if node.config}
    if training_config:
        settings["the server"] = training_config.get_shared_settings()
    mismatches = []
    for properties in (data_types, components, settings, _get_column_properties(nodes)):
        mismatches += _describe_mismatches(properties)
    if len(mismatches) > _MAX_LISTED_MISMATCHES:
        mismatches[_MAX_LISTED_MISMATCHES:] = [f"and {len(mismatches) - _MAX_LISTED_MISMATCHES} more."]
    if mismatches:
        headline = (
            "The nodes' errors would not be comparable. Refit the nodes that differ (flower-onoc fit --overwrite) "
            "with the settings and columns of the others:"
        )
        if len({node_settings["whitening"] for node_settings in settings.values()}) > 1:
            mismatches.append("To join unwhitened models, fit with --overwrite --set whitening=none.")
        raise UserError(format_bullet_list(headline, mismatches))


def _get_column_properties(nodes: Mapping[str, NodeMetadata]) -> dict[str, dict[str, str]]:
    """Return the column types of each node with a table, under the first such node's column names."""
    tables = {name: node.columns for name, node in nodes.items() if node.columns}
    first_columns = next(iter(tables.values()), {})
    properties: dict[str, dict[str, str]] = {}
    for name, columns in tables.items():
        common_names = match_columns(columns, first_columns)
        properties[name] = {
            f"the column {common_names.get(column, column)!r}": column_type for column, column_type in columns.items()
        }
    return properties


def _describe_mismatches(properties_by_node: Mapping[str, Mapping[str, str]]) -> list[str]:
    """Return a sentence for each property whose value differs between nodes."""
    mismatches = []
    for key in dict.fromkeys(key for properties in properties_by_node.values() for key in properties):
        nodes_by_value = defaultdict(list)
        for name, properties in properties_by_node.items():
            nodes_by_value[properties.get(key, "absent")].append(name)
        if len(nodes_by_value) > 1:
            groups = (f"{value} at {', '.join(names)}" for value, names in nodes_by_value.items())
            mismatches.append(f"{key} is {'; '.join(groups)}.")
    return mismatches
