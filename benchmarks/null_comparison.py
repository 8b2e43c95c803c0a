"""Repeats `farm compare` with a folder that changes nothing, and counts how often it reports a significant gain.

    python benchmarks/null_comparison.py [--repeats 20]

The kernel has one config, so its winner is what stock Triton runs, and every comparison has a hit. Without a GPU it
runs under Triton's interpreter. It exits with 1 if more than one comparison in twenty reports a gain.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

FARM = (sys.executable, "-m", "farm")
PROGRAM = """
import torch, triton, triton.language as tl

@triton.autotune([triton.Config({"BLOCK": 1024})], key=["n"])
@triton.jit
def double(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at, at < n), at < n)

if __name__ == "__main__":
    device, n, launches = ("cuda", 1 << 26, 2000) if torch.cuda.is_available() else ("cpu", 1 << 14, 20)
    torch.manual_seed(0)
    x, y = torch.rand(2, n, device=device)
    for _ in range(launches):
        double[(n // 1024,)](x, y, n)
    print(float(y.mean()))
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=20)
    repeats, gains = parser.parse_args().repeats, 0
    with tempfile.TemporaryDirectory(prefix="farm-benchmark-") as folder:
        shared = ("FARM_DATABASE", "MLFLOW_TRACKING_URI")
        variables = {name: value for name, value in os.environ.items() if name not in shared}
        variables |= {"FARM_HOME": f"{folder}/home"} | ({} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"})

        def farm(*arguments):
            done = subprocess.run([*FARM, *arguments], cwd=folder, env=variables, capture_output=True, text=True)
            return done.stdout if done.returncode == 0 else sys.exit(done.stderr)

        Path(folder, "app.py").write_text(PROGRAM)
        command = ("--", sys.executable, "app.py")
        farm("capture", "--out", "app.yaml", *command)
        farm("tune", "app.yaml")
        farm("pull-database", "--out", "winners", "--stock-only", "triton")
        for _ in range(repeats):
            result = json.loads(farm("compare", "--database", "winners", "--json", *command))
            if not result["hits"]:
                sys.exit("the winner was not served, so the statistics were not tried")
            gains += result["significant"]
            interval = f"{result['speedup_low']:.3f}x to {result['speedup_high']:.3f}x"
            finding = "a significant gain" if result["significant"] else "no gain"
            print(f"{result['speedup']:.3f}x ({interval}) in {result['rounds']} rounds: {finding}", flush=True)
    print(f"{repeats - gains} of {repeats} comparisons reported no significant gain")
    sys.exit(1 if 20 * gains > repeats else 0)


if __name__ == "__main__":
    main()
