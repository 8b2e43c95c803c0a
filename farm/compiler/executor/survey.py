"""Checks all of a model's weights for changes at once. Asking each one's `Watch` would take longer than many a call."""

from collections.abc import Hashable, Sequence
from functools import cache
from operator import attrgetter

import numpy as np
import torch
import tvm_ffi
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from farm.compiler.executor import flags
from farm.compiler.executor.changes import Copy, Round, Watch
from farm.compiler.executor.code_cache import cached_function, machine_key
from farm.compiler.executor.gpu_checksums import gpu_checksums
from farm.compiler.tir.build import BuiltFunction
from farm.compiler.tir.openmp import share_torch_threads
from farm.compiler.tir.targets import runtime_threads, target_for
from farm.hardware.devices import device_class

Revisions = dict[Watch, int]  # of the storages whose contents went into a value, from before they were read

_FEWEST_FOR_KERNEL = 32  # copies. Fewer are compared as quickly one by one.
_last_revision = attrgetter("last_revision")


class Survey:
    """Says whether some storages still have their revisions. It asks a watch only if its `Signs` leave doubt."""

    def __init__(self, revisions: Revisions, weights: Sequence[torch.Tensor]) -> None:
        place = {id(x.untyped_storage()): n for n, x in enumerate(weights)}
        self._watches, self._revisions = list(revisions), list(revisions.values())
        members = [(watch, place[watch.storage_id]) for watch in revisions]
        copies = [copy for watch in revisions for copy in watch.signs.copies]
        has_table = len(copies) >= _FEWEST_FOR_KERNEL
        self._table = _table_of(copies) if has_table else None
        self._compared = [x for x in members if x[0].signs.copies or x[0].signs.pages] if has_table else []
        self._flagged = [x for x in members if x[0].signs.is_flag]
        quick = {watch for watch, _ in (*self._compared, *self._flagged)}
        self._others = [x for x in members if x[0] not in quick]
        self._pages = [watch.signs.pages for watch in quick if watch.signs.pages]
        self._files = {path for watch in quick for path in watch.signs.files}
        self._changes = -1  # `Watch.changes`, when the revisions were last found to be current
        self._faults: Hashable = None
        self._file_states: list[Hashable] | None = None

    def is_current(self, weights: Sequence[torch.Tensor], now: Round) -> bool:
        """Takes tensors of the storages that it was made for, which have the addresses and sizes that they had."""
        suspects = [*self._others, *(self._compared if self._compared and self._may_differ(now) else ())]
        doubtful = [x for x in self._flagged if not (x[0].trusts_flag and flags.is_flagged(weights[x[1]]))]
        _sum_together([weights[place] for _, place in doubtful if weights[place].is_cuda], now)
        for watch, place in (*suspects, *doubtful):
            watch.revision(weights[place], now)
        if self._changes != Watch.changes and list(map(_last_revision, self._watches)) == self._revisions:
            self._changes = Watch.changes
        return self._changes == Watch.changes

    def _may_differ(self, now: Round) -> bool:
        has_faulted, file_states = now.faults != self._faults, list(map(now.file_state, self._files))
        if any(each.are_written(has_faulted) for each in self._pages) or file_states != self._file_states:
            self._faults, self._file_states = None, file_states
            return True
        self._faults = now.faults
        differs, handle = _answer()
        differs[0] = 0
        _comparing_kernel().main(self._table, handle)
        return bool(differs[0])


def _sum_together(on_gpus: Sequence[torch.Tensor], now: Round) -> None:
    """Takes the checksums that the watches of these weights are about to need."""
    for device in {x.device for x in on_gpus}:
        tensors = [x for x in on_gpus if x.device == device]
        now.checksums.update(zip((id(x.untyped_storage()) for x in tensors), gpu_checksums(tensors), strict=True))


def build_ahead(weights: Sequence[torch.Tensor]) -> None:
    """Builds the kernel that a survey of these weights may need, so that no later call has to."""
    if 2 * len(weights) >= _FEWEST_FOR_KERNEL:  # a large weight has a copy of each end
        _comparing_kernel()


@cache
def _answer() -> tuple[memoryview, tvm_ffi.Tensor]:
    """Returns the flag that the comparing kernel sets, in the forms that Python and TVM take most quickly."""
    flag = np.from_dlpack(torch.zeros(1, dtype=torch.int32, device="cpu"))  # aligned
    return flag.data, tvm_ffi.from_dlpack(flag)


def _table_of(copies: Sequence[Copy]) -> tvm_ffi.Tensor:
    """Returns a row for each copy, with both addresses and the size. Sorted so, any nth rows are a fair share."""
    rows = [(x.memory.start, x.address, len(x.memory)) for x in sorted(copies, key=lambda x: len(x.memory))]
    return tvm_ffi.from_dlpack(torch.tensor(rows, dtype=torch.int64, device="cpu"))


@cache
def _comparing_kernel() -> BuiltFunction:
    """Builds the function that sets a flag if any copy in a table differs from its memory, on torch's threads."""
    hardware = device_class(torch.device("cpu"), runtime_threads)
    target, threads = target_for(hardware), hardware.threads

    def build() -> BuiltFunction:
        rows = tirx.Var("rows", "int32")
        table, differs = tirx.decl_buffer((rows, 3), "int64", "table"), tirx.decl_buffer((1,), "int32", "differs")
        with IRBuilder() as builder, T.parallel(threads) as thread, T.serial((rows - thread - 1) // threads + 1) as n:
            row = [table[n * threads + thread, column] for column in range(3)]
            pointers = (tirx.reinterpret("handle", address) for address in row[:2])
            with T.If(tirx.call_extern("int32", "memcmp", *pointers, row[2]) != 0), T.Then():
                T.buffer_store(differs, 1, [0])
        func = tirx.PrimFunc([table, differs], builder.get()).with_attrs({"global_symbol": "main", "s_tir": True})
        return BuiltFunction.from_scheduled((func, {}), target)

    share_torch_threads(threads)
    return cached_function(["comparison", machine_key(hardware, target)], build)
