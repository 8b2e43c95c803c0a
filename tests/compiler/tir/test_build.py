"""Tests building a scheduled function."""

import torch

from farm.compiler.tir.build import BuiltFunction, Layout
from farm.compiler.tir.targets import target_for
from farm.hardware.cpu import cpu_class
from tests.support import tir_kernels


def test_a_kernel_can_take_its_temporaries_from_the_caller():
    scheduled, target = (tir_kernels.doubled().with_attr("global_symbol", "main"), {}), target_for(cpu_class(1))
    assert BuiltFunction.from_scheduled(scheduled, target).scratch == []
    built = BuiltFunction.from_scheduled(scheduled, target, takes_scratch=True)
    assert built.scratch == [Layout((16, 1024), torch.float32)]
    x, y, scratch = torch.randn(16, 1024), torch.zeros(16, 1024), torch.zeros(16, 1024)
    built.main(x, y, scratch)
    assert torch.equal(y, 2 * x) and torch.equal(scratch, y)
