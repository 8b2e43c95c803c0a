"""Runs each operator in PyTorch, for its sample inputs, its expected output, and the baselines that it must beat."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn import functional

from farm.compiler.operators.catalog import Operator


def sample_arguments(operator: Operator) -> list[torch.Tensor]:
    """Returns fixed random arguments in PyTorch's layout.

    Floats are scaled so that sums stay near 1, where no activation saturates and a lost bias shows.
    """
    generator, arguments = torch.Generator().manual_seed(0), []
    for name, (shape, dtype_name) in operator.arguments().items():
        dtype = getattr(torch, dtype_name)
        if operator.is_integer:
            limits = torch.iinfo(torch.int16 if name == "bias" else dtype)
            arguments.append(torch.randint(limits.min, limits.max + 1, shape, generator=generator, dtype=dtype))
        else:
            terms = {"weight": math.prod(shape[1:]), "y": operator.shape.get("k", 1)}.get(name, 1)
            arguments.append((torch.randn(shape, generator=generator) * terms**-0.5).to(dtype))
    return arguments


def kernel_inputs(operator: Operator, arguments: list[torch.Tensor]) -> list[torch.Tensor]:
    """Converts PyTorch's arguments to the kernel's: an image becomes NHWC, and an `unsigned` kernel gets offsets."""
    x, *others = arguments
    x = x.permute(0, 2, 3, 1).contiguous() if operator.is_convolution else x
    return [x, *others, *([weight_offsets(others[0])] if operator.unsigned else [])]


def arguments_of(operator: Operator, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Undoes `kernel_inputs`."""
    x, *others = inputs[: len(operator.arguments())]
    return [x.permute(0, 3, 1, 2) if operator.is_convolution else x, *others]


def weight_offsets(weight: torch.Tensor) -> torch.Tensor:
    """Returns what an `unsigned` kernel adds to each feature, to cancel the 128 that it added to x."""
    return weight.flatten(1).sum(1, dtype=torch.int32) * -128


def expected_output(operator: Operator, arguments: list[torch.Tensor]) -> torch.Tensor:
    """Returns the right output, in the kernel's layout.

    It is computed in float64, which is exact for integers and never uses TF32.
    """
    output = evaluate(operator, *(argument.double() for argument in arguments))
    output = output.round() if operator.is_integer else output
    output = output.to(getattr(torch, operator.output_dtype))
    return output.permute(0, 2, 3, 1).contiguous() if operator.is_convolution else output


def baselines(operator: Operator, arguments: list[torch.Tensor]) -> tuple[str, list[Callable[[], object]]]:
    """Returns the baseline's name, and each way to compute the result in PyTorch.

    An integer operator that PyTorch has no fast kernel for is computed in float32, and the name says so.
    """
    x, *others = arguments
    if operator.is_integer:
        if operator.op == "dense" and operator.dtype == "int8" and _has_integer_matmul(x, others[0]):
            weights = [others[0].t()] + ([] if x.is_cuda else [others[0].t().contiguous()])
            return "pytorch", [partial(_integer_dense, operator, x, weight, *others[1:]) for weight in weights]
        return "pytorch (float32)", _float_baselines(operator, [argument.float() for argument in arguments])
    return "pytorch", _float_baselines(operator, arguments)


def _float_baselines(operator: Operator, arguments: list[torch.Tensor]) -> list[Callable[[], object]]:
    """Returns a call for each memory layout that may be PyTorch's fastest. A convolution turns on cuDNN's autotuner."""
    x, *others = arguments
    variants = [arguments]
    if operator.op == "dense":
        variants.append([x, others[0].t().contiguous().t(), *others[1:]])
    elif operator.is_convolution:
        torch.backends.cudnn.benchmark = True
        variants.append(
            [*(image.contiguous(memory_format=torch.channels_last) for image in arguments[:2]), *others[1:]]
        )
    return [partial(evaluate, operator, *variant) for variant in variants]


def _has_integer_matmul(x: torch.Tensor, weight: torch.Tensor) -> bool:
    """Says whether `torch._int_mm` takes these operands and is worth timing. Without VNNI it is a plain loop."""
    if x.is_cuda:
        return x.shape[0] > 16 and all(extent % 8 == 0 for extent in weight.shape)
    return bool(torch.backends.cpu.get_cpu_capability() == "AVX512")


def _integer_dense(operator: Operator, x: torch.Tensor, weight: torch.Tensor, *bias: torch.Tensor) -> torch.Tensor:
    product = torch._int_mm(x, weight)
    return _activate(operator, product.add_(*bias) if bias else product)


def evaluate(
    operator: Operator, x: torch.Tensor, weight: torch.Tensor | None = None, bias: torch.Tensor | None = None
) -> torch.Tensor:
    shape = operator.shape
    if operator.op == "dense":
        result = functional.linear(x, weight, bias)
    elif operator.op == "batch_matmul":
        result = torch.bmm(x, weight) if bias is None else torch.baddbmm(bias, x, weight)
    elif operator.op == "softmax":
        result = x.softmax(-1)
    elif operator.op == "layer_norm":
        result = functional.layer_norm(x, (shape["n"],), weight, bias, shape["eps"])
    else:
        window = shape["stride"], shape["padding"], shape["dilation"]
        result = functional.conv2d(x, weight, bias, *window, shape.get("channels", 1))
    return _activate(operator, result)


def _activate(operator: Operator, result: torch.Tensor) -> torch.Tensor:
    return _ACTIVATIONS[operator.activation](result) if operator.activation else result


_ACTIVATIONS = {
    "relu": torch.relu_,
    "relu6": partial(functional.relu6, inplace=True),
    "gelu": functional.gelu,
    "silu": partial(functional.silu, inplace=True),
    "sigmoid": torch.sigmoid_,
    "tanh": torch.tanh_,
}
