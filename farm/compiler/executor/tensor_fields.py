"""Reads the places, layouts and versions of many tensors in one native pass over PyTorch's own structures.

A call starts with cold caches, in which asking PyTorch takes a microsecond for each weight. No offset within those
structures is assumed: a trial finds each, and PyTorch is asked as usual unless the pass then gives the same answers.
"""

import ctypes
import sys
from collections.abc import Hashable, Sequence
from functools import cache, lru_cache
from itertools import chain, pairwise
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
_STORAGE, _OFFSET, _LAYOUT, _VERSION, _ADDRESS, _BYTES, _TENSOR, _COUNTER, _RANK, _AXES, _FIELD = _ROWS = range(11)
_FACTOR = 0x61C8864680B583EB  # odd, for the 64-bit hash of a layout
_FLOAT32, _INT32 = 6, 3  # from c10/core/ScalarType.h
_version = attrgetter("_version")


class _Offsets(NamedTuple):
    """Says where each field lies, in bytes."""

    tensor: int  # in the Python object
    storage: int  # in the TensorImpl, as are the next six
    keys: int  # the dispatch keys, which say whether it is a negated or a conjugated view
    offset: int
    dtype: int
    rank: int  # which the sizes follow, or a pointer to the sizes and strides if they do not fit
    strides: int
    counter: int
    version: int  # in the counter
    address: int  # in the StorageImpl, as is the next
    size: int


def places_and_states(tensors: Sequence[torch.Tensor]) -> tuple[Hashable, Any]:
    """Returns a value for the tensors' storages, offsets and layouts, and one for their versions, addresses and bytes.

    Layouts count since PyTorch 2.11's guards miss one that a weight gets through `.data`. Call it within a `Round`.
    """
    if reads_natively(tensors):
        table = _read(tensors, _checked_reader())
        return table[:_VERSION].tobytes(), table[_VERSION:_TENSOR].tobytes()
    storages = list(map(torch.Tensor.untyped_storage, tensors))
    layouts = [(x.stride(), x.shape, x.dtype, x.is_neg(), x.is_conj()) for x in tensors]
    places = *map(id, storages), *map(torch.Tensor.storage_offset, tensors), *layouts
    sizes = list(map(torch.UntypedStorage.nbytes, storages))
    return places, [_versions_of(tensors), list(map(storage_address, tensors)), sizes]


def reads_natively(tensors: Sequence[torch.Tensor]) -> bool:
    """Says whether the native pass reads these tensors, and builds it if so."""
    return len(tensors) >= _FEWEST and _checked_reader() is not None


def _versions_of(tensors: Sequence[torch.Tensor]) -> list[int | None]:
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
            trial = torch.frombuffer(bytearray(1236), dtype=torch.float32).as_strided((3, 7), (29, 2), 77)
            for _ in range(5):
                trial.zero_()
            with torch.inference_mode():
                unversioned = torch.zeros(9, dtype=torch.float32, device="cpu")[2:]
            offsets = _offsets_in(trial, unversioned)
            of_each_rank = [trial.new_zeros([2] * rank) for rank in range(9)]
            tensors = [trial, unversioned, torch.nn.Parameter(trial.t()), trial.view(torch.int32), *of_each_rank]
        expected = list(map(_fields_of, tensors))
    except (AttributeError, RuntimeError, StopIteration, TypeError, ValueError):
        return None
    reader = cached_routine(["tensor fields", offsets], lambda: _reader(offsets))
    reader.release_gil = False  # or another thread could free a storage while it is read
    return reader if _read(tensors, reader)[:_TENSOR].T.tolist() == expected else None


def _fields_of(tensor: torch.Tensor) -> list[int]:
    """Returns the column that the pass should give for a tensor of float32 or int32."""
    storage, layout = tensor.untyped_storage(), _FLOAT32 if tensor.is_floating_point() else _INT32
    axes = chain.from_iterable(zip(tensor.shape, tensor.stride(), strict=True))
    for field in (_dispatch_keys(tensor), tensor.dim(), *axes):
        layout = ctypes.c_int64(layout * _FACTOR + field).value
    place = [storage._cdata, int(tensor.storage_offset()), layout]
    return [*place, _versions_of([tensor])[0] or 0, storage_address(tensor), storage.nbytes()]


def _dispatch_keys(tensor: torch.Tensor) -> int:
    return int(torch._C._dispatch_keys(tensor).raw_repr())


def _offsets_in(trial: torch.Tensor, unversioned: torch.Tensor) -> _Offsets:
    """Finds the fields by their values, which must differ from all else in the `trial` tensor."""

    def words(address: int, count: int, kind: Any = ctypes.c_uint64) -> list[int]:
        return list((kind * count).from_address(address))

    storage, alias, other = trial.untyped_storage(), trial.detach(), trial.data
    own, *others = (words(x._cdata, 23) for x in (trial, alias, other, unversioned))
    # `detach` shares the counter of versions, and `.data` has a new one.
    columns = enumerate(zip(own, *others, strict=True))
    counter = next(n for n, (ours, shared, new, none) in columns if ours == shared != new and ours and new and not none)
    integers = trial.view(torch.int32)
    dtypes = list(zip(*(words(x._cdata, 96, ctypes.c_uint16) for x in (trial, integers)), strict=True))
    return _Offsets(
        tensor=8 * words(id(trial), 4).index(trial._cdata),
        storage=8 * own.index(storage._cdata),
        keys=8 * own.index(_dispatch_keys(trial)),
        offset=8 * own.index(trial.storage_offset()),
        dtype=2 * dtypes.index((_FLOAT32, _INT32)),
        rank=8 * list(pairwise(own)).index((trial.dim(), len(trial))),
        strides=8 * list(pairwise(own)).index(trial.stride()),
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

    def hash_in(n: Any, row: int) -> None:
        before, field = (table[x, n].astype("uint64") for x in (_LAYOUT, row))  # unsigned, so that it may wrap around
        T.buffer_store(table, (before * tirx.const(_FACTOR, "uint64") + field).astype("int64"), [_LAYOUT, n])

    def hash_layout(n: Any) -> None:
        rank, sizes = table[_RANK, n], at.rank + 8
        fits = rank <= (at.strides - sizes) // 8
        load(_FIELD, n, table[_TENSOR, n], at.keys)
        hash_in(n, _FIELD)
        hash_in(n, _RANK)
        load(_AXES, n, table[_TENSOR, n], sizes)
        T.buffer_store(table, tirx.Select(fits, table[_TENSOR, n] + sizes, table[_AXES, n]), [_AXES, n])
        with T.serial(rank) as axis:
            for start in (0, tirx.Select(fits, tirx.const(at.strides - sizes, "int64"), 8 * rank)):
                load(_FIELD, n, table[_AXES, n], start + 8 * axis)
                hash_in(n, _FIELD)

    with IRBuilder() as builder, T.serial(1):
        with T.serial(columns) as n:
            load(_FIELD, n, objects, 8 * n.astype("int64"))
            load(_TENSOR, n, table[_FIELD, n], at.tensor)
        with T.serial(columns) as n:
            for row, offset in ((_STORAGE, at.storage), (_OFFSET, at.offset), (_COUNTER, at.counter), (_RANK, at.rank)):
                load(row, n, table[_TENSOR, n], offset)
            load(_LAYOUT, n, table[_TENSOR, n], at.dtype, size=2)
        with T.serial(columns) as n:
            load(_VERSION, n, table[_COUNTER, n], at.version, size=4)
            load(_ADDRESS, n, table[_STORAGE, n], at.address)
            load(_BYTES, n, table[_STORAGE, n], at.size)
        with T.serial(columns) as n:
            hash_layout(n)
    return tirx.PrimFunc([objects, table], builder.get())
