"""Defines the options that several commands take."""

from typing import TYPE_CHECKING, Annotated

import typer

from farm.errors import InputError

if TYPE_CHECKING:
    from farm.database.task_results import Selection

Database = Annotated[
    str | None,
    typer.Option(
        "--database",
        envvar="FARM_DATABASE",
        metavar="URL",
        help="SQLAlchemy URL of the shared database. Default: SQLite under FARM_HOME.",
    ),
]
TrackingUri = Annotated[
    str | None,
    typer.Option(
        "--tracking-uri",
        envvar="MLFLOW_TRACKING_URI",
        metavar="URI",
        help="MLflow server or store, or none. Default: SQLite under FARM_HOME.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="One JSON value on stdout; everything else on stderr.")]
Workloads = Annotated[
    list[str] | None, typer.Option("--workload", metavar="NAME", help="A name, a glob of names, or the start of a key.")
]
Shape = Annotated[
    list[str] | None, typer.Option("--shape", metavar="NAME=VALUE", help="As m=128 or dtype=float16; may be repeated.")
]
Hardware = Annotated[
    list[str] | None,
    typer.Option("--hardware", metavar="CLASS", help="A class, or cpu, avx2, avx512, cuda, interpreter."),
]


def selection(
    workloads: list[str] | None,
    shape: list[str] | None,
    hardware: list[str] | None,
    campaigns: list[str] | None = None,
    tuners: list[str] | None = None,
) -> "Selection":
    """Turns the options that filter tasks into a Selection. Raises InputError for a bad class or shape."""
    from farm.database.task_results import Selection
    from farm.hardware.classes import parse_selector

    selectors = [parse_selector(selector) for selector in hardware or ()]
    sizes = [size for text in shape or () for size in text.split()]
    if malformed := [size for size in sizes if "=" not in size]:
        raise InputError(f"--shape {malformed[0]}: write NAME=VALUE")
    return Selection(workloads or (), selectors, campaigns or (), tuners or (), sizes)
