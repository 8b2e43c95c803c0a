"""Compares a program without and with a pulled folder's winners, and logs the result to MLflow."""

import os
import socket
from collections.abc import Callable
from contextlib import closing

from farm.canonical import Json
from farm.comparison.report import Comparison, sum_up
from farm.comparison.running import Program
from farm.comparison.turns import run_in_turns
from farm.database.store import open_store
from farm.errors import FarmError
from farm.runtime.activation import Activation
from farm.runtime.heuristics.pulled import Heuristics
from farm.tracking.publisher import Publisher


def compare(program: Program, winners: Activation, rounds: int | None, say: Callable[[str], None]) -> Comparison:
    """Runs the comparison. Raises InputError for a bad folder, and FarmError if the program fails or hangs."""
    has_heuristics = bool(Heuristics(winners.folder).all)
    return sum_up(run_in_turns(program, winners, rounds, say), has_heuristics)


def log_comparison(
    figures: Json, command: list[str], winners: Activation, database: str | None, tracking_uri: str | None
) -> tuple[str | None, str | None]:
    """Stores the figures in the database, and copies them to MLflow. Returns the run's link, and what went wrong.

    Of the command, only the script's name is logged. Any argument, variable or line of output may hold a secret.
    """
    name = program_name(command)
    details = {"program": name, "host": socket.gethostname(), "winners": winners.folder.digest[:12]}
    try:
        with closing(open_store(database, create=True)) as store:
            run = store.start_run(f"compare {name}", details, "comparison")
            store.end_run(run, "finished", figures, timeout=5)
            with Publisher(store, tracking_uri, background=False) as publisher:
                pass
            return publisher.link(run), publisher.problem
    except FarmError as error:
        return None, f"The comparison was not logged: {error}"


def program_name(command: list[str]) -> str:
    """Returns the file name of the Python script that the command runs, or else that of its program."""
    scripts = (word for word in command if word.endswith(".py") and os.path.isfile(word))
    return os.path.basename(next(scripts, command[0]))
