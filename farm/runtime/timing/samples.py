"""Takes a few elements of a call's tensors, so that two runs of a program can be compared without storing them."""

import sys
from collections.abc import Mapping
from itertools import islice
from typing import Any

from farm.canonical import Json

_ELEMENTS, _MAX_TENSORS = 32, 16
# A whole model's output carries the rounding of all its layers.
_HALF_TOLERANCE, _SINGLE_TOLERANCE = 0.05, 0.01


def sample_tensors(values: Mapping[str, Any]) -> Json:
    """Returns evenly spaced elements of the floating-point tensors among the values, with a tolerance for each.

    Integers are left out, since rounding may change one, such as the index of a maximum, by any amount.
    """
    torch, samples = sys.modules["torch"], {}
    tensors = (
        (name, value)
        for name, value in values.items()
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_floating_point() and value.element_size() > 1
    )
    for name, tensor in islice(tensors, _MAX_TENSORS):
        if count := min(_ELEMENTS, tensor.numel()):
            places = [number * (tensor.numel() - 1) // max(1, count - 1) for number in range(count)]
            elements = tensor.detach().take(torch.tensor(places, device=tensor.device)).tolist()
            is_half = tensor.element_size() == 2
            samples[name] = {"elements": elements, "tolerance": _HALF_TOLERANCE if is_half else _SINGLE_TOLERANCE}
    return samples
