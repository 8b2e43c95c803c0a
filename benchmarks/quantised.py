"""Times models that torchao has quantised: eager, Inductor, ONNX Runtime where it is installed, and the farm.

    python benchmarks/quantised.py                                # int8 BERT, and a decoder's step in int8 and int4
    python benchmarks/quantised.py --case bert --minutes 5        # tuned as well
    python benchmarks/quantised.py --case decoder-int4-packed --length 128 --dtype bfloat16

The weights are random, so it needs no network. Each error is against the float32 model in eager mode, and "farm,
float32" is that model. The contenders are timed in turns, as in models.py. ONNX Runtime quantises the model its own
way, with one scale for a whole activation, and needs the packages onnxruntime, onnx and onnxscript.
"""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import models
from models import PEERS, compiled_as, loaded, report, time_contenders, tune
from runtimes import ONNX_RUNTIME, installed, onnx_runner

# The model, its quantisation and its tokens.
CASES = {
    "bert": ("distilbert", "int8-dynamic", 128),
    "decoder-int8": ("decoder", "int8-weights", 1),
    "decoder-int4": ("decoder", "int4-weights", 1),
    "decoder-int4-packed": ("decoder", "int4-packed", 1),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", action="append", choices=CASES)
    parser.add_argument("--length", type=int, help="in tokens; default: 128 for BERT and 1 for the decoder")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"], help="of what is not quantised")
    parser.add_argument("--threads", type=int, help="default: the usable physical cores")
    parser.add_argument("--minutes", type=float, default=0, help="of tuning for each model")
    parser.add_argument("--database", type=Path, help="a pulled folder to use instead of tuning")
    parser.add_argument("--rounds", type=int, default=12)
    parser.set_defaults(device="cpu")
    args = parser.parse_args()

    from farm.hardware.cpu import cpu_class

    args.threads = cpu_class(args.threads).threads
    os.environ.pop("TVM_NUM_THREADS", None)
    for case in args.case or CASES:
        with tempfile.TemporaryDirectory(prefix="farm-benchmark-") as scratch:
            compare(case, Path(scratch), args)


def compare(case, scratch, args):
    name, scheme, length = CASES[case]
    plain = {"length": args.length or length} | ({"pretrained": False} if name == "distilbert" else {})
    quantized = plain | {"model": name, "scheme": scheme, "dtype": args.dtype}
    has_onnx = scheme == "int8-dynamic" and bool(installed(ONNX_RUNTIME))
    # A process of its own, since a child would inherit this one's peak memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(save_reference, name, plain, scratch, has_onnx).result()
    folder = args.database or (args.minutes and tune("quantized", quantized, args, scratch))
    peers = [*PEERS, *[ONNX_RUNTIME] * has_onnx]
    contenders = [*peers, "farm, float32", "farm, defaults", *(["farm, tuned"] if folder else [])]
    prepare = partial(prepared, name, plain, quantized, folder, scratch, args.threads)
    report(f"{case}, {plain['length']} tokens, {args.dtype}", args, time_contenders(contenders, prepare, args), peers)


def save_reference(name, shape, scratch, has_onnx):
    """Saves the float32 model's inputs and output, and its quantised form for ONNX Runtime."""
    models.save_reference(name, shape, scratch, has_onnx)
    if has_onnx:
        import onnx
        from onnxruntime.quantization import quantize_dynamic

        exported = onnx.load(scratch / "model.onnx")
        del exported.graph.value_info[:]  # the quantiser transposes weights, and would trip over their old shapes
        quantize_dynamic(exported, scratch / "int8.onnx", op_types_to_quantize=["MatMul"], per_channel=True)


def prepared(name, plain, quantized, folder, scratch, threads, contender):
    import torch

    inputs, expected = torch.load(scratch / "reference.pt")
    if contender == ONNX_RUNTIME:
        return onnx_runner(scratch / "int8.onnx", inputs, threads), expected
    model, _ = loaded(name, plain, "cpu") if contender == "farm, float32" else loaded("quantized", quantized, "cpu")
    return partial(compiled_as(contender, model, folder), *inputs), expected


if __name__ == "__main__":
    main()
