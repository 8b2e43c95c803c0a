"""Gives compiled outputs a backward pass. Kernels compute no gradients, so it runs the graph again in PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad


def is_forward_mode() -> bool:
    """Says whether tensors may carry tangents now, which a kernel would drop."""
    return getattr(forward_ad, "_current_level", -1) >= 0


def with_gradients(
    outputs: Sequence[Any], differentiable: Sequence[int], module: Callable[..., Any], inputs: Sequence[Any]
) -> list[Any]:
    """Returns `outputs`, with those at the indices `differentiable` joined to `inputs` for autograd."""
    with torch.enable_grad():
        joined = _Recompute.apply([outputs[n] for n in differentiable], differentiable, module, *inputs)
    replaced = dict(zip(differentiable, joined, strict=True))
    return [replaced.get(n, output) for n, output in enumerate(outputs)]


class _Recompute(torch.autograd.Function):
    """Passes the compiled outputs through, and differentiates `module` under the forward pass's autocast."""

    @staticmethod
    def forward(ctx: Any, outputs: list[torch.Tensor], indices: Sequence[int], module: Any, *inputs: Any) -> Any:
        ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in inputs))
        ctx.sizes = [None if isinstance(x, torch.Tensor) else x for x in inputs]
        ctx.indices, ctx.module, device = indices, module, outputs[0].device.type
        ctx.autocast = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        return tuple(output.detach() for output in outputs)  # not views, which could not be changed in place

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        higher_order, wanted = torch.is_grad_enabled(), ctx.needs_input_grad[3:]
        with torch.enable_grad(), ctx.autocast:
            # Without these aliases, an input that was computed from another would count towards that one twice.
            inputs = [size if x is None else x.view_as(x) for x, size in zip(ctx.saved_tensors, ctx.sizes, strict=True)]
            outputs = ctx.module(*inputs)
        found = iter(
            torch.autograd.grad(
                [outputs[n] for n in ctx.indices],
                [x for x, needed in zip(inputs, wanted, strict=True) if needed],
                gradients,
                create_graph=higher_order,
                allow_unused=True,
            )
        )
        return None, None, None, *(next(found) if needed else None for needed in wanted)
