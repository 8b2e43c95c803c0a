"""Defines the commands about campaigns and the cluster that runs them: tune, plan, nodes, verify and schema."""

import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from farm.cli.options import AsJson, Database, TrackingUri
from farm.verbosity import VERBOSE_VARIABLE, is_verbose

if TYPE_CHECKING:
    from farm.campaign.plan import Plan
    from farm.driver.progress import Summary

CampaignFile = Annotated[Path, typer.Argument(metavar="CAMPAIGN", help="A campaign's YAML file.")]
Address = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="A Ray cluster to join. Default: the one this job runs on, if any."),
]


def tune(
    campaign: CampaignFile,
    database: Database = None,
    tracking_uri: TrackingUri = None,
    address: Address = None,
    wait: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="MINUTES",
            help="How long to wait for hardware that a joined cluster lacks. Default: 0.5, or 30 once it is lost.",
        ),
    ] = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Show Ray's messages, and plain lines of progress.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Run or resume a campaign, on a private local cluster unless there is one to join."""
    from farm.cli.progress import print_summary

    if verbose:
        os.environ[VERBOSE_VARIABLE] = "1"
    summary = run_campaign(campaign, database, tracking_uri, address, wait)
    print_summary(summary, database, tracking_uri, stderr=as_json)
    if as_json:
        print(json.dumps(summary.as_json()))
    raise typer.Exit(1 if summary.failures else 0)


def run_campaign(
    campaign: "Path | Plan",
    database: str | None,
    tracking_uri: str | None,
    address: str | None,
    wait: float | None = None,
) -> "Summary":
    """Runs a campaign with its progress on stderr, until it ends or a signal stops it."""
    from farm import api
    from farm.cli.interrupts import stop_on_signals
    from farm.cli.progress import progress_display

    with (
        stop_on_signals() as reinstall_handlers,
        redirect_stdout(sys.stderr),  # Ray prints when a node dies
        progress_display(on_start=reinstall_handlers, plain=is_verbose()) as display,
    ):
        return api.tune(
            campaign, database=database, tracking_uri=tracking_uri, address=address, wait=wait, on_progress=display
        )


def plan(campaign: CampaignFile, database: Database = None, as_json: AsJson = False) -> None:
    """Validate a campaign and list its work, with no cluster, GPU or network."""
    from farm.campaign.plan import plan_campaign
    from farm.cli.tables import print_plan
    from farm.results.plan_status import describe_plan

    work = describe_plan(plan_campaign(campaign), database)
    if as_json:
        return print(json.dumps(work))
    print_plan(work)


def nodes(address: Address = None, as_json: AsJson = False) -> None:
    """List the hardware classes of the cluster, or of this machine if there is none, and say why a node is unusable."""
    from farm.cli.layout import console, print_table
    from farm.cluster.nodes import list_nodes

    found = list_nodes(address)
    if as_json:
        return print(json.dumps(found))
    rows = [[each["node"], each["hardware"] or "-", str(each["slots"]), each["problem"] or ""] for each in found]
    print_table(console(), ["node", "hardware", "slots", "problem"], rows, ["slots"])


def verify(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A pulled folder.")],
    offline: Annotated[bool, typer.Option("--offline", help="Build and run nothing.")] = False,
    campaign: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A campaign that the folder must cover.")
    ] = None,
) -> None:
    """Check a pulled folder's integrity, versions and coverage; then rebuild, check and re-time its winners here."""
    from farm.cli.layout import printable
    from farm.results import verifying

    has_failed = False
    for finding in verifying.verify(directory, campaign, offline):
        has_failed |= finding.status == "failed"
        print(printable(f"{finding.status:8} {finding.subject}: {finding.detail}"), flush=True)
    raise typer.Exit(1 if has_failed else 0)


def schema() -> None:
    """Print the campaign file's JSON Schema, for editors."""
    from farm.campaign.schema import json_schema

    json.dump(json_schema(), sys.stdout, indent=2)
    print()
