"""Describes a matrix product as Inductor lowers it, and the choices of how to run one."""

import math
from dataclasses import dataclass

from farm.canonical import Json, digest
from farm.records.types import Candidate, Work

OPERATORS = ("mm", "addmm", "bmm")
SCALED = "scaled_mm"  # a product of float8 matrices, for which no heuristic is learned
SCALED_OUTPUTS = {"float16": 2, "bfloat16": 2, "float32": 4}  # with the bytes of an element
ATEN: Candidate = {"template": "aten"}
TILE_PARAMETERS = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "GROUP_M", "num_stages", "num_warps")
PARAMETERS = {"aten": (), "triton": TILE_PARAMETERS, "persistent_tma": TILE_PARAMETERS, "decompose_k": ("k_split",)}


@dataclass(frozen=True)
class Gemm:
    """Describes one mm, addmm, bmm or scaled_mm by all that its speed depends on."""

    op: str
    dtype: str
    itemsize: int
    batch: int  # 1, unless it is a bmm
    m: int
    n: int
    k: int
    strides: list[list[int]]  # of the operands, in the operator's order: addmm's bias, broadcast, comes first
    alpha: float = 1.0
    beta: float = 1.0
    tf32: bool = False
    # Of a scaled_mm: the "dtypes" of the operands, the "sizes" of the scales and any bias, "output" and "fast_accum".
    scaling: Json | None = None

    def to_json(self) -> Json:
        """Returns the fields that keys hash and workloads store. A change to them loses every stored winner."""
        names = ("op", "dtype", "itemsize", "batch", "m", "n", "k", "strides", "alpha", "beta", "tf32")
        return {name: getattr(self, name) for name in names} | ({"scaling": self.scaling} if self.scaling else {})

    @property
    def key(self) -> str:
        return digest(["inductor gemm", self.to_json()])

    @property
    def shape(self) -> Json:
        return ({"b": self.batch} if self.op == "bmm" else {}) | {"m": self.m, "n": self.n, "k": self.k}

    @property
    def sizes(self) -> list[list[int]]:
        """Returns the shapes of the operands, in the order of `strides`."""
        batch = [self.batch] if self.op == "bmm" else []
        bias = [[self.m, self.n]] if self.op == "addmm" else []
        scales = self.scaling["sizes"] if self.scaling else []
        return [*bias, [*batch, self.m, self.k], [*batch, self.k, self.n], *scales]

    @property
    def dtypes(self) -> list[str]:
        """Returns the dtypes of the operands, in the order of `strides`."""
        return self.scaling["dtypes"] if self.scaling else [self.dtype] * len(self.strides)

    @property
    def output_dtype(self) -> str:
        return self.scaling["output"] if self.scaling else self.dtype

    @property
    def work(self) -> Work:
        read = sum(
            math.prod(size for size, stride in zip(sizes, strides, strict=True) if stride)
            for sizes, strides in zip(self.sizes, self.strides, strict=True)
        )
        written = self.batch * self.m * self.n
        dtype = "tfloat32" if self.tf32 else self.dtype
        output_size = SCALED_OUTPUTS[self.output_dtype] if self.scaling else self.itemsize
        return {"flops": 2 * written * self.k, "bytes": read * self.itemsize + written * output_size, "dtype": dtype}

    def __str__(self) -> str:
        return f"{self.dtype} {self.op}({', '.join(f'{name}={size}' for name, size in self.shape.items())})"


def check_choice(choice: Candidate) -> None:
    """Raises ValueError for a malformed choice. Its values are written into generated code, so only integers pass."""
    template = choice.get("template") if isinstance(choice, dict) else None
    if not isinstance(template, str) or template not in PARAMETERS:
        raise ValueError(f"unknown GEMM template {template!r}")
    parameters = {name: value for name, value in choice.items() if name != "template"}
    if set(parameters) != set(PARAMETERS[template]):
        raise ValueError(f"the {template} template takes {list(PARAMETERS[template])}, not {list(parameters)}")
    for name, value in parameters.items():
        if type(value) is not int or value < 1:
            raise ValueError(f"{name} should be a positive integer, not {value!r}")
