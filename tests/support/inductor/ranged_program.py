"""A program that calls a model at every size of its range under a strict folder, and prints what came of it as JSON."""

import json
import re
import sys

import ranged_models
import torch
from torch._inductor.utils import run_and_get_code

import farm


def serve(device, dynamic, lengths):
    torch.compiler.reset()
    module = ranged_models.layer(1)[0].to(device)
    compiled = torch.compile(module, dynamic=dynamic)

    def call_all():
        for length in lengths:
            x = torch.randn(length, 12, device=device)
            torch.testing.assert_close(compiled(x), module(x))

    try:
        _, sources = run_and_get_code(call_all)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return [bool(re.search(r"\bs\d+ = ", source)) for source in sources]  # whether each graph is dynamic


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    farm.apply("winners", on_miss="error")
    print(json.dumps([serve(sys.argv[1], *step) for step in json.loads(sys.argv[2])]))
