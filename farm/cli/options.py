"""Options that several commands take."""

from typing import Annotated

import typer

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
        help="MLflow server or store. Default: SQLite under FARM_HOME.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="One JSON value on stdout; everything else on stderr.")]
