"""An H100 that is not there: Inductor lowers fake CUDA tensors, and Triton compiles for it. Nothing can launch.

It changes torch for good, so it belongs in a process of its own.
"""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
)


def pretend():
    """Returns the list that gets each compiled Triton kernel."""
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor.fx_passes import fuse_attention, misc_patterns
    from torch._inductor.runtime import triton_helpers
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from torch._subclasses import fake_tensor

    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": H100,
        "get_device_name": H100.name,
        "get_device_capability": (9, 0),
        "is_bf16_supported": True,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "set_rng_state": None,
        "set_device": None,
        "synchronize": None,
        "_lazy_init": None,
        "_exchange_device": -1,
        "_maybe_exchange_device": -1,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        if hasattr(CudaInterface, name):
            setattr(CudaInterface, name, staticmethod(getattr(torch.cuda, name)))
    fake_tensor.init_gpu_context = lambda device: None
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._cuda_getCurrentRawStream = lambda device: 0
    fuse_attention._sfdp_init = lambda *_: None  # its example patterns make real tensors
    misc_patterns._misc_patterns_init = lambda *_: None
    target = GPUTarget("cuda", 90, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)
    triton_helpers.set_driver_to_gpu = lambda: None
    compiled = []

    def compile_only(self, *_, **__):
        self._precompile_worker()
        compiled.extend(result.kernel for result in self.compile_results)

    CachingAutotuner.precompile = compile_only
    torch._inductor.config.use_static_cuda_launcher = False
    return compiled
