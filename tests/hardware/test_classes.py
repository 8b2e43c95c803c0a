"""Tests how processors and GPUs are classified and named."""

import os

import pytest

from farm.errors import InputError
from farm.hardware.classes import INTERPRETER, cuda_class, parse_class
from farm.hardware.cpu import cgroup_quota, classify, cpu_class
from farm.hardware.gpus import visible_gpus

AVX2 = "sse2 avx avx2 fma"
AVX512 = f"{AVX2} avx512f avx512bw avx512dq avx512vl"


@pytest.mark.parametrize(
    ("vendor", "family", "model", "flags", "name"),
    [
        ("AuthenticAMD", 25, 1, AVX2, "cpu-znver3-avx2-8t"),
        ("AuthenticAMD", 25, 17, f"{AVX512} avx512_vnni avx512_bf16", "cpu-znver4-avx512_vnni_bf16-8t"),
        ("GenuineIntel", 6, 85, AVX512, "cpu-skylake_avx512-avx512-8t"),
        ("GenuineIntel", 6, 85, f"{AVX512} avx512_vnni", "cpu-cascadelake-avx512_vnni-8t"),
        ("GenuineIntel", 6, 143, AVX2, "cpu-sapphirerapids-avx2-8t"),  # a hypervisor hides AVX-512
        ("GenuineIntel", 19, 1, "sse2", "cpu-genuineintel_19_1-base-8t"),
    ],
)
def test_a_cpu_class_is_exact_and_its_name_says_all(vendor, family, model, flags, name):
    hardware = classify({"vendor_id": vendor, "cpu family": str(family), "model": str(model), "flags": flags}, 8)
    assert hardware.name == name
    assert parse_class(name) == hardware


@pytest.mark.parametrize(
    ("device", "capability", "name"),
    [
        ("NVIDIA H100 80GB HBM3", (9, 0), "cuda-h100-80gb-hbm3-sm90"),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", (8, 0), "cuda-a100-sxm4-40gb-mig-1g.5gb-sm80"),
        ("NVIDIA B200", (10, 0), "cuda-b200-sm100"),
    ],
)
def test_a_gpu_class_has_product_profile_and_capability(device, capability, name):
    assert cuda_class(device, capability).name == name
    assert parse_class(name) == cuda_class(device, capability)


@pytest.mark.parametrize(
    ("flags", "is_permitted", "has_amx"),
    [
        ("amx_tile amx_bf16 amx_int8", True, True),
        ("amx_tile amx_bf16 amx_int8", False, False),
        ("amx_tile", True, False),
    ],
)
def test_a_class_has_amx_only_where_all_of_it_can_be_used(flags, is_permitted, has_amx, monkeypatch):
    fields = {"vendor_id": "GenuineIntel", "cpu family": "6", "model": "143", "flags": f"{AVX512} avx512_vnni {flags}"}
    monkeypatch.setattr("farm.hardware.cpu._cpuinfo", lambda root: {0: fields})
    monkeypatch.setattr("farm.hardware.cpu.is_amx_permitted", lambda: is_permitted)
    assert cpu_class(4).name == f"cpu-sapphirerapids-avx512_vnni{'_amx' * has_amx}-4t"


def test_code_never_crosses_to_a_machine_without_its_instructions():
    avx2, avx512 = parse_class("cpu-znver3-avx2-2t"), parse_class("cpu-cascadelake-avx512_vnni-4t")
    assert avx512.can_run(avx2)
    assert not avx2.can_run(avx512)
    assert not parse_class("cpu-skylake_avx512-avx512-4t").can_run(avx512)
    assert not parse_class("cuda-h100-sm90").can_run(INTERPRETER)
    assert [avx512.matches(selector) for selector in ("cpu", "avx512", "avx2", "cuda")] == [True, True, False, False]


def test_an_unknown_class_is_bad_input():
    with pytest.raises(InputError, match="unknown hardware 'h100'"):
        parse_class("h100")


def test_the_tightest_cgroup_limits_the_cores(tmp_path):
    (tmp_path / "pod" / "job").mkdir(parents=True)
    (tmp_path / "membership").write_text("0::/pod/job\n")
    (tmp_path / "pod" / "job" / "cpu.max").write_text("max 100000\n")
    assert cgroup_quota(tmp_path, tmp_path / "membership") is None
    (tmp_path / "pod" / "cpu.max").write_text("350000 100000\n")
    assert cgroup_quota(tmp_path, tmp_path / "membership") == 3


def test_affinity_limits_the_threads():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert cpu_class().threads == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.gpu
def test_the_probe_and_torch_agree_on_the_gpu():
    import torch

    assert visible_gpus()[0].hardware == cuda_class(torch.cuda.get_device_name(0), torch.cuda.get_device_capability(0))
