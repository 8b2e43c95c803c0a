"""Tests the benchmark that replays the search over recorded timings."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "benchmarks" / "search_replay.py"


def replay(path, *options):
    return subprocess.run([sys.executable, SCRIPT, path, *options], capture_output=True, text=True)


@pytest.mark.slow
def test_replays_timings_with_other_columns(tmp_path):
    rows = ["rows,dtype,tile,order,status,microseconds", "1,int8,1,row,crash,"]
    for size in (8, 64):
        rows += [f"{size},fp16,{tile},{order},ok,{1 + abs(tile - size)}" for tile in range(70) for order in ("a", "")]
    (tmp_path / "timings.csv").write_text("\n".join(rows))
    result = replay(tmp_path / "timings.csv", "--shape-columns=2", "--seeds=1", "--batch=16", "--in-flight=2")
    regrets = json.loads(result.stdout.splitlines()[-1])
    assert regrets.keys() == {"cold_96", "warm_32"}
    assert regrets["cold_96"] == 1


def test_a_file_of_another_format_is_bad_input(tmp_path):
    (tmp_path / "other.csv").write_text("a,b\n1,2\n")
    result = replay(tmp_path / "other.csv")
    assert result.returncode == 2
    assert "then status and microseconds" in result.stderr
