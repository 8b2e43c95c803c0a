"""From a candidate to machine code that takes torch tensors. Tuning and `farm.load` both go through here."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import tvm
import tvm_ffi
from tvm.target import Target
from tvm.tirx import PrimFunc

from farm.canonical import Json
from farm.compiler.tir.packing import split
from farm.compiler.tir.targets import pass_context
from farm.compiler.tir.traces import replay
from farm.records.types import Candidate

ALIGNMENT = 64  # which generated code assumes, and does not check


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, buffer: tvm.ir.Var) -> "Layout":
        return cls(tuple(int(extent) for extent in buffer.shape), getattr(torch, str(buffer.dtype)))

    def empty(self, device: str | torch.device) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device)


@dataclass(frozen=True)
class BuiltFunction:
    """Work is queued on torch's current CUDA stream, which TVM takes from the tensors that it is passed."""

    module: tvm.runtime.Module
    packed: dict[int, Layout]  # by the index of the parameter

    @classmethod
    def build(
        cls, func: PrimFunc, candidate: Candidate, target: Target, checks_arguments: bool = True
    ) -> "BuiltFunction":
        kernel, packs = split(replay(func, candidate, target).mod["main"])
        functions = {"main": kernel} | {f"pack_{index}": pack for index, pack in packs.items()}
        with target, pass_context(checks_arguments):
            module = tvm.tirx.build(tvm.IRModule(functions), target)
        return cls(module, {index: Layout.of(pack.params[1]) for index, pack in packs.items()})

    def pack(self, index: int, weight: torch.Tensor, into: torch.Tensor | None = None) -> torch.Tensor:
        packed = self.packed[index].empty(weight.device) if into is None else into
        self.module[f"pack_{index}"](weight, packed)
        return packed

    def to_artifact(self, scratch: Path) -> Json:
        """A linked library, cubin included, so that whoever loads it compiles nothing."""
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            library = Path(folder) / "kernel.so"
            # Reading the standard libraries would be most of the linker's work.
            self.module.export_library(library, workspace_dir=folder, options=["-nostdlib", "-lm", "-lgcc"])
            layouts = {
                index: (shape, str(dtype).removeprefix("torch.")) for index, (shape, dtype) in self.packed.items()
            }
            return {"library": library.read_bytes(), "packed": layouts}

    @classmethod
    def from_artifact(cls, artifact: Json, scratch: Path) -> "BuiltFunction":
        with tempfile.NamedTemporaryFile(dir=scratch, suffix=".so") as library:
            library.write(artifact["library"])
            library.flush()
            module = tvm_ffi.load_module(library.name, keep_module_alive=False)
        layouts = {index: Layout(shape, getattr(torch, dtype)) for index, (shape, dtype) in artifact["packed"].items()}
        return cls(module, layouts)


def is_usable(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_contiguous()) and tensor.data_ptr() % ALIGNMENT == 0


def usable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself, unless it is non-contiguous or misaligned."""
    return tensor if is_usable(tensor) else tensor.detach().clone(memory_format=torch.contiguous_format)
