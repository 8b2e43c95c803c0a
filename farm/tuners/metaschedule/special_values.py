"""Puts NaN, infinities and other awkward values among a kernel's inputs."""

import math
from collections.abc import Collection, Sequence

import torch

from farm.compiler.tir.checking import Tensors

# 200 takes exp beyond both ends of float32. It is left out for float16, in which PyTorch's intermediate results
# overflow where a kernel's, which are float32, do not.
ZEROS, LARGE = (0.0, -0.0), (200.0, -200.0)
NOT_FINITE = (math.nan, math.inf, -math.inf)

_SMALL_INPUT = 64  # an input with fewer elements is broadcast over so much of the output that one NaN would hide it


def with_special_values(inputs: Tensors, values: Sequence[float], weights: Collection[int], integers: bool) -> Tensors:
    """Returns other inputs, in which a few elements of each float tensor but the `weights` are one of `values`.

    With `integers`, integer tensors get the extremes of their dtypes.
    """
    changing = {index: tensor for index, tensor in inputs.items() if index not in weights}
    least = min(_SMALL_INPUT, max((tensor.numel() for tensor in changing.values()), default=0))
    made = dict(inputs)
    for turn, (index, tensor) in enumerate(changing.items()):
        if tensor.is_floating_point():
            made[index] = tensor.roll(1)
            if tensor.numel() >= least:
                _scatter(made[index], [x for x in values if x not in LARGE or tensor.dtype != torch.float16], turn)
            if -math.inf in values and tensor.numel() >= 8 * tensor.shape[-1]:
                made[index].view(-1, tensor.shape[-1])[1] = -math.inf  # a row that is masked entirely
        elif integers and tensor.dtype != torch.bool:
            limits, made[index] = torch.iinfo(tensor.dtype), tensor.clone()
            _scatter(made[index], [limits.max, limits.min + 1, limits.max // 2 + 1], turn)
    return made


def _scatter(tensor: torch.Tensor, values: Sequence[float], turn: int) -> None:
    """Writes each value twice, and the first also to the last element, which a loop's remainder often handles.

    Tensors of one size get the same places. A value meets itself at one of them, and the one `turn` later at the other.
    """
    flat = tensor.view(-1)
    repeated = [*values, *(values[(n + turn) % len(values)] for n in range(len(values)))]
    places = torch.randint(len(flat), [len(repeated)], generator=torch.Generator().manual_seed(0))
    for place, value in zip([*places.tolist(), -1], [*repeated, values[0]], strict=True):
        flat[place] = value
