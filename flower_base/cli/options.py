"""The options that several commands share: single options as type aliases, and related ones as typed groups."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from flower_base.errors import UserError, to_unique_dict
from flower_base.protocol.limits import MAX_NODES
from flower_base.transport.endpoint import Endpoint

IdOption = Annotated[list[str] | None, Option("--id", metavar="COLUMN", help="A table's id column. Repeatable.")]
LabelOption = Annotated[str | None, Option("--label", metavar="COLUMN", help="A table's label column.")]
DropOption = Annotated[list[str] | None, Option("--drop", metavar="COLUMN", help="Ignore this column.")]
TextOption = Annotated[list[str] | None, Option("--text", metavar="COLUMN", help="Read this column as categories.")]
EncodingOption = Annotated[
    str | None, Option("--encoding", metavar="NAME", help="A text table's encoding, such as gbk; by default detected.")
]
OutOption = Annotated[Path, Option("--out", metavar="FILE.csv", help="The output file.")]
ReportOption = Annotated[Path | None, Option("--report", metavar="FILE.html", help="Also write an HTML report.")]
ExplainOption = Annotated[bool, Option("--explain", help="Add the attributions that sum to each score.")]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object.")]
JsonListOption = Annotated[bool, Option("--json", help="Print a JSON list.")]
ModelOption = Annotated[
    str | None, Option("--model", metavar="ID", help="A model id from `models`; by default the current model.")
]
RequiredModelOption = Annotated[str, Option("--model", metavar="ID", help="A model id from `models`.")]
NameOption = Annotated[str, Option("--name", help="This node's name, which must be the same in every job.")]
StoreOption = Annotated[Path, Option("--store", metavar="DIR", help="The directory for models and keys.")]
NodesOption = Annotated[str, Option("--nodes", help="The nodes that connect: a count, or comma-separated names.")]
AllowMissingOption = Annotated[bool, Option("--allow-missing", help="Predict without nodes that are missing.")]
AllowGapsOption = Annotated[bool, Option("--allow-gaps", help="Score rows even if a whole column is empty or new.")]
AllowDriftOption = Annotated[
    bool, Option("--allow-drift", help="Score rows even if their values or ids differ grossly from training's.")
]
TrustOption = Annotated[list[str] | None, Option("--trust", metavar="NAME=KEY", help="A node's known public key.")]

_transport_option = partial(Option, rich_help_panel="Transport")
_http_option = partial(Option, rich_help_panel="HTTP")
_TlsCaOption = Annotated[Path | None, _transport_option("--tls-ca", help="The CA's certificate.")]
_InsecureOption = Annotated[bool, _transport_option("--insecure", help="Allow a non-loopback address without TLS.")]


def parse_limit(text: str | int) -> float:
    """Parse the limit of a query budget: a count, or `inf`."""
    if text == "inf":
        return math.inf
    if not str(text).isdecimal():
        raise BadParameter(f"{text!r} is neither a count nor `inf`.")
    return int(text)


class OptionGroup:
    """Base class of dataclasses whose fields are Typer options.

    A command that has a parameter of such a type accepts the flags of all fields, and receives one instance.
    """


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` for Typer, replacing each `OptionGroup` parameter with one parameter per field."""
    group_types: dict[str, type[OptionGroup]] = {}
    parameters = []
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(parameter.annotation, type) and issubclass(parameter.annotation, OptionGroup):
            group_types[name] = parameter.annotation
            fields = inspect.signature(parameter.annotation).parameters.values()
            parameters += [field.replace(name=f"{name}__{field.name}") for field in fields]
        else:
            parameters.append(parameter)

    def run_command(**arguments: Any) -> None:
        for name, group_type in group_types.items():
            field_names = inspect.signature(group_type).parameters
            arguments[name] = group_type(**{field: arguments.pop(f"{name}__{field}") for field in field_names})
        command(**arguments)

    run_command.__doc__ = command.__doc__
    run_command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    )
    return run_command


@dataclass(frozen=True, kw_only=True)
class SettingsOptions(OptionGroup):
    """The options that override a method's settings."""

    preset: Annotated[str | None, Option("--preset", help="default or paper.")] = None
    seed: Annotated[int | None, Option("--seed", help="The public seed.")] = None
    assignments: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting.")] = None

    def to_dict(self) -> dict[str, Any]:
        """Return the settings that were specified, in the form that `Settings.parse` accepts."""
        items: list[tuple[str, Any]] = [("preset", self.preset), ("seed", self.seed)]
        for assignment in self.assignments or ():
            key, separator, value = assignment.partition("=")
            if not separator:
                raise UserError(f"--set takes KEY=VALUE, not {assignment!r}.")
            items.append((key.strip().replace("_", "-"), value.strip()))
        return to_unique_dict((key, value) for key, value in items if value is not None)


@dataclass(frozen=True, kw_only=True)
class ColumnOptions(OptionGroup):
    """The options that exclude a table's columns, or override their inferred types or the file's encoding."""

    drop: DropOption = None
    text: TextOption = None
    number: Annotated[list[str] | None, Option("--number", metavar="COLUMN", help="Read this column as numbers.")] = (
        None
    )
    date: Annotated[list[str] | None, Option("--date", metavar="COLUMN", help="Read this column as dates.")] = None
    encoding: EncodingOption = None

    def get_column_types(self) -> dict[str, str]:
        """Return the specified type of each column, by column name."""
        columns_by_type = {"text": self.text, "number": self.number, "date": self.date}
        return to_unique_dict((name, type_) for type_, names in columns_by_type.items() for name in names or ())


@dataclass(frozen=True, kw_only=True)
class ClientOptions(OptionGroup):
    """How a node connects to the coordinator."""

    address: Annotated[str, Option("--server", metavar="HOST:PORT", help="The coordinator's address.")]
    timeout: Annotated[float | None, Option("--timeout", help="Exit after this many seconds without a server.")] = None
    tls_ca: _TlsCaOption = None
    insecure: _InsecureOption = False

    def create_endpoint(self) -> Endpoint:
        """Return the coordinator's endpoint, after validating the address and the TLS options."""
        endpoint = Endpoint(self.address, self.tls_ca, insecure=self.insecure)
        endpoint.read_root_certificate()
        return endpoint


@dataclass(frozen=True, kw_only=True)
class ServerOptions(OptionGroup):
    """How a coordinator accepts nodes."""

    address: Annotated[str, Option("--listen", metavar="HOST:PORT", help="The address that nodes connect to.")]
    trust: TrustOption = None
    timeout: Annotated[
        float, Option("--timeout", min=0, help="Seconds to wait for nodes to join, and for each reply.")
    ] = 600.0
    tls_ca: _TlsCaOption = None
    tls_cert: Annotated[Path | None, _transport_option("--tls-cert", help="The server's certificate.")] = None
    tls_key: Annotated[Path | None, _transport_option("--tls-key", help="The server's key.")] = None
    insecure: _InsecureOption = False

    def __post_init__(self) -> None:
        self.create_endpoint()  # Reports a malformed address before any data is read.

    def create_endpoint(self) -> Endpoint:
        """Return the endpoint to listen on."""
        return Endpoint(self.address, self.tls_ca, self.tls_cert, self.tls_key, self.insecure)


@dataclass(frozen=True, kw_only=True)
class ServiceOptions(ServerOptions):
    """How a service accepts nodes and HTTP clients."""

    timeout: Annotated[
        float, Option("--timeout", min=2, help="Seconds for a whole request, and for a reply of a loading node.")
    ] = 60.0
    http_address: Annotated[
        str, _http_option("--http", metavar="HOST:PORT", help="The address that clients connect to.")
    ]
    http_cert: Annotated[Path | None, _http_option("--http-cert", help="The HTTPS certificate.")] = None
    http_key: Annotated[Path | None, _http_option("--http-key", help="The HTTPS key.")] = None
    token_file: Annotated[
        Path | None, _http_option("--token-file", help="A file with the token that clients must send.")
    ] = None
    max_rate: Annotated[
        float, _http_option("--max-rate", min=0.001, help="The maximum number of requests per second.")
    ] = 1000.0
    deadline: Annotated[
        float, _http_option("--deadline", min=2, help="Seconds that a request waits for a missing node.")
    ] = 5.0


def split_names(text: str) -> list[str]:
    """Split `text` at commas and whitespace."""
    return text.replace(",", " ").split()


def parse_nodes(text: str) -> int | list[str]:
    """Parse the value of `--nodes` into a node count or a list of distinct names."""
    names = list(dict.fromkeys(split_names(text)))
    is_count = text.strip().lstrip("-").isdecimal()
    node_count = int(text) if is_count else len(names)
    if not 0 < node_count <= MAX_NODES:
        raise UserError(f"--nodes takes a count from 1 to {MAX_NODES}, or names such as a,b,c.")
    return node_count if is_count else names
