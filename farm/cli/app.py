"""Assembles the `farm` command. Each subcommand imports what it needs when it runs, so that --help answers at once."""

from collections.abc import Callable
from typing import Annotated

import typer

from farm import __version__
from farm.cli import build, campaigns, changes, heuristics, programs, results

app = typer.Typer(
    help="Tune TVM and Triton kernels on a Ray cluster, check every result, and deploy the winners.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,  # they print local variables, which may hold passwords
)
_PANELS: dict[str, list[Callable[..., None]]] = {
    "Tune": [campaigns.tune, campaigns.plan, programs.capture, campaigns.nodes, campaigns.schema],
    "Look": [results.show, results.ui, results.diff],
    "Deploy": [results.pull_database, campaigns.verify, programs.run, build.build],
    "Maintain": [changes.merge, changes.revoke, heuristics.learn, heuristics.export_autoheuristic],
}
for panel, commands in _PANELS.items():
    for command in commands:
        settings = programs.WRAPPER_SETTINGS if command in (programs.capture, programs.run) else None
        app.command(rich_help_panel=panel, context_settings=settings)(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"farm {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass  # only declares the options that come before a subcommand
