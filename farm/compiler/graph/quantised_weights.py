"""Describes the quantised weight of a matmul of floats, and computes such weights in PyTorch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from farm.compiler.graph.nodes import Node, UntraceableError

_INT4_CHUNK = 64  # PyTorch packs blocks of outputs, and on any processor their width divides this


class Dequantization(NamedTuple):
    """Says that a matmul's right operand stands for `(integers - zero) * scale + offset`.

    Each of the three is None, a number, or a matrix of [group, column]. The groups divide the depth evenly. With 4
    `bits`, only the low half of each integer counts. It is the node's last argument, and so is part of stored keys.
    """

    bits: int
    groups: int
    zero: Any = None
    scale: Any = None
    offset: Any = None

    @staticmethod
    def of(node: Node) -> "Dequantization | None":
        return Dequantization(*node.args[5]) if node.name == "matmul" and len(node.args) > 5 else None

    @property
    def parameters(self) -> tuple[Any, Any, Any]:
        return self.zero, self.scale, self.offset

    def applied_to(self, integers: Tensor) -> Tensor:
        """Returns the float32 weight. The parameters must be tensors and not views."""
        integers = integers << 4 >> 4 if self.bits == 4 else integers
        weight = integers.float().unflatten(0, (self.groups, -1))
        for apply, x in zip((torch.sub, torch.mul, torch.add), self.parameters, strict=True):
            weight = weight if x is None else apply(weight, x[:, None] if isinstance(x, Tensor) else x)
        return weight.flatten(0, 1)


def declares_four_bits(tensor: Any) -> bool:
    """Says whether a tensor subclass says that its bytes hold at most 4 bits each, as torchao's `Intx` tensors do."""
    return getattr(tensor, "target_dtype", None) in (torch.int1, torch.int2, torch.int3, torch.int4)


def within_four_bits(integers: Tensor) -> Tensor:
    """Returns the signed integers as they are. Raises UntraceableError if packing them into 4 bits would change one."""
    if integers.numel() and not -8 <= integers.min() <= integers.max() <= 7:
        raise UntraceableError("a 4-bit weight holds a number that does not fit 4 bits")
    return integers


def unpacked_int4(packed: Tensor) -> Tensor:
    """Undoes `_convert_weight_to_int4pack_for_cpu`, and returns a byte for each [output, input].

    That layout differs between processors, so it is found by packing the elements' own positions.
    """
    outputs, inputs = packed.shape[0], 2 * packed.shape[1]
    unpacked = packed.new_empty(outputs, inputs)
    whole = outputs - outputs % _INT4_CHUNK
    for start, end in ((0, whole), (whole, outputs)):
        if rows := min(end - start, _INT4_CHUNK):
            chunks = _halves(packed[start:end]).view(-1, rows * inputs)
            unpacked[start:end].view_as(chunks).index_copy_(1, _packed_positions(rows, inputs), chunks)
    return unpacked


def _packed_positions(rows: int, inputs: int) -> Tensor:
    """Returns the position in the matrix of each half of a packed byte, from packing them four bits at a time."""
    positions = torch.arange(rows * inputs, dtype=torch.int32, device="cpu").view(rows, inputs)
    found = torch.zeros(rows * inputs, dtype=torch.int64, device="cpu")
    for shift in range(0, (rows * inputs).bit_length(), 4):
        found |= _halves(torch.ops.aten._convert_weight_to_int4pack_for_cpu(positions >> shift & 15, 1)).long() << shift
    return found


def _halves(packed: Tensor) -> Tensor:
    return torch.stack((packed & 15, packed >> 4), -1).flatten()
