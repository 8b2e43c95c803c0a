"""Defines the commands that wrap an unchanged program: capture and run."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from farm.errors import FarmError
from farm.runtime.capture.session import DEFAULT_MEGABYTES, CaptureSession
from farm.runtime.programs import exec_program, require_program, run_program

WRAPPER_SETTINGS = {"allow_interspersed_args": False}  # options after the program's name are the program's own

Command = Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="For example: -- python app.py")]


def capture(
    command: Command,
    out: Annotated[Path, typer.Option(metavar="FILE.yaml", help="The campaign; its data goes to FILE.capture/.")],
    jit: Annotated[bool, typer.Option("--jit", help="Also capture plain @triton.jit launches.")] = False,
    max_megabytes: Annotated[float, typer.Option(min=0, help="Cap on the saved tensors.")] = DEFAULT_MEGABYTES,
) -> None:
    """Write a campaign from the Triton launches of an unchanged program."""
    from farm.runtime.activation import hook_subprocesses

    require_program(command)
    session = CaptureSession(out, megabytes=max_megabytes, jit=jit)
    hook_subprocesses()
    status, written = _run_captured(command, session)
    if not written and status == 0:
        raise FarmError(f"the program launched no Triton kernel, so {out} was not written")
    raise typer.Exit(status)


def run(
    command: Command,
    database: Annotated[Path, typer.Option(metavar="DIR", help="A folder that `farm pull-database` wrote.")],
    on_miss: Annotated[
        Literal["stock", "nearest", "error"],
        typer.Option(help="With no winner: stock autotuning, the nearest tuned shape's winner, or an error."),
    ] = "stock",
    save_misses: Annotated[
        Path | None, typer.Option(metavar="FILE.yaml", help="Write a campaign of the launches that had no winner.")
    ] = None,
    load_artifacts: Annotated[
        bool, typer.Option("--load-artifacts", help="Load the folder's compiled Inductor caches. They are code.")
    ] = False,
    top_k: Annotated[
        int, typer.Option(min=0, help="How many of a heuristic's configs to time for an untuned shape; 0 uses none.")
    ] = 1,
) -> None:
    """Run an unchanged program, and its subprocesses, on the pulled winners."""
    from farm.runtime.activation import activate

    activate(database, on_miss, load_artifacts, top_k)
    require_program(command)
    if save_misses is None:
        exec_program(command)
    status, _ = _run_captured(command, CaptureSession(save_misses, misses_only=True))
    raise typer.Exit(status)


def _run_captured(command: list[str], session: CaptureSession) -> tuple[int, bool]:
    """Runs the program and finishes its capture. Returns its exit status, and whether it launched anything."""
    from farm.campaign.recapture import keep_edits

    status = 1
    try:
        status = run_program(command)
    finally:
        has_launches = session.finish(is_whole=status == 0, keep_edits=keep_edits)
    return status, has_launches
