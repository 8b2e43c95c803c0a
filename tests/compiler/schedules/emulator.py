"""Runs the CUDA source that TVM generates on the CPU, so that schedules are checked where there is no GPU."""

import ctypes
import re
import subprocess
from pathlib import Path

import numpy as np
import tvm

from farm.compiler.schedules.stages import position
from farm.compiler.tir.dataflow import find
from farm.compiler.tir.targets import pass_context

GUARD_BYTES = 4096
RENAMES = {
    r"ptx_cp_async_legacy_(?:pred_)?c[ag]_(\d+)_(\d+)_(\d+)": r"copy_async<\1, \2, \3>",
    r"tvm_builtin_ptx_cp_async_commit\w+": "commit_copies",
    r"tvm_builtin_ptx_cp_async_wait\w+_(\d+)\(\)": r"wait_for_copies(\1)",
    r"extern __shared__ .*": "",
    r"__shared__( volatile)? alignas\(\d+\)": "static",
}


@tvm.instrument.pass_instrument
class HostFunction:
    """Records the host function, which holds the kernel launches, when TVM separates it from the device code."""

    def run_after_pass(self, module, info):
        if info.name.endswith("SplitHostDevice"):
            self.func = module["main"]


def emulate(func, target, arrays, directory, edit=lambda source: source):
    """Runs the function with its threads in ascending and then descending order, and yields its arrays after each.

    `edit` may change the CUDA source first.
    """
    host = HostFunction()
    with target, tvm.transform.PassContext(config=pass_context().config, instruments=[host]):
        source = tvm.tirx.build(func.with_attr("global_symbol", "main"), target).imports[0].inspect_source("cuda")
    source = edit(source[source.index('extern "C" __global__') :])
    for pattern, name in RENAMES.items():
        source = re.sub(pattern, name, source)
    scratch = [allocation.buffer for allocation in find(host.func.body, tvm.tirx.AllocBuffer)]
    launches = "".join(_launches(host.func, [*host.func.params, *scratch], source))
    source += f'extern "C" int run(void** data, bool down) {{ descending = down; {launches} return faults; }}'
    library = Path(directory, f"{abs(hash(source))}.so")
    flags = ["-shared", "-fPIC", "-w", "-std=c++17", "-fno-strict-aliasing", "-fno-gnu-unique", "-o", library]
    header = Path(__file__).with_name("emulated_cuda.h")
    subprocess.run(["g++", *flags, "-include", header, "-xc++", "-"], input=source, text=True, check=True)

    for descending in (False, True):
        buffers = [_guarded(a.nbytes) for a in arrays] + [_guarded(int(b.shape[0]) * b.dtype.itemsize) for b in scratch]
        for (_, inside), array in zip(buffers, arrays, strict=False):
            inside[:] = array.reshape(-1).view(np.uint8)
        pointers = (ctypes.c_void_p * len(buffers))(*(inside.ctypes.data for _, inside in buffers))
        assert ctypes.CDLL(library).run(pointers, descending) == 0, "a misaligned or stray access"
        after = [span.view(a.dtype).reshape(a.shape).copy() for (_, span), a in zip(buffers, arrays, strict=False)]
        for whole, inside in buffers:
            inside[:] = 0xFF
            assert (whole == 0xFF).all(), "a write outside a buffer"
        yield after


def _launches(host, buffers, source):
    """Yields a C++ statement for each kernel launch of the host function."""
    views = find(host.body, tvm.tirx.DeclBuffer)

    def index(pointer):
        (buffer,) = pointer.args
        view = position(buffer, [view.buffer for view in views])
        return position(buffer, buffers) if view is None else index(views[view].data)

    for call in find(host.body, tvm.ir.Call):
        if call.op.name.endswith("call_ffi_kernel"):
            name, *arguments = call.args
            names = list(call.attrs.launch_params)
            sizes = dict(zip(names, map(int, arguments[-len(names) :]), strict=True))
            types = re.findall(r"([\w ]+\*) __restrict__", re.search(rf" {name.value}\((.*)\);", source)[1])
            pointers = ", ".join(f"({t})data[{index(a)}]" for t, a in zip(types, arguments, strict=False))
            grid = "{}, {{{}, {}}}".format(
                *(sizes.get(axis, 1) for axis in ("blockIdx.x", "threadIdx.x", "threadIdx.y"))
            )
            yield f"launch({grid}, {sizes.get('tirx.use_dyn_shared_memory', 0)}, [=] {{ {name.value}({pointers}); }});"


def _guarded(length):
    """Returns an array, and an aligned span of `length` bytes inside it.

    Bytes of 0xFF read as NaN, so a stray read spoils the result.
    """
    whole = np.full(length + 2 * GUARD_BYTES + 256, 0xFF, np.uint8)
    start = GUARD_BYTES + -whole.ctypes.data % 256
    return whole, whole[start : start + length]
