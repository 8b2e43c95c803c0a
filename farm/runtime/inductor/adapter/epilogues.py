"""Makes a GEMM template's epilogue load its per-row and per-column operands once for each tile.

Inductor loads them for every element, so that all arithmetic on them, such as a batch norm's square root and division,
is repeated for every element too. That can cost more than fusing the epilogue saves.
"""

from collections.abc import Callable
from typing import Any
from unittest import mock

_AXES = {"idx_m": ("(idx_m < M)", ("BLOCK_M", "1")), "idx_n": ("(idx_n < N)", ("1", "BLOCK_N"))}


def with_narrow_loads(make_kernel_render: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a template's `make_kernel_render`, so that an operand with one axis is loaded as a vector."""

    def make(*arguments: Any, **keywords: Any) -> Any:
        kernel, render = make_kernel_render(*arguments, **keywords)
        stock_load = kernel.load

        def load(name: str, index: Any) -> Any:
            axes = [str(symbol) for symbol in index.free_symbols]
            # A prologue has the same names for other axes, and a padded operand has a mask of the tile's shape.
            is_epilogue = kernel.template_mask == "mask" and kernel._load_mask is None
            if not is_epilogue or len(axes) != 1 or axes[0] not in _AXES:
                return stock_load(name, index)
            mask, shape = _AXES[axes[0]]
            with mock.patch.multiple(kernel, template_mask=mask, template_out_shape=shape):
                return stock_load(name, index)

        kernel.load = load
        return kernel, render

    return make
