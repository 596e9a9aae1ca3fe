"""The base class of the command-line apps, with their error reporting, logging and JSON output."""

import io
import json
import logging
import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import typer
from typer.core import TyperCommand

from flower_base.cli.memory import report_memory_limit
from flower_base.cli.options import JsonListOption, StoreOption, expand_option_groups
from flower_base.errors import UserError, describe_resource_error, replace_control_characters

if TYPE_CHECKING:
    from flower_base.protocol.progress import ProgressCallback
    from flower_base.server.session import Session

_SIGTERM_REPEAT_DELAY = 0.1  # Lets the finalizer return.
PACKAGES = ("flower_base", "flower_onoc", "flower_dmlp", "sim")

NO_TELEMETRY_ENV = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "RAY_USAGE_STATS_ENABLED": "0"}
"""Prevents Flower and Ray from contacting hosts that the user did not specify."""


class _UniqueOptionsCommand(TyperCommand):
    """Rejects a repeated single-value option. Click would silently keep the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, parsed_options = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(parsed_options).items():
            if count > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                raise UserError(f"{option.opts[0]} is given {count} times. It takes one value.")
        return super().parse_args(ctx, args)


class CliApp(typer.Typer):
    """A Typer app that reports a `UserError` or an `OSError` as one message, with exit status 1."""

    def __init__(self, summary: str) -> None:
        super().__init__(help=summary, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
        self.callback()(_configure_process)

    def command[F: Callable[..., None]](self, name: str) -> Callable[[F], F]:  # type: ignore[override]
        """Return a decorator that adds the subcommand `name`. Its parameters may have `OptionGroup` types."""
        register = super().command(name, cls=_UniqueOptionsCommand)

        def add_command(function: F) -> F:
            register(expand_option_groups(function))
            return function

        return add_command

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Exiting through an exception removes temporary files. The exit status follows the shell's convention.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
        sys.unraisablehook = _repeat_lost_sigterm
        if isinstance(sys.stdout, io.TextIOWrapper):  # The terminal's encoding may lack characters of the data.
            sys.stdout.reconfigure(errors="backslashreplace")
        with report_memory_limit():
            try:
                return super().__call__(*args, **kwargs)
            except UserError as error:
                message = str(error)
            except (OSError, MemoryError) as error:
                message = _describe_system_error(error)
            sys.exit(replace_control_characters(f"Error: {message}"))


def _describe_system_error(error: OSError | MemoryError) -> str:
    path = f" ({error.filename})" if isinstance(error, OSError) and error.filename else ""
    if description := describe_resource_error(error):
        return description + path
    return f"{getattr(error, 'strerror', None) or error}{path}. Check the path and its permissions."


def _repeat_lost_sigterm(unraisable: sys.UnraisableHookArgs) -> None:
    """Send SIGTERM again if its `SystemExit` was raised inside a finalizer, where Python discards exceptions."""
    if unraisable.exc_type is SystemExit:
        threading.Timer(_SIGTERM_REPEAT_DELAY, os.kill, [os.getpid(), signal.SIGTERM]).start()
    else:
        sys.__unraisablehook__(unraisable)


def _configure_process() -> None:
    os.environ.update(NO_TELEMETRY_ENV)  # Flower reads these when it is imported.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    configure_logging()


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because a progress bar replaces that stream."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.title()}: " if record.levelno > logging.INFO else ""
        print(replace_control_characters(prefix + self.format(record)), file=sys.stderr, flush=True)


def configure_logging() -> None:
    """Send the log records of this project's packages to standard error."""
    for package in PACKAGES:
        logger = logging.getLogger(package)
        logger.handlers = [_StderrHandler()]
        logger.propagate = False
        logger.setLevel(logging.INFO)


def show_audit_log_command(store_directory: StoreOption, as_json: JsonListOption = False) -> None:
    """Show what this store's node has disclosed, by job."""
    from flower_base.cli.output import open_existing_store, print_audit_log

    print_audit_log(open_existing_store(store_directory), as_json)


def rotate_key_command(store_directory: StoreOption) -> None:
    """Give this store's node a new key, and print it. Models, budgets and the audit log are kept."""
    from flower_base.cli.output import open_existing_store
    from flower_base.node.identity import rotate_key

    public_key = rotate_key(open_existing_store(store_directory)).hex()
    print(public_key)
    typer.echo(
        "Restart the node, and send this public key to the owners of the server and of the node's peers. Each accepts "
        f"it once, with --trust NAME={public_key} or, in a Flower app, with `trust`.",
        err=True,
    )


def get_cost_fields(start_time: float, session: Session[Any] | None) -> dict[str, float]:
    """Return the `--json` fields for the seconds since the monotonic `start_time`, and the traffic of `session`."""
    return {
        "seconds": time.monotonic() - start_time,
        "bytes_up": session.bytes_up if session else 0,
        "bytes_down": session.bytes_down if session else 0,
    }


def print_json(fields: Mapping[str, Any]) -> None:
    """Print `fields` as one JSON object."""
    print(json.dumps(fields, default=str))


@contextmanager
def open_progress_bar() -> Iterator[ProgressCallback]:
    """Yield a callback that displays progress events on standard error."""
    from flower_base.cli.progress import ProgressDisplay

    with ProgressDisplay() as display:
        yield display.show_event
