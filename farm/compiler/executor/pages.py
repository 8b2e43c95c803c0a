"""Asks Linux which pages of this process have been written, whoever wrote them and through whichever pointer.

Nothing here is safe for several threads at once: `changes.py` holds its lock around every use.
"""

import ctypes
import mmap
import os
import platform
import resource
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple
from weakref import ref

import numpy as np

# From linux/userfaultfd.h and linux/fs.h.
_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_API, _REGISTER, _UNREGISTER, _WRITEPROTECT, _PAGEMAP_SCAN = 0xC018AA3F, 0xC020AA00, 0x8010AA01, 0xC018AA06, 0xC0606610
_API_VERSION, _USER_MODE_ONLY, _WP_UNPOPULATED, _WP_ASYNC = 0xAA, 1, 1 << 13, 1 << 15
_REGISTER_MODE_WP, _WRITEPROTECT_MODE_WP, _SCAN_CHECK_WPASYNC, _PAGE_IS_WRITTEN = 2, 1, 2, 2
_PRESENT, _SWAPPED = 4, 2  # the top three bits of an entry of /proc/self/pagemap, for a page that no file holds

_libc = ctypes.PyDLL(None)  # which keeps the GIL: getting it back would take longer than these calls
_libc.ioctl.argtypes = ctypes.c_int, ctypes.c_ulong, ctypes.c_void_p
_protected: dict[ref["ProtectedPages"], range] = {}  # with their addresses, which stay registered after they are freed
_intact_at_fork: list["ProtectedPages"] = []


class Mapping(NamedTuple):
    """Holds one line of /proc/self/maps."""

    start: int
    stop: int
    is_shared: bool
    file: str | None


def mappings() -> list[Mapping]:
    """Returns this process's mappings, or none if the system does not list them."""
    try:
        lines = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_bytes().splitlines()]
    except OSError:
        return []
    found = []
    for span, permissions, _, _, inode, *name in lines:
        start, stop = (int(address, 16) for address in span.split(b"-"))
        file = os.fsdecode(name[0]) if name and inode != b"0" else None
        found.append(Mapping(start, stop, permissions.endswith(b"s"), file))
    return found


def page_faults() -> int:
    """Counts this process's page faults. No protected or unmodified page can be written without one."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


class ProtectedPages:
    """Has Linux mark the pages of a span as they are written, through userfaultfd's asynchronous write protection.

    The kernel lifts a page's protection by itself at the first write, so the writer notices nothing. This needs
    Linux 6.7, and a container that allows the system call.
    """

    def __init__(self, span: range) -> None:
        """Protects the whole pages at these addresses. Raises OSError if that cannot be done."""
        self._span, self._region = span, _words(0, 0, 0)
        found = ctypes.addressof(self._region), 1, 1, 0, _PAGE_IS_WRITTEN, 0, _PAGE_IS_WRITTEN
        self._scan = _words(96, _SCAN_CHECK_WPASYNC, span.start, span.stop, 0, *found)
        self._is_intact = False
        self.protect()

    def protect(self) -> None:
        """Forgets the writes so far. Pages have one mark, so any other object for these pages counts as written."""
        for reference, span in list(_protected.items()):
            other = reference()
            if other is None or (span.start < self._span.stop and self._span.start < span.stop):
                del _protected[reference]
                _libc.ioctl(_userfaultfd(), _UNREGISTER, _words(span.start, len(span)))
                if other:
                    other._is_intact = False
        _protected[ref(self)] = self._span
        _request(_userfaultfd(), _REGISTER, self._span.start, len(self._span), _REGISTER_MODE_WP, 0)
        _request(_userfaultfd(), _WRITEPROTECT, self._span.start, len(self._span), _WRITEPROTECT_MODE_WP)
        self._is_intact = True

    def are_written(self, has_faulted: bool = True) -> bool:
        """Says whether a page was written since `protect`. Without a fault since the last look, none can be new."""
        if self._is_intact and has_faulted:
            self._is_intact = _libc.ioctl(_pagemap(), _PAGEMAP_SCAN, self._scan) == 0
        return not self._is_intact


def are_modified(span: range) -> bool:
    """Says whether a page of a file's private mapping has been written, and so replaced by a copy. True if unknown."""
    size = len(span) // mmap.PAGESIZE * 8
    try:
        entries = os.pread(_pagemap(), size, span.start // mmap.PAGESIZE * 8)
    except OSError:
        return True
    kinds = np.frombuffer(entries, np.uint64) >> 61
    return len(entries) != size or bool(((kinds == _PRESENT) | (kinds == _SWAPPED)).any())


@cache
def can_protect() -> bool:
    """Says whether `ProtectedPages` works here, by trying it."""
    page, span = _new_page(-1)
    try:
        pages, faults = ProtectedPages(span), page_faults()
    except OSError:
        return False
    was_written = pages.are_written()
    page[0] = 2
    return not was_written and page_faults() > faults and pages.are_written()


@cache
def can_see_copies() -> bool:
    """Says whether `are_modified` works here, by trying it."""
    try:
        with Path("/proc/self/exe").open("rb") as file:  # any file would do
            page, span = _new_page(file.fileno())
    except OSError:
        return False
    byte, was_modified, faults = page[0], are_modified(span), page_faults()
    page[0] = byte
    return not was_modified and page_faults() > faults and are_modified(span)


def before_fork() -> None:
    """Notes which pages are unwritten. A child inherits no protection, and should not have to prepare weights again."""
    _intact_at_fork[:] = [pages for reference in _protected if (pages := reference()) and not pages.are_written()]


def after_fork(is_child: bool) -> None:
    if is_child:
        for opened in (_userfaultfd, _pagemap):  # which speak of the parent's memory
            if opened.cache_info().currsize:
                with suppress(OSError):
                    os.close(opened())
                opened.cache_clear()
        _protected.clear()
        for pages in _intact_at_fork:
            pages._is_intact = False
            with suppress(OSError):
                pages.protect()
    _intact_at_fork.clear()


@cache
def _userfaultfd() -> int:
    """Opens the descriptor through which pages are protected. If it cannot, every request fails on the -1."""
    number = _USERFAULTFD.get(platform.machine())
    descriptor: int = _libc.syscall(number, os.O_CLOEXEC | _USER_MODE_ONLY) if number else -1
    if descriptor >= 0 and _libc.ioctl(descriptor, _API, _words(_API_VERSION, _WP_UNPOPULATED | _WP_ASYNC, 0)):
        os.close(descriptor)
        return -1
    return descriptor


@cache
def _pagemap() -> int:
    try:
        return os.open("/proc/self/pagemap", os.O_RDONLY)
    except OSError:
        return -1


def _new_page(descriptor: int) -> tuple[mmap.mmap, range]:
    page = mmap.mmap(descriptor, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(page))
    return page, range(start, start + mmap.PAGESIZE)


def _words(*values: int) -> "ctypes.Array[ctypes.c_uint64]":
    return (ctypes.c_uint64 * len(values))(*values)


def _request(descriptor: int, request: int, *words: int) -> None:
    if _libc.ioctl(descriptor, request, _words(*words)):
        raise OSError(f"Linux refused request {request:#x} of userfaultfd")
