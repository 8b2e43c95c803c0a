"""The tutorial, followed on a private cluster with the least tuning and comparing that shows every step."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.support import readme

pytestmark = pytest.mark.slow

TUTORIAL = "docs/tutorial.md"
# What every run prints, in this order, whatever its figures and its verdict.
LANDMARKS = [
    r"\[1/4\] capturing the program",
    r"campaign.yaml: 1 graph",
    r"Sequential \(inductor, \d+ calls\)",
    r"all else, which farm cannot touch",
    r"\[2/4\] tuning winners/campaign.yaml",
    r"\[3/4\] pulling the winners into winners",
    r"\[4/4\] comparing",
    r"first runs, with empty caches",
    r"rounds +stock +farm +speed-up +interval",
    r"steady work .*start-up and exit .*whole run .*first run",
    r"Sequential 4x3x128x128 +\d+ [^\n]* hit",
    r"Hits: 1. Misses: 0.",
    r"Outputs agree: what it prints and the first outputs of 1 of 1",
]


def test_the_tutorial_prints_what_it_shows(farm):
    (program,), (shown,) = readme.blocks("python", TUTORIAL), readme.blocks("text", TUTORIAL)
    optimize, deploy = readme.commands(TUTORIAL)
    assert optimize == readme.command("farm optimize") and deploy == readme.command("farm run")
    (farm.folder / "app.py").write_text(program.replace("range(200)", "range(5)"))
    farm.environment["PATH"] = f"{Path(sys.executable).parent}:{farm.environment['PATH']}"
    end = optimize.index("--")
    done = farm(*optimize[1:end], "--minutes", 0.01, "--rounds", 2, "--json", *optimize[end:])
    pattern = ".*".join([*LANDMARKS, f"To run it on the winners: {shlex.join(deploy)}"])
    for output in (shown, done.stderr):
        assert re.search(pattern, output, re.DOTALL), output
    result = json.loads(done.stdout)
    assert (result["hits"], result["misses"], result["basis"]) == (1, 0, "steady") and result["tuning"]["measured"]
    assert result["speedup"] == pytest.approx(result["stock_seconds"] / result["farm_seconds"])
