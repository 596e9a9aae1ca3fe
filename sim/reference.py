"""Generates docs/settings.md and the app's run config from the settings classes.

After changing a setting, run `python -m sim.reference` in the repository root.
"""

from pathlib import Path

from flower_base.settings import Settings
from sim.method import load_method
from sim.methods.features import EncoderConfig
from sim.registry import METHODS
from sim.spec import RunSpec

_METHOD_METADATA = [load_method(name).metadata for name in METHODS]
_CONFIGS_BY_TITLE = {"A simulated run": RunSpec} | {metadata.title: metadata.config for metadata in _METHOD_METADATA}
_EXCLUDED_FIELDS = ("link", "settings")
_RUN_CONFIG_HEADER = "[tool.flwr.app.config]\n"

_INTRODUCTION = """# Settings

A setting has one name everywhere: `--set max-rounds=50` on a command line,
`--run-config 'max-rounds=50'` with `flwr run`, and `max_rounds=50` in Python. A preset changes only
the settings that you leave unset. In a run config, an empty string leaves a setting unset.

A server sends its method's settings to every node. A node's local options are not among them: see
`--help` of the `node` commands, or `Owner` in each package. ON-OC's `encoder`, `reference`, `floor`,
`grain`, `device`, `epsilon` and `delta` are local options. They are settings only in a simulation,
where one user owns all nodes.
"""


def render_settings_page() -> str:
    """Return the content of docs/settings.md."""
    return "\n".join([_INTRODUCTION, *(_render_section(title, config) for title, config in _CONFIGS_BY_TITLE.items())])


def _render_section(title: str, config: type[Settings]) -> str:
    # ON-OC's section already lists the encoder settings.
    encoder_fields = EncoderConfig.model_fields if issubclass(config, EncoderConfig) else {}
    paper_preset = config.presets.get("paper", {})
    header = ["Setting", "Default", *(["`paper`"] if paper_preset else []), "Meaning"]
    rows = [header, ["---"] * len(header)]
    for name, field in config.model_fields.items():
        if name not in (*_EXCLUDED_FIELDS, *encoder_fields):
            values = [field.default, paper_preset.get(name)] if paper_preset else [field.default]
            rows.append([f"`{field.alias}`", *map(_format_value, values), str(field.description)])
    section = f"## {title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)
    if encoder_fields:
        section += f"\nAlso ON-OC's {', '.join(f'`{field.alias}`' for field in encoder_fields.values())}.\n"
    return section


def _format_value(value: object) -> str:
    if value in (None, ()):
        return ""
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


def replace_run_config(pyproject: str) -> str:
    """Return the text `pyproject` with its last table declaring every setting, as Flower requires."""
    keys = dict.fromkeys(field.alias for config in _CONFIGS_BY_TITLE.values() for field in config.model_fields.values())
    declarations = "".join(f'{key} = ""\n' for key in keys if key not in _EXCLUDED_FIELDS)
    return pyproject.partition(_RUN_CONFIG_HEADER)[0] + _RUN_CONFIG_HEADER + declarations


if __name__ == "__main__":
    Path("docs/settings.md").write_text(render_settings_page())
    Path("pyproject.toml").write_text(replace_run_config(Path("pyproject.toml").read_text()))
