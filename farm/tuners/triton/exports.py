"""Writes the winners of host functions as the config files that vLLM and torchao read."""

import json
import pickle
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from farm.canonical import Json, canonical
from farm.errors import InputError
from farm.hardware.classes import HardwareClass
from farm.records.types import Candidate, Toolchain, Workload
from farm.tuners.triton.entry import Export

TritonWinners = Sequence[tuple[Workload, Candidate, float]]  # each with its microseconds

TORCHAO_KERNELS = ("matmul_kernel_with_block_pointers", "scaled_matmul_kernel_with_block_pointers")
KNOBS = {  # those that each format needs
    "vllm": ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M"),
    "torchao": ("BLOCK_M", "BLOCK_N", "BLOCK_K", "GROUP_M"),
}

# The values that vLLM's own tuning script lists. Its authors run any config of these on any number of tokens.
_VLLM_VALUES = {
    "BLOCK_SIZE_M": (16, 32, 64, 128, 256),
    "BLOCK_SIZE_N": (32, 64, 128, 256),
    "BLOCK_SIZE_K": (64, 128, 256),
    "GROUP_SIZE_M": (1, 16, 32, 64),
    "SPLIT_K": (1,),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4, 5),
}
_VLLM_DEFAULT = {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 8}
_UNNAMED_DTYPES = (None, "float16", "bfloat16", "fp16", "bf16")  # vLLM leaves these out of a file's name
_SPELLINGS = {"pcie": "PCIe", "geforce": "GeForce", "ada": "Ada", "generation": "Generation", "tesla": "Tesla"}


def export_targets(export: Export | None, shapes: list[Json]) -> list[Json | None]:
    """Returns where each shape's winner goes. Raises InputError if two would go to one place.

    A target is part of its task's stored key, so its fields must not change.
    """
    if export is None or export.format == "torchao":
        return [{"format": "torchao"} if export else None for _ in shapes]
    targets = [_vllm_target(export, shape) for shape in shapes]
    _vllm_files([(str(shape), target, {}) for shape, target in zip(shapes, targets, strict=True)], "DEVICE")
    return [*targets]


def write_vllm(winners: TritonWinners, hardware: HardwareClass, toolchain: Toolchain, to: Path) -> None:
    """Writes one JSON file for each layer, which maps a number of tokens to its config."""
    rows = [(_label(workload), target, config) for workload, config, _, target in _exported(winners, "vllm")]
    for name, tuned in _vllm_files(rows, _device_name(hardware)).items():
        configs = _listed_neighbours(tuned) | tuned
        body = {"triton_version": toolchain["triton"]} | {str(size): configs[size] for size in sorted(configs)}
        (to / name).write_text(json.dumps(body, indent=4) + "\n")


def write_torchao(winners: TritonWinners, to: Path) -> None:
    """Writes torchao's pickled table, which maps the layouts of a call's tensors to a config and its milliseconds."""
    if not (rows := _exported(winners, "torchao")):
        return
    import torch
    import triton

    table = {}
    written_by: dict[tuple[object, ...], str] = {}
    for workload, candidate, microseconds, target in rows:
        layouts = (
            (getattr(torch, dtype), torch.Size(sizes), tuple(steps)) for dtype, sizes, steps in target["tensors"]
        )
        key = sum(layouts, ())
        if key in written_by:
            raise InputError(f"{written_by[key]} and {_label(workload)} collide: torchao has one key for both")
        options = {name: candidate[name] for name in ("num_warps", "num_stages", "num_ctas") if name in candidate}
        config = triton.Config({name: candidate[name] for name in KNOBS["torchao"]}, **options)
        table[key], written_by[key] = (config, microseconds / 1000), _label(workload)
    (to / "data.pkl").write_bytes(pickle.dumps(table))


def _exported(winners: TritonWinners, format: str) -> list[tuple[Workload, Candidate, float, Json]]:
    """Returns the winners that are for this format, each with its target."""
    rows = [(*winner, winner[0]["definition"].get("export") or {}) for winner in winners]
    return sorted((row for row in rows if row[3].get("format") == format), key=lambda row: row[0]["key"])


def _label(workload: Workload) -> str:
    return f"{workload['name']} {workload['shape']}"


def _vllm_target(export: Export, shape: Json) -> Json:
    target = export.model_dump(mode="json")
    for name in "ENM":
        if isinstance(key := target[name], str):
            if type(shape.get(key)) is not int:
                raise InputError(f"export.{name} names {key!r}, which is no integer of the shape {shape}")
            target[name] = shape[key]
    return target | {"layer": {key: value for key, value in shape.items() if key != export.M}}


def _vllm_files(rows: list[tuple[str, Json, Candidate]], device: str) -> dict[str, dict[int, Candidate]]:
    """Groups (label, target, candidate) rows by file name and then by M. Raises InputError if two collide.

    A file's name omits the hidden size and top-k, so different layers can claim the same one.
    """
    files: dict[str, dict[int, Candidate]] = defaultdict(dict)
    written_by: dict[str, tuple[str, str]] = {}
    for label, target, candidate in rows:
        name = f"E={target['E']},N={target['N']},device_name={(target['device_name'] or device).replace(' ', '_')}"
        name += "" if target["dtype"] in _UNNAMED_DTYPES else f",dtype={target['dtype']}"
        name += ",block_shape=[{},{}].json".format(*target["block_shape"]) if target["block_shape"] else ".json"
        first_label, layer = written_by.setdefault(name, (label, canonical(target["layer"])))
        if layer != canonical(target["layer"]) or target["M"] in files[name]:
            raise InputError(f"{first_label} and {label} collide: vLLM would read both from {name}")
        files[name][target["M"]] = candidate
    return files


def _listed_neighbours(configs: dict[int, Candidate]) -> dict[int, Candidate]:
    """Returns a config that vLLM lists for the sizes on both sides of each winner that it does not list.

    vLLM takes the entry of the nearest size, so such a winner then runs only on the size that it was checked on.
    """
    listed = {
        size: config
        for size, config in sorted(configs.items())
        if config == _VLLM_DEFAULT or all(value in _VLLM_VALUES.get(knob, ()) for knob, value in config.items())
    }

    def nearest(size: int) -> Candidate:
        return listed[min(listed, key=lambda tuned: abs(tuned - size))] if listed else _VLLM_DEFAULT

    return {beside: nearest(beside) for size in configs.keys() - listed for beside in (size - 1, size + 1) if beside}


def _device_name(hardware: HardwareClass) -> str:
    """Returns the GPU's name as vLLM spells it, rebuilt from the class. An export's `device_name` overrides it."""
    if hardware.kind != "cuda":
        return hardware.name
    if "h200" in hardware.product.split("-"):
        return "NVIDIA_H200"
    if re.match(r"a[18]00-(sxm4|pcie)|h20-", hardware.product):
        return f"NVIDIA_{hardware.product.upper()}".replace("-3E", "-3e")
    words = [_SPELLINGS.get(word, word.upper()) for word in hardware.product.split("-")]
    return "_".join(words if words[0] == "Tesla" else ["NVIDIA", *words])
