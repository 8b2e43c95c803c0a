"""Lets a dispatch mode see inside custom operators, where libraries allocate their outputs and launch their kernels.

PyTorch turns a mode off while it handles an operator, so an ordinary mode sees nothing of what the operator does.
"""

from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_BELOW_MODES = torch._C._dispatch_keyset_full_after(DispatchKey.Python)


class OperatorEnteringMode(TorchDispatchMode):
    """Stays on inside custom operators and tensor subclasses, and calls `on_result` for each operator that runs."""

    def on_result(self, op: Any, args: Any, result: Any) -> None:
        """Is called with the mode off."""

    def keys_to_enter(self, op: Any, tensors: list[torch.Tensor]) -> DispatchKeySet | None:
        """Returns the dispatch keys with which to run an operator under this mode, or None to run it outside."""
        # A library may replace one of PyTorch's own operators with its Triton kernel.
        if op.namespace in ("aten", "prims") and not _is_in_python(op, "CPU", "CUDA"):
            return None
        if not tensors and op.has_kernel_for_dispatch_key(DispatchKey.BackendSelect):
            return DispatchKeySet(DispatchKey.BackendSelect)
        keys = DispatchKeySet(DispatchKey.Undefined)
        for tensor in tensors:
            keys = keys | torch._C._dispatch_keys(tensor)
        return keys & _BELOW_MODES

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first use would import all of Dynamo

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # PyTorch then calls the subclass, with this mode on
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if (keys := self.keys_to_enter(op, tensors)) is None:
            result = op(*args, **kwargs)
        else:
            with self:
                result = op.redispatch(keys, *args, **kwargs)
        self.on_result(op, args, result)
        return result


class CudaOperatorsOnMeta(OperatorEnteringMode):
    """Runs a custom operator's Python code for CUDA on meta tensors, since its fake version launches nothing."""

    def keys_to_enter(self, op: Any, tensors: list[torch.Tensor]) -> DispatchKeySet | None:
        is_custom = op.namespace not in ("aten", "prims")
        if is_custom and _is_in_python(op, "CUDA", "CompositeExplicitAutograd"):
            return DispatchKeySet(DispatchKey.CUDA)
        return None


def _is_in_python(op: Any, *keys: str) -> bool:
    """Tells whether `torch.library` has registered a kernel for the operator under one of these dispatch keys."""
    registered = getattr(torch.library, "_impls", ())
    return any(f"{op.name().replace('::', '/')}/{key}" in registered for key in keys)
