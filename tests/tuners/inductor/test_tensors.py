from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from farm.tuners.inductor.tensors import moved, tensors_in


@dataclass(slots=True)
class Output:
    logits: torch.Tensor
    extras: dict


def test_tensors_are_found_in_any_object():
    first, second, third = torch.ones(3).unbind()
    cache = SimpleNamespace(values=[third], keys=(second,), layer=torch.nn.Linear(1, 1))
    cache.owner = output = Output(first, {"cache": cache, "name": "text"})
    assert list(map(id, tensors_in(output))) == list(map(id, (first, second, third)))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_moved_inputs_keep_their_identity_strides_and_shared_memory(device):
    x = torch.ones(4, 6)
    inputs = (x, x, Output(x[1:, ::2], {"row": x[0].expand(3, 6)}))
    before, after = tensors_in(inputs), tensors_in(moved(inputs, device))
    assert after[0] is after[1] and {tensor.device.type for tensor in after} == {device}
    assert [(t.shape, t.stride(), t.storage_offset()) for t in after] == [
        (t.shape, t.stride(), t.storage_offset()) for t in before
    ]
    assert all(tensor.untyped_storage() is after[0].untyped_storage() for tensor in after)
