"""The `farm` command. Commands import what they need when they run, so that --help answers at once."""

import gc
import io
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from farm import __version__
from farm.cli import build, campaigns, changes, heuristics, programs, results
from farm.errors import FarmError, InputError

_ALLOCATIONS_PER_COLLECTION = 100_000  # records hold no cycles, and looking for some slows a large `show` or merge

app = typer.Typer(
    help="Tune TVM and Triton kernels on a Ray cluster, check every result, and deploy the winners.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,  # they print locals, and so passwords
)
_PANELS: dict[str, list[Callable[..., None]]] = {
    "Tune": [campaigns.tune, campaigns.plan, programs.capture, campaigns.nodes, campaigns.schema],
    "Look": [results.show, results.ui, results.diff],
    "Deploy": [results.pull_database, campaigns.verify, programs.run, build.build],
    "Maintain": [changes.merge, changes.revoke, heuristics.learn, heuristics.export_autoheuristic],
}
for panel, commands in _PANELS.items():
    for command in commands:
        settings = programs.WRAPS_A_PROGRAM if command in (programs.capture, programs.run) else None
        app.command(rich_help_panel=panel, context_settings=settings)(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"farm {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr is: an ASCII locale has no µ
    try:
        app(prog_name="farm")
    except FarmError as error:
        from farm.cli.layout import printable

        print("\n".join(map(printable, f"farm: {error}".expandtabs().split("\n"))), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
