"""Identifies this machine's processor and its cores. It reads Linux's own files, so that a server needs no package."""

import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from farm.hardware.amx import is_amx_permitted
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
_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")  # the variables that torch takes its threads from
_THREAD_BINDINGS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_ROOT = Path("/")  # of /proc and /sys


@dataclass(frozen=True)
class Core:
    """Identifies a physical core."""

    cpu: int  # the hardware thread that work is pinned to
    identity: int  # its first hardware thread, usable or not: the same for every process on the host
    numa_node: int
    is_efficient: bool = False  # whether it is one of a hybrid processor's slower cores


def cpu_class(threads: int | None = None) -> HardwareClass:
    """Returns this processor's class with `threads` threads, or else with `default_threads`."""
    return class_of_cores(_serving_cores(), threads) if threads else class_of_cores(usable_cores())


def class_of_cores(cores: Sequence[Core], threads: int | None = None) -> HardwareClass:
    """Returns the class of those of this machine's `cores` that kernels are timed on."""
    first = timed_cores(cores)[0]
    cpuinfo = _cpuinfo(_ROOT).get(first.cpu) or next(iter(_cpuinfo(_ROOT).values()), {})
    hardware = classify(cpuinfo, threads or default_threads(cores))
    if "amx" in hardware.features and not is_amx_permitted():
        hardware = replace(hardware, features=tuple(name for name in hardware.features if name != "amx"))
    if first.is_efficient and "model" in cpuinfo:  # Intel gives both kinds of core one model number
        return replace(hardware, product=f"atom_{cpuinfo['cpu family']}_{cpuinfo['model']}")
    return hardware


def classify(cpuinfo: dict[str, str], threads: int) -> HardwareClass:
    """Returns the class of the processor that these fields of /proc/cpuinfo describe."""
    flags = set(cpuinfo.get("flags", cpuinfo.get("Features", "")).split())
    if not flags >= {"amx_bf16", "amx_int8"}:  # a virtual machine may hide them one by one
        flags.discard("amx_tile")
    if flags >= _AVX512:
        features = ("avx512", *(name for flag, name in _AVX512_EXTENSIONS.items() if flag in flags))
    elif flags >= {"avx2", "fma"}:
        features = ("avx2",)
    else:
        features = ("neon",) if "asimd" in flags else ("base",)
    return HardwareClass("cpu", _microarchitecture(cpuinfo, flags), features, threads)


def timed_cores(cores: Sequence[Core]) -> list[Core]:
    """Returns those of the cores that kernels are timed on: a hybrid processor's faster ones, if there are any."""
    return [core for core in cores if not core.is_efficient] or list(cores)


def default_threads(cores: Sequence[Core]) -> int:
    """Returns the threads that a campaign tunes for unless it names a number: one for each timed core.

    That is what a program on the same cores is served with, unless it chooses otherwise. See `serving_threads`.
    """
    return len(timed_cores(cores))


def serving_threads(torch_threads: int) -> int:
    """Returns the threads of the CPU class that this process is served as, given `torch.get_num_threads()`.

    torch counts the host's cores whatever a container's quota is, so its count is cut to the cores that can run at
    once. A count that the user has set in the environment stands.
    """
    if any(map(os.environ.get, _THREAD_COUNTS)):
        return torch_threads
    return min(torch_threads, default_threads(_serving_cores()))


def usable_cores() -> list[Core]:
    """Returns the physical cores within this thread's affinity and its cgroup's quota, in `core_order`."""
    return list(_physical_cores(_ROOT, frozenset(os.sched_getaffinity(0)))[: cgroup_quota()])


def core_order(core: Core) -> tuple[bool, int, int]:
    """Returns the key that sorts cores by NUMA node, with a hybrid processor's faster cores first."""
    return core.is_efficient, core.numa_node, core.cpu


def cgroup_quota(root: Path | None = None, membership: Path | None = None) -> int | None:
    """Returns how many whole cores the tightest enclosing cgroup allows, or None if there is no limit."""
    root, membership = root or _ROOT / "sys/fs/cgroup", membership or _ROOT / "proc/self/cgroup"
    limits = []  # each is "QUOTA PERIOD", where an unlimited quota is -1 in cgroup v1 and "max" in v2
    for line in _read(membership).splitlines() or ["0::/", "1:cpu:/"]:
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):  # a container sees its own group as the root
            if not controllers:
                limits.append(_read(root / folder / "cpu.max"))
            elif "cpu" in controllers.split(","):
                mounts = (root / mount / folder for mount in ("cpu", controllers))
                limits += [f"{_read(at / 'cpu.cfs_quota_us')} {_read(at / 'cpu.cfs_period_us')}" for at in mounts]
    pairs = [limit.split() for limit in limits]
    return min((max(1, int(pair[0]) // int(pair[1])) for pair in pairs if pair and pair[0].isdigit()), default=None)


def _serving_cores() -> Sequence[Core]:
    """Returns the cores that this process's threads may use together.

    OpenMP's bindings narrow even the main thread's affinity to one core, so with those only the quota counts.
    """
    bound = any(map(os.environ.get, _THREAD_BINDINGS))
    cpus = _cpuinfo(_ROOT) if bound else os.sched_getaffinity(os.getpid())
    return _physical_cores(_ROOT, frozenset(cpus or [0]))[: cgroup_quota()]


@cache
def _physical_cores(root: Path, cpus: frozenset[int]) -> tuple[Core, ...]:
    """Returns the physical cores that these hardware threads belong to, in `core_order`."""
    cores: dict[int, Core] = {}
    efficient = _efficient_cpus(root)
    for cpu in sorted(cpus):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        identity = min(_cpu_list(folder / "topology" / "thread_siblings_list"), default=cpu)
        numa_node = next((int(node.name[4:]) for node in folder.glob("node[0-9]*")), 0)
        cores.setdefault(identity, Core(cpu, identity, numa_node, cpu in efficient))
    return tuple(sorted(cores.values(), key=core_order))


def _efficient_cpus(root: Path) -> set[int]:
    """Returns the hardware threads of a hybrid processor's slower cores: Intel's E cores, or Arm's smaller parts."""
    parts = {cpu: fields.get("CPU part") for cpu, fields in _cpuinfo(root).items()}
    if len(set(parts.values())) < 2:
        return _cpu_list(root / "sys/devices/cpu_atom/cpus")
    fastest = max(parts, key=lambda cpu: int(_read(root / f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity") or 0))
    return {cpu for cpu, part in parts.items() if part != parts[fastest]}


def _cpu_list(file: Path) -> set[int]:
    """Reads a list of hardware threads, such as 0-3,8."""
    spans = (span.split("-") for span in _read(file).split(",") if span)
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


@cache
def _cpuinfo(root: Path) -> dict[int, dict[str, str]]:
    """Returns the fields of /proc/cpuinfo for each hardware thread."""
    processors = {}
    for block in _read(root / "proc/cpuinfo").split("\n\n"):
        fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in block.split("\n"))}
        if fields.get("processor", "").isdigit():
            processors[int(fields["processor"])] = fields
    return processors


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
