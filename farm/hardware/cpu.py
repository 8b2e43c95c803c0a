"""Identifies this machine's processor and its cores. It reads Linux's own files, so that a server needs no package."""

import os
import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from farm.hardware.classes import HardwareClass

# Intel's model numbers in family 6. The names are LLVM's, so that a class gives its own -mcpu.
_INTEL_MODELS = {
    "haswell": (0x3C, 0x3F, 0x45, 0x46),
    "broadwell": (0x3D, 0x47, 0x4F, 0x56),
    "skylake": (0x4E, 0x5E, 0x8E, 0x9E, 0xA5, 0xA6),
    "icelake_server": (0x6A, 0x6C),
    "icelake_client": (0x7D, 0x7E),
    "tigerlake": (0x8C, 0x8D),
    "alderlake": (0x97, 0x9A, 0xB7, 0xBA, 0xBF),
    "sapphirerapids": (0x8F,),
    "emeraldrapids": (0xCF,),
    "graniterapids": (0xAD, 0xAE),
    "sierraforest": (0xAF,),
}
_AVX512 = {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_AVX512_EXTENSIONS = {"avx512_vnni": "vnni", "avx512_bf16": "bf16", "amx_tile": "amx"}


@dataclass(frozen=True)
class Core:
    """Identifies a physical core."""

    cpu: int  # the hardware thread that work is pinned to
    identity: int  # its first hardware thread, usable or not: the same for every process on the host
    numa_node: int


def cpu_class(threads: int | None = None) -> HardwareClass:
    """Returns this processor's class with `threads` threads, or else with `default_threads`."""
    return classify(_cpuinfo(), threads or default_threads(usable_cores()))


def classify(cpuinfo: dict[str, str], threads: int) -> HardwareClass:
    """Returns the class of the processor that these fields of /proc/cpuinfo describe."""
    flags = set(cpuinfo.get("flags", cpuinfo.get("Features", "")).split())
    if flags >= _AVX512:
        features = ("avx512", *(name for flag, name in _AVX512_EXTENSIONS.items() if flag in flags))
    elif flags >= {"avx2", "fma"}:
        features = ("avx2",)
    else:
        features = ("neon",) if "asimd" in flags else ("base",)
    return HardwareClass("cpu", _microarchitecture(cpuinfo, flags), features, threads)


def default_threads(cores: list[Core]) -> int:
    """Returns the most of these cores that share one NUMA node."""
    nodes = [core.numa_node for core in cores]
    return max(map(nodes.count, set(nodes)))


def usable_cores() -> list[Core]:
    """Returns the physical cores within this process's affinity and its cgroup's quota, by NUMA node."""
    cores: dict[int, Core] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        folder = Path(f"/sys/devices/system/cpu/cpu{cpu}")
        siblings = _read(folder / "topology" / "thread_siblings_list") or str(cpu)
        identity = int(siblings.replace("-", ",").split(",")[0])
        numa_node = next((int(node.name[4:]) for node in folder.glob("node[0-9]*")), 0)
        cores.setdefault(identity, Core(cpu, identity, numa_node))
    return sorted(cores.values(), key=lambda core: (core.numa_node, core.cpu))[: cgroup_quota()]


def cgroup_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int | None:
    """Returns how many whole cores the tightest enclosing cgroup allows, or None if there is no limit."""
    # Each limit is "QUOTA PERIOD", where an unlimited quota is -1 in cgroup v1 and "max" in v2.
    limits = [f"{_read(root / 'cpu' / 'cpu.cfs_quota_us')} {_read(root / 'cpu' / 'cpu.cfs_period_us')}"]
    unified = next((line[3:] for line in _read(membership).splitlines() if line.startswith("0::")), "/")
    group = Path(unified.lstrip("/"))
    limits += [_read(root / folder / "cpu.max") for folder in (group, *group.parents)]
    pairs = [limit.split() for limit in limits]
    return min((max(1, int(pair[0]) // int(pair[1])) for pair in pairs if pair and pair[0].isdigit()), default=None)


@cache
def _cpuinfo() -> dict[str, str]:
    """Returns the first processor's fields of /proc/cpuinfo."""
    first_processor = _read(Path("/proc/cpuinfo")).split("\n\n")[0]
    fields = (line.partition(":") for line in first_processor.splitlines())
    return {name.strip(): value.strip() for name, _, value in fields}


def _microarchitecture(cpuinfo: dict[str, str], flags: set[str]) -> str:
    """Returns LLVM's name for a known processor, or else a name made of its identifiers."""
    if "cpu family" not in cpuinfo:
        return f"{platform.machine().lower()}_{cpuinfo.get('CPU part', 'unknown')}"
    vendor, family, model = cpuinfo["vendor_id"], int(cpuinfo["cpu family"]), int(cpuinfo["model"])
    if vendor == "AuthenticAMD" and family == 0x17:
        return "znver2" if model >= 0x30 else "znver1"
    if vendor == "AuthenticAMD" and family == 0x19:
        return "znver4" if 0x10 <= model <= 0x1F or model >= 0x60 else "znver3"
    if vendor == "AuthenticAMD" and family == 0x1A:
        return "znver5"
    if vendor == "GenuineIntel" and family == 6:
        if model == 0x55:
            return "cascadelake" if "avx512_vnni" in flags else "skylake_avx512"
        for name, models in _INTEL_MODELS.items():
            if model in models:
                return name
    return f"{''.join(filter(str.isalnum, vendor)).lower()}_{family}_{model}"


def _read(path: Path) -> str:
    """Returns a file's text, or nothing if it cannot be read."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
