"""Computes the checksums of many storages on a GPU in one launch, so that the host waits for it only once."""

from collections.abc import Sequence
from functools import cache

import torch
from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from farm.compiler.executor.code_cache import cached_function, machine_key
from farm.compiler.executor.memory import storage_address
from farm.compiler.templates.streaming.launch import on_grid
from farm.compiler.tir.build import BuiltFunction
from farm.compiler.tir.targets import target_for
from farm.hardware.classes import HardwareClass
from farm.hardware.devices import device_class

# Each 32-bit word is mixed with its position in a way that can be undone, so a change to one word always shows. So is
# each byte that lies outside the aligned groups of four words.
_SOURCE = """
__forceinline__ __device__ unsigned long long farm_mixed(unsigned word, unsigned long long position) {
  unsigned long long x = (position * 0x9E3779B97F4A7C15ull + word) * 0xD1342543DE82EF95ull;
  return (x ^ x >> 32) * 0xAF251AF3B0F025B5ull;
}
__forceinline__ __device__ void farm_add_checksum(const void* table, void* sums, int block, int thread, int blocks,
                                                  int threads) {
  const long long* row = (const long long*)table + 2 * (block / blocks);
  const unsigned char* bytes = (const unsigned char*)row[0];
  long long size = row[1], head = -row[0] & 15, first = block % blocks * threads + thread;
  head = head < size ? head : size;
  long long groups = (size - head) / 16;
  unsigned long long sum = 0;
  #pragma unroll 4
  for (long long n = first; n < groups; n += blocks * threads) {
    uint4 words = ((const uint4*)(bytes + head))[n];
    sum += farm_mixed(words.x, 4 * n) + farm_mixed(words.y, 4 * n + 1);
    sum += farm_mixed(words.z, 4 * n + 2) + farm_mixed(words.w, 4 * n + 3);
  }
  if (first < size - 16 * groups) sum += farm_mixed(bytes[first < head ? first : first + 16 * groups], ~first);
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(0xffffffff, sum, distance);
  if (thread % 32 == 0 && sum) atomicAdd((unsigned long long*)sums + block / blocks, sum);
}
"""


def gpu_checksums(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Returns a 64-bit checksum of each tensor's whole storage. They must be on one GPU."""
    device = tensors[0].device
    spans = [(storage_address(x), x.untyped_storage().nbytes()) for x in tensors]
    with torch.cuda.device(device):
        sums = torch.zeros(len(spans), dtype=torch.int64, device=device)
        _kernel(device_class(device)).main(len(spans), torch.tensor(spans, dtype=torch.int64, device=device), sums)
    return sums.tolist()


def checksum_function(blocks: int = 64, threads: int = 256) -> tirx.PrimFunc:
    """Returns the function that takes a count, the address and the size of so many storages, and their zeroed sums.

    Each storage gets so many blocks of so many threads.
    """
    count, block, thread = (tirx.Var(name, "int32") for name in ("count", "block", "thread"))
    table, sums = tirx.decl_buffer((count, 2), "int64", "table"), tirx.decl_buffer((count,), "int64", "sums")
    pointers = tirx.address_of(table[0, 0]), tirx.address_of(sums[0])
    call = cuda_func_call("farm_add_checksum", *pointers, block, thread, blocks, threads, source_code=_SOURCE)
    body = on_grid(block, count * blocks, thread, threads, tirx.Evaluate(call))
    return tirx.PrimFunc([count, table, sums], body).with_attrs({"global_symbol": "main", "s_tir": True})


@cache
def _kernel(hardware: HardwareClass) -> BuiltFunction:
    target = target_for(hardware)
    key = ["checksums", machine_key(hardware, target)]
    return cached_function(key, lambda: BuiltFunction.from_scheduled((checksum_function(), {}), target))
