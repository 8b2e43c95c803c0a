"""The `farm` command. Commands import what they need when they run, so that --help answers at once."""

import sys

import typer

from farm.cli import build, campaigns, changes, heuristics, programs, results
from farm.errors import FarmError, InputError

app = typer.Typer(
    help="Tune TVM and Triton kernels on a Ray cluster, check every result, and deploy the winners.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they print locals, and so passwords
)
app.command("tune")(campaigns.tune)
app.command("plan")(campaigns.plan)
app.command("nodes")(campaigns.nodes)
app.command("schema")(campaigns.schema)
app.command("show")(results.show)
app.command("ui")(results.ui)
app.command("merge")(changes.merge)
app.command("pull-database")(results.pull_database)
app.command("verify")(campaigns.verify)
app.command("capture", context_settings=programs.WRAPS_A_PROGRAM)(programs.capture)
app.command("run", context_settings=programs.WRAPS_A_PROGRAM)(programs.run)
app.command("build")(build.build)
app.command("learn")(heuristics.learn)
app.command("export-autoheuristic")(heuristics.export_autoheuristic)
app.command("diff")(results.diff)
app.command("revoke")(changes.revoke)


def main() -> None:
    try:
        app(prog_name="farm")
    except FarmError as error:
        print(f"farm: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
