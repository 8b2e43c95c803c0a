"""Leaves a model to PyTorch if its layers are *opaque*, as those from `torch.ao.quantization.quantize_dynamic` are.

Dynamo cannot trace such a layer, and breaks the graph at each. The fragments between them are too small to gain what
calling them costs, and Dynamo's own work at each break slows the model down too.

A backend can have Dynamo skip a frame, but that marks the code for good, so a float model of the same class would no
longer be compiled. This changes only what `torch.compile` made for the one model.
"""

import inspect
import logging
from collections.abc import Callable
from functools import cache
from types import CodeType
from typing import Any
from weakref import WeakValueDictionary

from torch import fx, nn
from torch._dynamo import eval_frame
from torch.ao.nn import quantized

_OPAQUE = (quantized.Linear, quantized.dynamic.LSTM, quantized.dynamic.GRU)
_PRODUCTS = ("linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "einsum", "conv1d", "conv2d")
_MODULE_FILE = nn.Module._call_impl.__code__.co_filename

# The models that `_stop_compiling` need not look at again, by their ids, since a module may have no hash.
_worth_compiling: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()


def left_to_pytorch(graph: fx.GraphModule) -> Callable[..., Any] | None:
    """Returns the function that runs a fragment of such a model in PyTorch, or None if the graph is worth compiling.

    Call it within Dynamo's call of the backend.
    """
    called, owner = _running_modules()
    if owner is not None and _is_all_opaque(owner):
        _report()

        def run(*args: Any) -> Any:  # Dynamo reuses the fragment for other models, without calling the backend again
            _stop_compiling(_running_modules()[1])
            return graph.forward(*args)

        return run
    has_product = any(getattr(node.target, "__name__", node.target) in _PRODUCTS for node in graph.graph.nodes)
    if has_product or not any(map(_has_opaque_layers, called[-1:])):
        return None
    _report()
    return graph.forward


def _running_modules() -> tuple[list[nn.Module], nn.Module | None]:
    """Returns the modules being called, from the inside out, as far as the caller of `torch.compile`'s function.

    Also returns that caller if the function was made for it, by `torch.compile(model)` or `model.compile()`.
    """
    called, frame = [], inspect.currentframe()
    while frame and not _is_compiled_function(frame.f_code):
        if (frame.f_code.co_name, frame.f_code.co_filename) == ("_call_impl", _MODULE_FILE):
            called.append(frame.f_locals["self"])
        frame = frame.f_back
    if frame is None:
        return [], None
    caller = frame.f_back
    if caller is None or caller.f_code.co_filename != _MODULE_FILE or (model := caller.f_locals.get("self")) is None:
        return called, None
    if isinstance(model, eval_frame.OptimizedModule):
        is_own = frame.f_locals.get("self") is model.dynamo_ctx
    else:
        is_own = caller.f_code.co_name == "_wrapped_call_impl"
    return [*called, model], model if is_own else None


def _is_compiled_function(code: CodeType | None) -> bool:
    return code is not None and (code.co_name, code.co_filename) == ("compile_wrapper", eval_frame.__file__)


def _has_opaque_layers(model: nn.Module) -> bool:
    return any(isinstance(module, _OPAQUE) for module in model.modules())


def _is_all_opaque(model: nn.Module) -> bool:
    """Says whether it has opaque layers, and no other matrix of weights than an embedding's."""
    layers = (module for module in model.modules() if not isinstance(module, nn.Embedding))
    weights = (weight for layer in layers for weight in layer.parameters(recurse=False))
    return _has_opaque_layers(model) and not any(nn.parameter.is_lazy(x) or x.dim() > 1 for x in weights)


def _stop_compiling(owner: nn.Module | None) -> None:
    """Has a compiled model's later calls go round Dynamo, if all its layers are opaque."""
    if owner is None or id(owner) in _worth_compiling:
        return
    if not _is_all_opaque(owner):
        _worth_compiling[id(owner)] = owner
    elif not isinstance(owner, eval_frame.OptimizedModule):
        owner._compiled_call_impl = None
    elif _is_compiled_function(getattr(owner.forward, "__code__", None)):  # and not a wrapper of the program's own
        owner.forward = owner._orig_mod.__call__


@cache
def _report() -> None:
    logging.getLogger("farm").warning(
        "farm leaves layers from torch.ao.quantization, and the operators between them, to PyTorch, since Dynamo "
        "cannot trace them. Quantise the model with torchao instead"
    )
