"""Notices that the contents of a weight's storage have changed, by whatever means.

A tensor's version misses writes through `.data`, NumPy and fused optimisers, so each storage gets the cheapest
detector that is right for its memory:

    small, on the CPU               a comparison with a copy
    private to the process          Linux's write protection of its pages
    that, where it is forbidden     PyTorch's copy-on-write flag, or for a mapped file, which pages Linux has copied
    on a GPU                        PyTorch's copy-on-write flag, and a checksum after the replay of a CUDA graph
    anything else                   a checksum of all of it, on every call

None of them moves the memory or keeps it alive, so the user's aliases stay aliases.
"""

import ctypes
import mmap
import os
import threading
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple, Protocol
from weakref import WeakValueDictionary, ref

import numpy as np
import torch

from farm.compiler.executor import flags, pages, replays
from farm.compiler.executor.checksums import checksum
from farm.compiler.executor.memory import storage_address

_SMALL = max(2**15, 2 * mmap.PAGESIZE)  # in bytes. A larger storage has a whole page.
_SOFT_PAUSE = 1  # from omp.h

_lock = threading.RLock()
_watches: WeakValueDictionary[Hashable, "Watch"] = WeakValueDictionary()
_rounds: list["Round"] = []  # the outermost one, once for each level of nesting


class Round:
    """Lets one thread at a time check and prepare weights, and holds what it need ask the system only once.

    Use it as `with Round() as now`. A nested use continues the outer round.
    """

    def __init__(self) -> None:
        self._files: dict[str, Hashable] = {}
        self.checksums: dict[int, Hashable] = {}  # that were taken together and are not yet used, by `storage_id`

    def __enter__(self) -> "Round":
        _lock.acquire()
        _rounds.append(_rounds[0] if _rounds else self)
        return _rounds[0]

    def __exit__(self, *_: object) -> None:
        _rounds.pop()
        _lock.release()

    @cached_property
    def faults(self) -> Hashable:
        return os.getpid(), pages.page_faults()  # a forked child counts from zero again

    @cached_property
    def mappings(self) -> list[pages.Mapping]:
        return pages.mappings()

    def file_state(self, path: str) -> Hashable:
        if path not in self._files:
            self._files[path] = None
            with suppress(OSError):
                status = os.stat(path)
                self._files[path] = status.st_ino, status.st_size, status.st_mtime_ns
        return self._files[path]


class Copy(NamedTuple):
    """Says where a span of memory has a copy, which stays there while its detector lives."""

    memory: range
    address: int


class Signs(NamedTuple):
    """Lists all that a detector looks at, so that a `Survey` can look for many. It is empty if none can."""

    copies: Sequence[Copy] = ()
    pages: "pages.ProtectedPages | None" = None
    files: Sequence[str] = ()
    is_flag: bool = False


class _Detector(Protocol):
    signs: Signs

    def has_changed(self, tensor: torch.Tensor, now: Round) -> bool:
        """Says whether the tensor's storage may have changed since the last call, or since this was made."""


class Watch:
    """Counts the changes to one storage, while that stays at one address. All caches share it."""

    changes = 0  # of all storages

    def __init__(self, tensor: torch.Tensor, now: Round) -> None:
        storage = tensor.untyped_storage()
        self.storage_id, self._storage = id(storage), ref(storage)
        self._detector, self._checked = _detector_for(tensor, now), now
        self.signs, self.last_revision = self._detector.signs, 0

    @property
    def trusts_flag(self) -> bool:
        """Says whether the storage is unchanged if it is still flagged."""
        return isinstance(self._detector, _Flagged) and self._detector.trusts_flag

    @classmethod
    def of(cls, tensor: torch.Tensor, now: Round) -> "Watch":
        storage = tensor.untyped_storage()
        key = id(storage), storage_address(tensor), storage.nbytes()
        watch = _watches.get(key)
        if watch is None or watch._storage() is not storage:
            watch = _watches[key] = cls(tensor, now)
        return watch

    def revision(self, tensor: torch.Tensor, now: Round) -> int:
        """Returns a number that grows with each change. The storage must have the address and size that it had."""
        if self._checked is not now:
            if self._detector.has_changed(tensor, now):
                Watch.changes += 1
                self.last_revision += 1
            self._checked = now
        return self.last_revision


def _detector_for(tensor: torch.Tensor, now: Round) -> _Detector:
    storage, start = tensor.untyped_storage(), storage_address(tensor)
    memory = range(start, start + storage.nbytes())
    if not start or not memory:
        return _Compared()
    if not tensor.is_cpu:
        return _Flagged(tensor)
    if len(memory) <= _SMALL:
        return _Compared(memory)
    if torch.cuda.is_initialized() and tensor.is_pinned():  # a GPU can write to it
        return _Summed(tensor)
    files: set[str] = set()
    if storage.is_shared() or not storage.resizable():  # so it may not come from torch's allocator
        holding = [each for each in now.mappings if each.start < memory.stop and memory.start < each.stop]
        if not holding or any(each.is_shared for each in holding):  # another process can write to it
            return _Summed(tensor)
        files = {each.file for each in holding if each.file}
    if pages.can_protect():
        with suppress(OSError):
            return _Protected(memory, files, now)
    if files and all(each.file for each in holding) and pages.can_see_copies():
        return _Unmodified(tensor, memory, files, now)
    return _Flagged(tensor)


class _Compared:
    """Compares spans of memory with copies of them."""

    def __init__(self, *spans: range) -> None:
        self._memories = [_memory_at(span) for span in spans if span]
        self._copies = [bytearray(memory) for memory in self._memories]
        addresses = (ctypes.addressof(ctypes.c_char.from_buffer(copy)) for copy in self._copies)
        self.signs = Signs(list(map(Copy, filter(None, spans), addresses)))

    def has_changed(self, tensor: torch.Tensor, now: Round) -> bool:
        if self._copies == self._memories:
            return False
        for copy, memory in zip(self._copies, self._memories, strict=True):
            memoryview(copy)[:] = memory.cast("B")
        return True


class _Summed:
    """Compares the storage's checksum with the last one."""

    signs = Signs()

    def __init__(self, tensor: torch.Tensor | None) -> None:
        """Takes the first checksum. Without a tensor it takes none, and the first call reports a change."""
        self._sum = None if tensor is None else checksum(tensor)

    def has_changed(self, tensor: torch.Tensor, now: Round) -> bool:
        before, self._sum = self._sum, now.checksums.pop(id(tensor.untyped_storage()), None) or checksum(tensor)
        return before != self._sum


class _Paged:
    """Watches what the state of a storage's whole pages does not show.

    That is its two ends, whose pages hold other data too, and the files that it maps, which unwritten pages follow.
    """

    def __init__(self, memory: range, files: set[str], now: Round) -> None:
        self._whole = range(memory.start + -memory.start % mmap.PAGESIZE, memory.stop - memory.stop % mmap.PAGESIZE)
        self._ends = _Compared(range(memory.start, self._whole.start), range(self._whole.stop, memory.stop))
        self._files = {path: now.file_state(path) for path in files}
        self._faults = now.faults

    def _rest_has_changed(self, tensor: torch.Tensor, now: Round) -> bool:
        changed, self._faults = self._ends.has_changed(tensor, now), now.faults
        for path, state in self._files.items():
            if now.file_state(path) != state:
                changed, self._files[path] = True, now.file_state(path)
        return changed


class _Protected(_Paged):
    """Finds writes by the protection that they lift from pages."""

    def __init__(self, memory: range, files: set[str], now: Round) -> None:
        super().__init__(memory, files, now)
        if files:  # Linux maps a file 64 KiB at a time, but a protected one page by page
            np.frombuffer(_memory_at(self._whole), np.uint8)[:: 2**16].sum()
        self._pages = pages.ProtectedPages(self._whole)
        self.signs = self._ends.signs._replace(pages=self._pages, files=list(files))

    def has_changed(self, tensor: torch.Tensor, now: Round) -> bool:
        if written := self._pages.are_written(now.faults != self._faults):
            with suppress(OSError):  # then they count as written again
                self._pages.protect()
        return self._rest_has_changed(tensor, now) or written


class _Unmodified(_Paged):
    """Finds the first write to a file's private mapping by the copy that it makes, and later ones by checksums."""

    signs = Signs()

    def __init__(self, tensor: torch.Tensor, memory: range, files: set[str], now: Round) -> None:
        super().__init__(memory, files, now)
        self._summed = _Summed(tensor) if pages.are_modified(self._whole) else None

    def has_changed(self, tensor: torch.Tensor, now: Round) -> bool:
        if not self._summed and now.faults != self._faults and pages.are_modified(self._whole):
            self._summed = _Summed(None)
        return self._summed.has_changed(tensor, now) if self._summed else self._rest_has_changed(tensor, now)


class _Flagged:
    """Finds writes by a storage's copy-on-write flag, which PyTorch clears whenever it hands out a writable pointer.

    No copy is ever made, since nothing else shares the memory. Many who take such a pointer only read, so once the
    flag has been cleared, checksums decide. It is set again after a call in which they agree, so that a write which
    was under way can end, and only while nobody seems to have kept the pointer. A CUDA graph may have kept it unseen,
    so checksums also decide after each replay.
    """

    signs = Signs(is_flag=True)

    def __init__(self, tensor: torch.Tensor) -> None:
        self._can_flag, self._is_quiet = flags.can_flag(tensor.device), False
        self._holders = flags.holders(tensor) if self._can_flag else 0
        self._replays, self._is_set = replays.count(), self._set(tensor)
        self._summed = _Summed(None if self._is_set else tensor)

    @property
    def trusts_flag(self) -> bool:
        return self._is_set and self._replays == replays.count()

    def has_changed(self, tensor: torch.Tensor, now: Round) -> bool:
        before, self._replays = self._replays, replays.count()
        if self._is_set and flags.is_flagged(tensor):
            return before != self._replays and self._summed.has_changed(tensor, now)
        if is_set := self._is_quiet and self._set(tensor):
            now.checksums.pop(id(tensor.untyped_storage()), None)  # it would miss a write just before the flag was set
        changed = self._summed.has_changed(tensor, now)
        self._is_set, self._is_quiet = is_set and not changed, not (is_set or changed)
        return changed

    def _set(self, tensor: torch.Tensor) -> bool:
        # A storage cannot be resized once NumPy has seen it, nor if its memory is not torch's own.
        if not self._can_flag or not tensor.untyped_storage().resizable() or flags.holders(tensor) > self._holders:
            return False
        try:
            flags.set_flag(tensor)
        except (AttributeError, RuntimeError, TypeError):  # other memory, or a PyTorch whose private parts have moved
            self._can_flag = False
        return self._can_flag


def _memory_at(span: range) -> memoryview:
    return memoryview((ctypes.c_ubyte * len(span)).from_address(span.start))


def _before_fork() -> None:
    """Also ends this thread's OpenMP team, which starts again when needed. A child would wait for it for ever."""
    with suppress(AttributeError):
        ctypes.CDLL(None).omp_pause_resource_all(_SOFT_PAUSE)
    _lock.acquire()
    pages.before_fork()


def _after_fork(is_child: bool) -> None:
    pages.after_fork(is_child)
    _lock.release()


os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
)
