"""Runs TVM's parallel loops on torch's OpenMP team.

Each library's idle workers spin, so with two pools a model that alternates between them takes twice the sum of
its parts. Generated code reaches its pool through a pointer that TVM fills in when it loads a module. This module makes
that point at a launcher which calls OpenMP.
"""

import ctypes
import tempfile
from functools import cache
from pathlib import Path

import torch
import tvm
import tvm_ffi.libinfo

_team_size = ctypes.c_int(0)

# LLVM IR, in which @launch stands in for TVMBackendParallelLaunch, and runs @member on each thread of the team.
# A job is {loop body, its closure, status}, and a body takes (task, {barrier, number of tasks}, closure).
_LAUNCHER = """
{target}

define internal void @member(ptr %job) {{
  %group = alloca {{ptr, i32}}
  %task = call i32 inttoptr (i64 {omp_get_thread_num} to ptr)()
  %tasks = call i32 inttoptr (i64 {omp_get_num_threads} to ptr)()
  %filled = insertvalue {{ptr, i32}} zeroinitializer, i32 %tasks, 1
  store {{ptr, i32}} %filled, ptr %group
  %work = load {{ptr, ptr}}, ptr %job
  %body = extractvalue {{ptr, ptr}} %work, 0
  %closure = extractvalue {{ptr, ptr}} %work, 1
  %result = call i32 %body(i32 %task, ptr %group, ptr %closure)
  %failed = icmp ne i32 %result, 0
  br i1 %failed, label %report, label %done
report:
  %status = getelementptr {{ptr, ptr, i32}}, ptr %job, i32 0, i32 2
  store atomic i32 %result, ptr %status monotonic, align 4
  br label %done
done:
  ret void
}}

define internal i32 @launch(ptr %body, ptr %closure, i32 %tasks) {{
  %job = alloca {{ptr, ptr, i32}}
  %half = insertvalue {{ptr, ptr, i32}} zeroinitializer, ptr %body, 0
  %whole = insertvalue {{ptr, ptr, i32}} %half, ptr %closure, 1
  store {{ptr, ptr, i32}} %whole, ptr %job
  %size = load volatile i32, ptr inttoptr (i64 {team_size} to ptr)
  call void inttoptr (i64 {GOMP_parallel} to ptr)(ptr @member, ptr %job, i32 %size, i32 0)
  %status = getelementptr {{ptr, ptr, i32}}, ptr %job, i32 0, i32 2
  %result = load i32, ptr %status
  ret i32 %result
}}

@symbol = private constant [27 x i8] c"__TVMBackendParallelLaunch\\00"

define i32 @__tvm_ffi_install(ptr %self, ptr %arguments, i32 %count, ptr %returned) {{
  %result = call i32 inttoptr (i64 {TVMFFIEnvModRegisterContextSymbol} to ptr)(ptr @symbol, ptr @launch)
  ret i32 %result
}}
"""


def share_torch_threads(threads: int) -> None:
    """Makes TVM's kernels run on `threads` of torch's threads. Call it before loading a kernel.

    A later call changes the number for all kernels, those that are already loaded included.
    """
    _team_size.value = threads
    _installed_launcher()


@cache
def _installed_launcher() -> tvm.runtime.Module:
    """Compiles the launcher and installs it in TVM, once. The cache also keeps the launcher's code alive."""
    # A lookup through torch's own library finds the OpenMP runtime that it was linked with.
    torch_library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    functions = [torch_library[name] for name in ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")]
    functions.append(ctypes.CDLL(tvm_ffi.libinfo.find_libtvm_ffi())["TVMFFIEnvModRegisterContextSymbol"])
    source = _LAUNCHER.format(
        target="\n".join(line for line in _empty_module().splitlines() if line.startswith("target ")),
        team_size=ctypes.addressof(_team_size),
        **{function.__name__: ctypes.cast(function, ctypes.c_void_p).value for function in functions},
    )
    with tempfile.NamedTemporaryFile("w", suffix=".ll") as file:
        file.write(source)
        file.flush()
        module = tvm.runtime.load_module(file.name)
    module["install"]()
    return module


def _empty_module() -> str:
    """Returns the LLVM IR of an empty module for this host. It names the data layout that the JIT requires."""
    nothing = tvm.tirx.PrimFunc([], tvm.tirx.Evaluate(0)).with_attr("global_symbol", "nothing")
    return tvm.tirx.build(nothing, "llvm").inspect_source("ll")
