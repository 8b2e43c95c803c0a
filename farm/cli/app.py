"""Assembles the `farm` command. Each subcommand imports what it needs when it runs, so that --help answers at once."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from farm import __version__
from farm.cli import build, campaigns, changes, comparisons, heuristics, programs, results
from farm.errors import require_path
from farm.passwords import redact, redact_url


@contextmanager
def _masking_passwords(arguments: list[str]) -> Iterator[None]:
    """Masks passwords in the parser's own errors, which quote the arguments."""
    try:
        yield
    except Exception as error:
        if hasattr(error, "format_message") and hasattr(error, "message"):
            for argument in arguments:
                error.message = error.message.replace(argument, redact_url(argument))
            error.message = redact(error.message)
        raise


class _Commands(TyperGroup):
    """Runs the subcommands, with no password in a usage error."""

    def invoke(self, ctx: Any) -> Any:
        with _masking_passwords(sys.argv[1:]):
            return super().invoke(ctx)


def _refusing_addresses(command: Callable[..., None]) -> Callable[..., None]:
    """Wraps a command so that it refuses a URL where it takes a path."""

    @wraps(command)
    def checked(**options: Any) -> None:
        for name, value in options.items():
            if isinstance(value, Path):
                require_path(value, f"`{name.replace('_', '-')}`")
        command(**options)

    return checked


app = typer.Typer(
    cls=_Commands,
    help="Tune TVM and Triton kernels on a Ray cluster, check every result, and deploy the winners.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,  # they print local variables, which may hold passwords
)
_PANELS: dict[str, list[Callable[..., None]]] = {
    "Speed up a program": [comparisons.optimize, comparisons.compare],
    "Tune": [campaigns.tune, campaigns.plan, programs.capture, campaigns.nodes, campaigns.schema],
    "Look": [results.show, results.ui, results.diff],
    "Deploy": [results.pull_database, campaigns.verify, programs.run, build.build],
    "Maintain": [changes.merge, changes.revoke, heuristics.learn, heuristics.export_autoheuristic],
}
_WRAPPERS = (programs.capture, programs.run, comparisons.compare, comparisons.optimize)
for panel, commands in _PANELS.items():
    for command in commands:
        settings = programs.WRAPPER_SETTINGS if command in _WRAPPERS else None
        app.command(rich_help_panel=panel, context_settings=settings)(_refusing_addresses(command))


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"farm {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass  # only declares the options that come before a subcommand
