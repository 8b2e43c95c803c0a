"""Times whole models: eager, Inductor with and without freezing, other runtimes, and the farm untuned and tuned.

    python benchmarks/models.py                                   # tunes each model for up to 10 minutes
    python benchmarks/models.py --model resnet18 --minutes 0      # default schedules alone
    python benchmarks/models.py --device cuda --model bert --dtype float16 --batch 16 --max-autotune --minutes 3
    python benchmarks/models.py --model bert --dtype bfloat16 --max-autotune --threads 4 --minutes 2

Each contender runs in a separate process, so that its peak memory is its own. They are timed in turns, and each error
is against float32 in eager mode. On a CPU, OpenVINO and, in float32, ONNX Runtime take part if they are installed.
On a GPU every contender replays CUDA graphs, so eager takes no part, or with --no-cuda-graphs none does.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from runtimes import ONNX_RUNTIME, OPENVINO, installed, onnx_runner, openvino_runner

JOBS = Path(__file__).resolve().parents[1] / "jobs"
PEERS = ("eager", "inductor", "inductor, freezing")
MAX_AUTOTUNE = "inductor, max-autotune"
PRETRAINED, RANDOM = ("distilbert", "resnet18"), ("decoder", "bert", "qwen2", "resnet50", "mobilenet_v2")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", action="append", choices=[*PRETRAINED, *RANDOM])
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--precision", default="highest", choices=["highest", "high"], help="of float32 products")
    parser.add_argument("--max-autotune", action="store_true", help="adds that mode of Inductor, which takes minutes")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--no-cuda-graphs", dest="cuda_graphs", action="store_false")
    parser.add_argument("--threads", type=int, help="default: the usable physical cores")
    parser.add_argument("--minutes", type=float, default=10, help="of tuning for each model; 0 for none")
    parser.add_argument("--database", type=Path, help="a pulled folder to use instead of tuning")
    parser.add_argument("--keep", type=Path, help="where to keep the records and pulled folders of the tuning")
    parser.add_argument("--random-weights", action="store_true", help="needs no network")
    parser.add_argument("--rounds", type=int, default=12)
    args = parser.parse_args()

    from farm.hardware.cpu import cpu_class

    args.threads = cpu_class(args.threads).threads
    os.environ.pop("TVM_NUM_THREADS", None)
    for name in args.model or PRETRAINED:
        with tempfile.TemporaryDirectory(prefix="farm-benchmark-") as scratch:
            compare(name, Path(scratch), args)


def compare(name, scratch, args):
    plain = {"pretrained": False} if args.random_weights and name in PRETRAINED else {}
    plain |= {"batch": args.batch} if args.batch > 1 else {}
    shape = plain | {"model": name, "dtype": args.dtype, "precision": args.precision}
    others = installed(OPENVINO, *[ONNX_RUNTIME] * (args.dtype == "float32")) if args.device == "cpu" else []
    # A process of its own, since a child would inherit this one's peak memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(save_reference, name, plain, scratch, bool(others)).result()
    folder = args.database or (args.minutes and tune("at_precision", shape, args, args.keep or scratch))
    replays = args.device == "cuda" and args.cuda_graphs
    peers = [*(x for x in PEERS if x != "eager" or not replays), *[MAX_AUTOTUNE] * args.max_autotune, *others]
    contenders = [*peers, "farm, defaults", *(["farm, tuned"] if folder else [])]
    results = time_contenders(contenders, partial(prepared, shape, folder, scratch, args), args)
    report(f"{name} at batch {args.batch} in {args.dtype} at {args.precision} precision", args, results, peers)


def save_reference(name, shape, scratch, exports):
    """Saves the float32 model's inputs and output, and the model itself in ONNX if it `exports`."""
    import torch

    torch.set_grad_enabled(False)
    model, inputs = loaded(name, shape, "cpu")
    torch.save((inputs, model(*inputs)), scratch / "reference.pt")
    if exports:
        torch.onnx.export(model, tuple(inputs), scratch / "model.onnx", verbose=False)


def tune(name, shape, args, home):
    """Tunes one model with its records under `home`, and returns the path of the pulled folder."""
    import farm

    home = home.resolve()
    home.mkdir(parents=True, exist_ok=True)
    database = f"sqlite:///{home / 'farm.db'}"
    campaign = {
        "name": name,
        "hardware": args.device,
        "threads": args.threads,
        "budget": {"minutes": args.minutes},
        "workloads": [{"model": f"models.py:{name}", "shapes": [shape]}],
    }
    with contextlib.chdir(JOBS):
        summary = farm.tune(campaign, database=database, tracking_uri=f"sqlite:///{home / 'mlflow.db'}")
    print(f"{name}: tuning gave {summary.as_json()}", *summary.failures, sep="\n", flush=True)
    return farm.pull(home / "pulled", source=database).folder.path


def time_contenders(contenders, prepare, args):
    """Starts a process for each contender, times them in turns, and returns the results of each.

    In its process, `prepare(contender)` returns the function that runs the model, and the output that is expected.
    """
    pipes, results = {}, {}
    # max-autotune times kernels while it compiles, so it does that alone.
    for group in ([x for x in contenders if x != MAX_AUTOTUNE], [x for x in contenders if x == MAX_AUTOTUNE]):
        pipes |= {contender: started(partial(prepare, contender), args) for contender in group}
        results |= {contender: pipes[contender].recv() | {"samples": []} for contender in group}
    take_turns(pipes, results, args.rounds)
    return {contender: results[contender] for contender in contenders}


def started(prepare, args):
    """Starts a `contender_process`, and returns the pipe to it."""
    context = multiprocessing.get_context("spawn")
    pipe, child_end = context.Pipe()
    context.Process(target=contender_process, args=(child_end, prepare, args), daemon=True).start()
    child_end.close()
    return pipe


def take_turns(pipes, results, rounds):
    for _ in range(rounds):
        for contender, pipe in pipes.items():
            time.sleep(0.05)  # lets the previous contender's threads stop spinning
            pipe.send(True)
            results[contender]["samples"] += pipe.recv()
    for contender, pipe in pipes.items():
        pipe.send(False)
        results[contender] |= pipe.recv()


def loaded(name, shape, device):
    """Returns a model of jobs/models.py and its inputs, which are the same in every process."""
    import torch

    from farm.tuners.sources import load_object

    function = load_object(JOBS, f"models.py:{name}")
    torch.manual_seed(0)
    model, inputs = function(**shape)
    return model.to(device), [x.to(device) for x in inputs]


def prepared(shape, folder, scratch, args, contender):
    import torch

    inputs, expected = torch.load(scratch / "reference.pt")
    if contender == ONNX_RUNTIME:
        return onnx_runner(scratch / "model.onnx", inputs, args.threads), expected
    if contender == OPENVINO:
        return openvino_runner(scratch / "model.onnx", inputs, args.threads, args.dtype), expected
    model, inputs = loaded("at_precision", shape, args.device)
    compiled = compiled_as(contender, model, folder, cuda_graphs=args.device == "cuda" and args.cuda_graphs)
    # As in a server, the inputs are not at one address, where a CUDA graph could read them without a copy.
    copies = itertools.cycle([inputs, [x.clone() for x in inputs]])
    return lambda: compiled(*next(copies)), expected.to(args.device)


def compiled_as(contender, model, folder, cuda_graphs=False):
    import torch

    if contender in ("inductor, freezing", MAX_AUTOTUNE):
        torch._inductor.config.freezing = True
    if contender == MAX_AUTOTUNE:
        return torch.compile(model, mode="max-autotune" if cuda_graphs else "max-autotune-no-cudagraphs")
    if contender.startswith("farm"):
        options = {"database": folder, "strict": True} if contender == "farm, tuned" else {}
        return torch.compile(model, backend="farm", options=options | {"cuda_graphs": cuda_graphs})
    return model if contender == "eager" else torch.compile(model, mode="reduce-overhead" if cuda_graphs else None)


def contender_process(pipe, prepare, args):
    """Prepares one contender, and answers the parent's requests.

    It first sends the time of its first call and its error. Then it answers each True with a list of call times, and
    False with its peak memory.
    """
    import torch

    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    (run, expected), wait = prepare(), torch.cuda.synchronize if args.device == "cuda" else lambda: None

    def seconds():
        start = time.perf_counter()
        run()
        wait()
        return time.perf_counter() - start

    first, *_, warm = (seconds() for _ in range(5))
    pipe.send({"first": first, "error": float((run() - expected).abs().max() / expected.abs().max())})
    while pipe.recv():
        pipe.send([seconds() for _ in range(1 + max(4, int(0.1 / warm)))][1:])
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    pipe.send({"memory": torch.cuda.max_memory_allocated() if args.device == "cuda" else on_host})


def report(name, args, results, peers):
    """Prints the results as a Markdown table."""
    medians = {contender: statistics.median(result["samples"]) for contender, result in results.items()}
    best_peer = min(medians[peer] for peer in peers)
    print(f"\n{name} on {args.device}, {args.threads} threads\n")
    print("| | Median ms | Best ms | Against the best peer | First call s | Peak MB | Of Inductor's | Error |")
    print("|---|---:|---:|---:|---:|---:|---:|---:|")
    for contender, result in results.items():
        print(
            f"| {contender} | {medians[contender] * 1e3:.3f} | {min(result['samples']) * 1e3:.3f} "
            f"| {best_peer / medians[contender]:.2f}x | {result['first']:.1f} | {result['memory'] / 1e6:.0f} "
            f"| {result['memory'] / results['inductor']['memory']:.2f}x | {result['error']:.1e} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
