"""Small quantised models, and a way to compile them that keeps their programs to look at."""

import torch
from torch import nn
from torchao.quantization import quantize_

from farm.compiler.executor.executor import Executor
from farm.compiler.graph.program import lower
from farm.compiler.tir.targets import runtime_threads
from farm.hardware.devices import device_class
from farm.runtime.backend.assembly import build_executor
from farm.runtime.backend.options import BackendOptions
from farm.tuners.model.loading import backend_with


def quantized(config, *layers):
    model = nn.Sequential(*layers).eval()
    quantize_(model, config, filter_fn=lambda layer, _: isinstance(layer, nn.Linear | nn.Embedding))
    return model


def with_programs(model, dynamic=False, builds=True):
    """Returns the model compiled without the backend's check, and the list that its programs are added to."""
    programs = []

    def build(traced):
        programs.append(program := lower(traced.module, traced.weights))
        assert not program.unsupported
        if not builds:
            return Executor(program, {}, runtime_threads(), False)
        hardware = device_class(program.graph.device, runtime_threads)
        return build_executor(program, {}, hardware, BackendOptions(strict=True))

    return torch.compile(model, backend=backend_with(build), dynamic=dynamic, fullgraph=True), programs


def names_in(program):
    return [[node.name for node in kernel.nodes] for kernel in program.kernels]
