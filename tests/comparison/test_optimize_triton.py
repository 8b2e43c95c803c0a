"""`farm optimize` on a Triton program under the interpreter, on a cluster that it joins."""

import json
import shlex
import signal
import sys

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
import sys, torch, triton, triton.language as tl

@triton.autotune([triton.Config({"BLOCK": block}) for block in (16, 256)], key=["n"])
@triton.jit
def double(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at, at < n), at < n)

x = torch.tensor([float(line) for line in sys.stdin])
y = torch.zeros_like(x)
for _ in range(3):
    double[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, y, len(x))
print("sum", float(y.sum()))
with open("runs.log", "a") as log:
    print(len(x), double.best_config.kwargs["BLOCK"], file=log)
"""


def test_it_serves_the_winner_and_resumes_without_touching_the_users_changes(farm, cluster):
    cluster.join(farm).environment["TRITON_INTERPRET"] = "1"
    (farm.folder / "app.py").write_text(PROGRAM)
    command = ["sh", "-c", f"seq 512 | {shlex.quote(sys.executable)} app.py", "--api-key", "hunter2"]
    arguments = ["optimize", "--out", "my winners", "--minutes", 1, "--rounds", 2, "--json", "--", *command]
    done = farm(*arguments)
    result = json.loads(done.stdout)
    assert (result["hits"], result["misses"], result["basis"], result["results"]) == (1, 0, "steady", "agree")
    assert [(each["name"], each["calls"]) for each in result["kernels"]] == [("double n=512", 3)]
    assert result["tuning"]["measured"] >= 2 and "hunter2" not in done.stdout + done.stderr
    assert shlex.split(result["deploy"]) == ["farm", "run", "--database", "my winners", "--", *command[:-1], "***"]
    (winner,) = farm.records("final")[-1]["finalists"][:1]
    served, stock = f"512 {winner['candidate']['BLOCK']}", "512 16"
    runs = (farm.folder / "runs.log").read_text().splitlines()
    assert runs[1:] == [served, stock, stock, served, served, stock]

    campaign, trials = farm.folder / "my winners" / "campaign.yaml", len(farm.records("trial"))
    campaign.write_text(edited := f"# mine\nbudget: {{trials: 2}}\n{campaign.read_text()}")
    (notes := farm.folder / "my winners" / "notes.txt").write_text("mine")
    again, lines = farm.start(*arguments), []
    while "[4/4]" not in "".join(lines):
        lines.append(again.stderr.readline())
        assert lines[-1], "".join(lines)
    again.send_signal(signal.SIGINT)
    assert "the same command resumes" in again.communicate()[1] and again.returncode == 130
    assert "resuming" in lines[0] and len(farm.records("trial")) == trials
    assert campaign.read_text() == edited and notes.read_text() == "mine"
