"""Defines `farm build`, which compiles a tuned model into an executable."""

import re
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from farm.canonical import Json
from farm.errors import InputError


class ExecMode(StrEnum):
    """Lists the ways in which the Relax VM can run a graph."""

    bytecode = "bytecode"
    compiled = "compiled"


class Params(StrEnum):
    """Lists the places where the weights can go: inside the executable, or in a file beside it."""

    embedded = "embedded"
    separate = "separate"


def build(
    model: Annotated[str, typer.Argument(metavar="FILE.py:FUNCTION", help="Returns (module, example inputs).")],
    database: Annotated[Path, typer.Option(metavar="DIR", help="A pulled folder.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .so, or a .tar of objects to link yourself.")],
    shape: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="An argument of the function.")] = None,
    hardware: Annotated[str | None, typer.Option(metavar="CLASS", help="Which of the folder's classes.")] = None,
    exec_mode: Annotated[ExecMode, typer.Option(help="How the VM runs the graph.")] = ExecMode.bytecode,
    relax_pipeline: Annotated[str, typer.Option(metavar="NAME", help="default, zero or target.")] = "default",
    tir_pipeline: Annotated[str, typer.Option(metavar="NAME", help="default or s_tir.")] = "default",
    params: Annotated[Params, typer.Option(help="Weights inside the file, or beside it.")] = Params.embedded,
    system_lib: Annotated[bool, typer.Option("--system-lib", help="Register with TVM's system library.")] = False,
    library: Annotated[
        str | None, typer.Option(metavar="NAME", help="An external library for dense layers: cblas, mkl, dnnl, cublas.")
    ] = None,
    opt_level: Annotated[int | None, typer.Option(min=0, max=3, help="LLVM's optimisation level.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail if a kernel has no winner.")] = False,
    ranges: Annotated[
        list[str] | None,
        typer.Option("--range", metavar="KEY=FROM:TO", help="An argument that may have any of these sizes."),
    ] = None,
) -> None:
    """Build a tuned model into a Relax VM executable that TVM alone can run."""
    arguments, bounds = _parse_shape(shape or []), _parse_ranges(ranges or [])
    from farm.results.executable.building import BuildOptions, build_model

    options = BuildOptions(
        shape=arguments,
        ranges=bounds,
        hardware=hardware,
        exec_mode=exec_mode.value,
        relax_pipeline=relax_pipeline,
        tir_pipeline=tir_pipeline,
        embeds_parameters=params is Params.embedded,
        system_lib=system_lib,
        library=library,
        opt_level=opt_level,
        strict=strict,
    )
    built = build_model(model, database, out, options)
    if built.misses:
        nearest = ", or with the winners of the nearest sizes" if bounds and built.tuned_kernels else ""
        print(f"farm: {built.misses}. They are built untuned{nearest}.", file=sys.stderr)
    if not built.has_run:
        print(
            "farm: this machine cannot run that class, so the model was checked as built for this CPU.", file=sys.stderr
        )
    print(
        f"Wrote {' and '.join(map(str, built.files))} for {built.hardware}, with {built.tuned_kernels} tuned kernels."
    )


def _parse_shape(pairs: list[str]) -> Json:
    """Parses the KEY=VALUE pairs of --shape. Values are read as they are in a campaign."""
    from farm.campaign.document import read_value

    arguments = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (key.isidentifier() and equals):
            raise InputError(f"--shape takes KEY=VALUE, not {pair!r}")
        if key in arguments:
            raise InputError(f"--shape gives {key} twice, but an executable is built for one value of it")
        try:
            arguments[key] = read_value(value)
        except ValueError:
            raise InputError(f"--shape {pair}: cannot read {value!r}") from None
    return arguments


def _parse_ranges(texts: list[str]) -> dict[str, tuple[int, int]]:
    """Parses the KEY=FROM:TO of each --range. Both ends are included."""
    bounds = {}
    for text in texts:
        if not (match := re.fullmatch(r"(\w+)=([0-9]{1,18}):([0-9]{1,18})", text)):
            raise InputError(f"--range takes KEY=FROM:TO, such as length=1:256, not {text!r}")
        key, low, high = match[1], int(match[2]), int(match[3])
        if key in bounds:
            raise InputError(f"--range gives {key} twice")
        if not low <= high < 2**31:
            raise InputError(f"--range {text}: FROM should be at most TO, and TO less than 2**31")
        bounds[key] = low, high
    return bounds
