"""Takes the Python files of vLLM's and SGLang's Triton kernels out of their wheels, to run without the rest.

Both projects need gigabytes of compiled packages, and another PyTorch. `stand_ins` replaces what these files import.
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

RELEASES = ("vllm==0.36.0", "sglang==1.0.1")
_VLLM_MOE = "vllm/model_executor/layers/fused_moe"
_SGLANG_MOE = "sglang/srt/layers/moe/moe_runner/triton_utils"
FILES = {
    "vllm": [
        *(f"{_VLLM_MOE}/{name}.py" for name in ("__init__", "activation", "config", "fused_moe", "utils")),
        f"{_VLLM_MOE}/moe_align_block_size.py",
        "vllm/model_executor/layers/quantization/utils/fp8_utils.py",
        "vllm/model_executor/layers/quantization/utils/quant_utils.py",
        "vllm/model_executor/layers/quantization/utils/ocp_mx_utils.py",
        "vllm/envs.py",
        "vllm/utils/math_utils.py",
        "vllm/utils/platform_utils.py",
    ],
    "sglang": [
        *(f"{_SGLANG_MOE}/{name}.py" for name in ("__init__", "fused_moe", "fused_moe_triton_config")),
        "sglang/kernels/ops/moe/fused_moe_triton_kernels.py",
        "sglang/kernels/ops/gemm/fp8_kernel.py",
        "sglang/kernels/ops/quantization/fp8_utils.py",
        "sglang/kernels/numerics.py",
    ],
}


def unpack(to):
    """Downloads both wheels, and makes `to` a folder from which the projects can be imported beside `stand_ins`."""
    any_python = ("--python-version=3.12", "--platform=manylinux_2_28_x86_64", "--platform=manylinux_2_34_x86_64")
    with tempfile.TemporaryDirectory() as wheels:
        download = (sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", wheels)
        subprocess.run([*download, *any_python, *RELEASES], check=True)
        for project, files in FILES.items():
            with zipfile.ZipFile(next(Path(wheels).glob(f"{project}-*.whl"))) as wheel:
                shipped = [name for name in wheel.namelist() if name.startswith(f"{_VLLM_MOE}/configs/")]
                wheel.extractall(to, [*files, *shipped])
            (to / project / "__init__.py").write_text(f"import stand_ins.for_{project}\n")


if __name__ == "__main__":
    unpack(Path(sys.argv[1]))
