"""Times dense layers with cold weights, against oneDNN's kernel on weights that it has packed ahead of time.

    taskset -c 0-3 python benchmarks/dense.py                     # bfloat16 and int8, untuned
    taskset -c 0-3 python benchmarks/dense.py --minutes 2         # tuned as well

Each call runs so many layers of one shape that their weights leave the cache, as a model's do. The layers read the same
memory, and each result makes room for the next, so that no side's time is that of page faults. The contenders take
short turns in one process, since a neighbour can halve the speed of AMX from one moment to the next. An int8 layer
includes its scale and its bias, and gives float32.
"""

import argparse
import collections
import contextlib
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

import farm
from farm.hardware.cpu import cpu_class

# The rows, the columns and the depth.
SHAPES = [
    (1, 4096, 4096),
    (7, 4864, 896),
    (16, 2048, 2048),
    (37, 1000, 1500),
    (128, 3072, 768),
    (128, 768, 3072),
    (197, 2304, 768),
    (512, 2048, 2048),
]
WEIGHT_BYTES, MOST_LAYERS = 128 << 20, 48


class Layers(torch.nn.Module):
    """Applies each of its layers to an argument of its own, since layers that share one would be merged."""

    def __init__(self, weights, scale, bias):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.nn.Parameter(x, requires_grad=False) for x in weights)
        self.scale, self.bias = (torch.nn.Parameter(x, requires_grad=False) for x in (scale, bias))

    def forward(self, *inputs):
        """Returns the first result, and something of each other one, without which it would not be computed."""
        results = (self.layer(x, w) for x, w in zip(inputs, self.weights, strict=True))
        return [next(results), *(-y[-1] for y in results)]

    def layer(self, x, weight):
        if x.is_floating_point():
            return torch.nn.functional.linear(x, weight, self.bias)
        return torch._int_mm(x, weight.T) * self.scale + self.bias


def layers(m, n, k, dtype):
    dtype = getattr(torch, dtype)
    count = min(MOST_LAYERS, max(4, WEIGHT_BYTES // (n * k * dtype.itemsize)))
    if dtype == torch.int8:  # inputs below 128 are the same bytes signed and unsigned, which oneDNN prefers
        x, scale, bias = torch.randint(128, (m, k), dtype=dtype), torch.rand(n) / 1e5, torch.randn(n)
        weights = [torch.randint(-63, 64, (n, k), dtype=dtype) for _ in range(count)]  # without VNNI, more saturates
    else:
        x, scale, bias = torch.randn(m, k).to(dtype), torch.ones(n), torch.randn(n).to(dtype)
        weights = [(torch.randn(n, k) / k**0.5).to(dtype) for _ in range(count)]
    return Layers(weights, scale, bias), tuple(x.detach() for _ in weights)


def first_of(results):
    """Computes all the results, and returns a list of the first."""
    first = next(results)
    collections.deque(results, maxlen=0)
    return [first]


def onednn(model, inputs):
    """Returns the function that runs the same layers in oneDNN, as Inductor does with freezing."""
    if inputs[0].is_floating_point():
        packed = [torch.ops.mkldnn._reorder_linear_weight(w, len(inputs[0])) for w in model.weights]
        linear = partial(torch.ops.mkldnn._linear_pointwise, B=model.bias, attr="none", scalars=[], algorithm="")
        return lambda: first_of(map(linear, inputs, packed))
    packed = [torch.ops.onednn.qlinear_prepack(w, list(inputs[0].shape)) for w in model.weights]
    rest = (
        model.scale,
        torch.zeros_like(model.scale, dtype=torch.int64),
        model.bias,
        1.0,
        0,
        torch.float32,
        "none",
        [],
        "",
    )
    unsigned = [x.view(torch.uint8) for x in inputs]
    return lambda: first_of(map(lambda x, w: torch.ops.onednn.qlinear_pointwise(x, 1.0, 0, w, *rest), unsigned, packed))


def tuned_folder(shapes, args, home):
    database = f"sqlite:///{home / 'farm.db'}"
    workloads = [{"model": "dense.py:layers", "shapes": shapes}]
    campaign = {"hardware": "cpu", "threads": args.threads, "budget": {"minutes": args.minutes}, "workloads": workloads}
    with contextlib.chdir(Path(__file__).parent):
        summary = farm.tune(campaign, database=database, tracking_uri="none")
    print(*summary.failures, sep="\n")
    return farm.pull(home / "pulled", source=database).folder.path


def compare(shape, folder, rounds):
    """Returns each contender's median microseconds for one layer, and its largest error."""
    torch.manual_seed(0)
    model, inputs = layers(**shape)
    torch.compiler.reset()
    runs = {"oneDNN": onednn(model, inputs)}
    for name, options in {"defaults": {}, **({"tuned": {"database": folder}} if folder else {})}.items():
        compiled = torch.compile(model, backend="farm", dynamic=False, options=options | {"keep_pytorch": False})
        runs[name] = partial(compiled, *inputs)
    expected = inputs[0].double() @ model.weights[0].double().T * model.scale + model.bias
    errors = {name: float((run()[0] - expected).abs().max() / expected.abs().max()) for name, run in runs.items()}
    samples = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            samples[name].append((time.perf_counter() - start) * 1e6 / len(inputs))
    return {name: (statistics.median(samples[name]), errors[name]) for name in runs}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", action="append", choices=["bfloat16", "int8", "float32"])
    parser.add_argument("--threads", type=int, help="default: the usable physical cores")
    parser.add_argument("--minutes", type=float, default=0, help="of tuning for each dtype")
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    hardware = cpu_class(args.threads)
    args.threads = hardware.threads
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    for dtype in args.dtype or ["bfloat16", "int8"]:
        shapes = [{"m": m, "n": n, "k": k, "dtype": dtype} for m, n, k in SHAPES]
        with tempfile.TemporaryDirectory(prefix="farm-benchmark-") as scratch:
            folder = args.minutes and tuned_folder(shapes, args, Path(scratch))
            results = [compare(shape, folder, args.rounds) for shape in shapes]
        print(f"\n{dtype} on {hardware}: µs, speed against oneDNN, and error\n")
        print(f"| M x N x K | {' | '.join(results[0])} |\n|---|{'---:|' * len(results[0])}")
        for shape, result in zip(SHAPES, results, strict=True):
            cells = (f"{time:.0f}, {result['oneDNN'][0] / time:.2f}x, {error:.0e}" for time, error in result.values())
            print(f"| {' x '.join(map(str, shape))} | {' | '.join(cells)} |")
        means = (statistics.geometric_mean(x["oneDNN"][0] / x[name][0] for x in results) for name in results[0])
        print(f"| Geometric mean | {' | '.join(f'{mean:.2f}x' for mean in means)} |", flush=True)


if __name__ == "__main__":
    main()
