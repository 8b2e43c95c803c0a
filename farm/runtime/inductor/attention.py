"""Describes one pass of a FlexAttention call as Inductor lowers it, and the configs that it can run with."""

from dataclasses import dataclass

from farm.canonical import Json, digest
from farm.records.types import Candidate

# The kernel options that a config may hold, for each of Inductor's three kernels. These names are stored in winners.
PARAMETERS = {
    "forward": ("BLOCK_M", "BLOCK_N", "num_stages", "num_warps", "USE_TMA"),
    "backward": ("BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2", "num_stages", "num_warps", "USE_TMA"),
    "decoding": ("BLOCK_N", "num_stages", "num_warps", "USE_TMA", "SPLIT_KV"),
}


@dataclass(frozen=True)
class Attention:
    """Describes a forward or backward FlexAttention kernel by all that is known of it before it runs.

    That leaves out what the block mask holds, which may change with every batch.
    """

    is_backward: bool
    dtype: str
    itemsize: int
    query: list[int]  # the shapes
    value: list[int]
    blocks: list[int]  # the block mask's sizes, along the queries and along the keys
    options: Json  # the program's own kernel options for this pass, with no prefix
    rest: str  # a digest of the score and mask functions, the shapes of their tensors, the scale and TF32

    def to_json(self) -> Json:
        """Returns the fields that keys hash and workloads store. A change to them loses every stored winner."""
        names = ("is_backward", "dtype", "itemsize", "query", "value", "blocks", "options", "rest")
        return {name: getattr(self, name) for name in names}

    @property
    def key(self) -> str:
        return digest(["inductor attention", self.to_json()])

    @property
    def shape(self) -> Json:
        batch, heads, queries, size = self.query
        return {"b": batch, "h": heads, "q": queries, "kv": self.value[2], "d": size}

    def allows(self, config: Candidate) -> bool:
        """Says whether the tiles divide each other and the mask's blocks."""
        axes = dict(zip(("BLOCK_M", "BLOCK_N"), self.blocks, strict=True))
        rules = [(block, size) for axis, block in axes.items() for name, size in config.items() if axis in name]
        if self.is_backward:
            rules += [(config["BLOCK_N1"], config["BLOCK_M1"]), (config["BLOCK_M2"], config["BLOCK_N2"])]
        return all(whole % part == 0 for whole, part in rules)

    def __str__(self) -> str:
        sizes = ", ".join(f"{name}={size}" for name, size in self.shape.items())
        return f"{self.dtype} flex_attention{'_backward' * self.is_backward}({sizes})"


def check_config(config: Candidate) -> None:
    """Raises ValueError for a malformed config. Its values are written into generated code, so only integers pass."""
    if not isinstance(config, dict) or not any(config.keys() <= set(names) for names in PARAMETERS.values()):
        raise ValueError(f"{config!r} is no config of a FlexAttention kernel")
    for name, value in config.items():
        if type(value) is not int or value < (name != "USE_TMA"):
            raise ValueError(f"{name} should be a positive integer, not {value!r}")
