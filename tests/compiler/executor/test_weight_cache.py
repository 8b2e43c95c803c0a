"""Tests when the cache of prepared weights keeps an entry and when it drops one."""

import weakref

import pytest
import torch

from farm.compiler.executor import weights
from farm.compiler.executor.weights import WeightCache


def doubled(cache, weight):
    return cache.get([weight], lambda: weight * 2)


def test_a_change_to_an_inference_tensor_is_noticed():
    with torch.inference_mode():
        cache, weight = WeightCache(), torch.randn(40, 30).t()
        assert doubled(cache, weight) is doubled(cache, weight)
        assert torch.equal(doubled(cache, weight.add_(1)), weight * 2)


def test_a_quick_cache_samples_nothing(monkeypatch):
    monkeypatch.setattr(weights, "_sample", None)
    with torch.inference_mode():
        cache, weight = WeightCache(quick=True), torch.randn(40, 30)
        assert doubled(cache, weight) is doubled(cache, weight)


@pytest.mark.parametrize("quick", [False, True])
def test_a_freed_weight_takes_its_entry_with_it(quick):
    cache, weight = WeightCache(quick), torch.randn(8)
    original, copy = weakref.ref(weight.untyped_storage()), weakref.ref(doubled(cache, weight))
    assert copy() is not None
    del weight
    assert original() is None and copy() is None


@pytest.mark.parametrize("quick", [False, True])
def test_a_storage_that_is_given_other_memory_has_changed(quick):
    cache, weight = WeightCache(quick), torch.randn(8)
    doubled(cache, weight)
    weight.share_memory_().data.add_(1)
    assert torch.equal(doubled(cache, weight), weight * 2)


def test_views_of_one_storage_have_their_own_entries():
    cache, memory = WeightCache(), torch.randn(2, 4, 4)
    views = [memory[0], memory[0].t(), memory[1]]
    copies = [doubled(cache, view) for view in views]
    for view, copy in zip(views, copies, strict=True):
        assert doubled(cache, view) is copy and torch.equal(copy, view * 2)


def test_another_storage_at_the_same_address_is_another_weight():
    cache, array = WeightCache(), torch.randn(8).numpy()
    first = torch.from_numpy(array)
    doubled(cache, first)
    array += 1
    assert torch.equal(doubled(cache, torch.from_numpy(array)), first * 2)
