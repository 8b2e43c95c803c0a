"""Times each pinned kernel where it runs in a compiled model, on the data and the cache that it finds there."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from farm.runtime.inductor.adapter.pinning import KEY_FIELD

_DELAY_CYCLES = 300_000  # enough for the host to queue a kernel and its two events


def kernel_microseconds(call: Callable[[], object]) -> dict[str, float]:
    """Makes a call, and returns the time that each pinned kernel took in all of its launches, by its key."""
    stock, launches = CachingAutotuner.run, []

    def run(kernel: Any, *arguments: Any, **keywords: Any) -> Any:
        if KEY_FIELD not in kernel.inductor_meta:
            return stock(kernel, *arguments, **keywords)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(_DELAY_CYCLES)  # or the events would measure the host's launch latency
        start.record()
        result = stock(kernel, *arguments, **keywords)
        end.record()
        launches.append((kernel.inductor_meta[KEY_FIELD], start, end))
        return result

    with mock.patch.object(CachingAutotuner, "run", run):
        call()
    torch.cuda.synchronize()
    times: dict[str, float] = defaultdict(float)
    for key, start, end in launches:
        times[key] += start.elapsed_time(end) * 1000
    return times
