"""Asks Linux for the use of AMX, which a process must do before its first tile instruction."""

import ctypes
from functools import cache

PERMISSION_CALL = (158, 0x1023, 18)  # arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) on x86-64


@cache
def is_amx_permitted() -> bool:
    """Says whether this process may use AMX. An old kernel or a sandbox can refuse what the processor has."""
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, PERMISSION_CALL)) == 0)
