"""Reads where many tensors lie, and their versions, in one native pass over PyTorch's own structures.

A call starts with cold caches, in which asking PyTorch takes a microsecond for each weight. No offset within those
structures is assumed: a trial finds each, and PyTorch is asked as usual unless the pass then gives the same answers.
"""

import ctypes
import sys
from collections.abc import Hashable, Sequence
from functools import cache, lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
import tvm_ffi
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from farm.compiler.executor.code_cache import cached_routine
from farm.compiler.executor.memory import storage_address

_FEWEST = 16  # tensors. PyTorch answers as quickly for fewer.
_STORAGE, _OFFSET, _VERSION, _ADDRESS, _BYTES, _TENSOR, _COUNTER = _ROWS = range(7)  # of the pass's table
_version = attrgetter("_version")


class _Offsets(NamedTuple):
    """Says where each field lies, in bytes."""

    tensor: int  # in the Python object
    storage: int  # in the TensorImpl, as are the next two
    offset: int
    counter: int
    version: int  # in the counter
    address: int  # in the StorageImpl, as is the next
    size: int


def places_and_states(tensors: Sequence[torch.Tensor]) -> tuple[Hashable, Any]:
    """Returns a value for the tensors' storages and offsets, and one for their versions, addresses and bytes.

    Only one thread at a time may call it.
    """
    if reads_natively(tensors):
        table = _read(tensors, _checked_reader())
        return table[:_VERSION].tobytes(), table[_VERSION:_TENSOR].tobytes()
    storages = list(map(torch.Tensor.untyped_storage, tensors))
    places = *map(id, storages), *map(torch.Tensor.storage_offset, tensors)
    sizes = list(map(torch.UntypedStorage.nbytes, storages))
    return places, [versions_of(tensors), list(map(storage_address, tensors)), sizes]


def reads_natively(tensors: Sequence[torch.Tensor]) -> bool:
    """Says whether the native pass reads these tensors, and builds it if so."""
    return len(tensors) >= _FEWEST and tensors[0].is_cpu and _checked_reader() is not None


def versions_of(tensors: Sequence[torch.Tensor]) -> list[int | None]:
    try:
        return list(map(_version, tensors))
    except RuntimeError:  # a tensor that was made in inference mode has none
        return [None if x.is_inference() else x._version for x in tensors]


def _read(tensors: Sequence[torch.Tensor], reader: Any) -> np.ndarray:
    """Returns a table with a column for each tensor, which the next call overwrites."""
    held, (table, handle) = tuple(tensors), _table(len(tensors))
    reader(id(held) + tuple.__basicsize__, handle)
    return table


@lru_cache(maxsize=64)
def _table(columns: int) -> tuple[np.ndarray, Any]:
    table = np.from_dlpack(torch.zeros(len(_ROWS), columns, dtype=torch.int64, device="cpu"))  # aligned
    return table, tvm_ffi.from_dlpack(table)


@cache
def _checked_reader() -> Any:
    """Returns the native pass, or None if it cannot read this PyTorch's tensors."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return None
    try:
        with torch.inference_mode(False):
            trial = torch.frombuffer(bytearray(1236), dtype=torch.float32)[77:80]
            for _ in range(5):
                trial.zero_()
            with torch.inference_mode():
                unversioned = torch.zeros(9, device="cpu")[2:]
            offsets = _offsets_in(trial, unversioned)
            tensors = [trial, unversioned, torch.nn.Parameter(torch.zeros(2, 3, device="cpu")), trial.data[1:].zero_()]
        expected = [
            [
                x.untyped_storage()._cdata,
                x.storage_offset(),
                version or 0,
                storage_address(x),
                x.untyped_storage().nbytes(),
            ]
            for x, version in zip(tensors, versions_of(tensors), strict=True)
        ]
    except (AttributeError, RuntimeError, StopIteration, TypeError, ValueError):
        return None
    reader = cached_routine(["tensor fields", offsets], lambda: _reader(offsets))
    reader.release_gil = False  # or another thread could free a storage while it is read
    return reader if _read(tensors, reader)[:_TENSOR].T.tolist() == expected else None


def _offsets_in(trial: torch.Tensor, unversioned: torch.Tensor) -> _Offsets:
    """Finds the fields by their values, which must differ from all else in the `trial` tensor."""

    def words(address: int, count: int, kind: Any = ctypes.c_uint64) -> list[int]:
        return list((kind * count).from_address(address))

    storage, alias, other = trial.untyped_storage(), trial.detach(), trial.data
    own, *others = (words(x._cdata, 20) for x in (trial, alias, other, unversioned))
    # `detach` shares the counter of versions, and `.data` has a new one.
    columns = enumerate(zip(own, *others, strict=True))
    counter = next(n for n, (ours, shared, new, none) in columns if ours == shared != new and ours and new and not none)
    return _Offsets(
        tensor=8 * words(id(trial), 4).index(trial._cdata),
        storage=8 * own.index(storage._cdata),
        offset=8 * own.index(trial.storage_offset()),
        counter=8 * counter,
        version=4 * words(own[counter], 6, ctypes.c_uint32).index(trial._version),
        address=8 * words(storage._cdata, 8).index(storage_address(trial)),
        size=8 * words(storage._cdata, 8).index(storage.nbytes()),
    )


def _reader(at: _Offsets) -> tirx.PrimFunc:
    """Returns the function that fills a table, given the address of an array of pointers to Python's tensors.

    It follows one level of pointers at a time, so that the processor waits for many cache misses at once.
    """
    objects, columns = tirx.Var("objects", "int64"), tirx.Var("columns", "int32")
    table = tirx.decl_buffer((len(_ROWS), columns), "int64", "table")

    def load(row: int, n: Any, base: Any, offset: Any, size: int = 8) -> None:
        """Copies a field into the table, or zero if its structure is missing."""
        source, target = tirx.reinterpret("handle", base + offset), tirx.address_of(table[row, n])
        T.buffer_store(table, tirx.const(0, "int64"), [row, n])
        with T.If(base != 0), T.Then():
            T.evaluate(tirx.call_extern("handle", "memcpy", target, source, tirx.const(size, "int64")))

    with IRBuilder() as builder, T.serial(1):
        with T.serial(columns) as n:
            load(_COUNTER, n, objects, 8 * n.astype("int64"))  # that row is free until the next loop
            load(_TENSOR, n, table[_COUNTER, n], at.tensor)
        with T.serial(columns) as n:
            for row, offset in ((_STORAGE, at.storage), (_OFFSET, at.offset), (_COUNTER, at.counter)):
                load(row, n, table[_TENSOR, n], offset)
        with T.serial(columns) as n:
            load(_VERSION, n, table[_COUNTER, n], at.version, size=4)
            load(_ADDRESS, n, table[_STORAGE, n], at.address)
            load(_BYTES, n, table[_STORAGE, n], at.size)
    return tirx.PrimFunc([objects, table], builder.get())
