"""Tests when the cache of prepared weights keeps an entry and when it drops one, under each way of seeing a change."""

import copy
import io
import os
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from farm.compiler.executor import changes, flags, pages, replays, survey, tensor_fields
from farm.compiler.executor.gpu_checksums import checksum_function
from farm.compiler.executor.memory import borrowed
from farm.compiler.executor.weights import WeightCache
from farm.compiler.tir.openmp import share_torch_threads
from farm.compiler.tir.targets import target_for
from tests.compiler.schedules.emulator import Emulator
from tests.support.emulated_gpu import H100

SIZE = 40_003  # many pages, and a part of one


@pytest.fixture(params=["protection", "flags", "checksums"])
def system(request, monkeypatch):
    """Stands for a recent Linux, a container that forbids userfaultfd, or a system and a PyTorch that tell nothing."""
    if request.param == "protection" and not pages.can_protect():
        pytest.skip("this system does not allow userfaultfd")
    if request.param != "protection":
        monkeypatch.setattr(pages, "can_protect", lambda: False)
    if request.param == "checksums":
        monkeypatch.setattr(pages, "can_see_copies", lambda: False)
        monkeypatch.setattr(flags, "can_flag", flags.can_flag.__wrapped__)
        monkeypatch.setattr(tensor_fields, "_checked_reader", lambda: None)
        monkeypatch.delattr(torch._C, "_is_cow_tensor")
        monkeypatch.delattr(torch._C, "_construct_storage_from_data_pointer")
    return request.param


def from_file(folder, shared=False):
    np.random.default_rng(0).random(SIZE + 5, np.float32).tofile(folder / "weights")
    storage = torch.UntypedStorage.from_file(str(folder / "weights"), shared, 4 * (SIZE + 5))
    return torch.empty(0).set_(storage[20:])  # as safetensors does


def in_inference_mode():
    with torch.inference_mode():
        return torch.randn(SIZE)


MEMORIES = {
    "small": lambda _: torch.randn(50),
    "torch": lambda _: torch.randn(SIZE),
    "inference": lambda _: in_inference_mode(),
    "numpy": lambda _: torch.from_numpy(np.random.default_rng(0).random(SIZE, np.float32)),
    "file": from_file,
    "shared": lambda _: torch.randn(SIZE).share_memory_(),
}


def doubled(cache, weight):
    return cache.get([weight], lambda: borrowed(weight) * 2)


def assert_current(cache, weight):
    """Checks the cached value for enough calls that every detector comes to rest, and that it is then kept."""
    values = [doubled(cache, weight) for _ in range(4)]
    for value in values:
        torch.testing.assert_close(value, weight * 2, rtol=0, atol=0, equal_nan=True)
    assert all(value is values[0] for value in values)


def read_from_a_pipe(weight):
    reader, writer = os.pipe()
    os.write(writer, np.float32(77).tobytes())
    assert os.readv(reader, [weight.numpy()[len(weight) // 3 :][:1]]) == 4
    os.close(reader), os.close(writer)


@pytest.mark.parametrize("memory", MEMORIES)
def test_every_write_is_noticed(system, memory, tmp_path):
    cache, weight = WeightCache(), MEMORIES[memory](tmp_path)
    middle, address = len(weight) // 2, weight.data_ptr()
    for write in (
        lambda: None,
        lambda: weight.data[middle].add_(1),
        lambda: weight.data[middle].add_(1),
        lambda: weight.data[0].add_(1),
        lambda: weight.data[-1].add_(1),
        lambda: weight.data.add_(1),
        lambda: weight.data[middle : middle + 4 : 2].neg_(),
        lambda: weight.data.copy_(weight.roll(2)),
        lambda: weight.data[0].fill_(torch.nan),
        lambda: weight.numpy().__setitem__(middle, 5),
        lambda: read_from_a_pipe(weight),
    ):
        with torch.inference_mode(memory == "inference"):
            write()
        assert_current(cache, weight)
    assert weight.data_ptr() == address


def test_a_write_to_any_of_many_weights_is_noticed_and_by_each_cache(system, tmp_path):
    share_torch_threads(2)
    kinds = [MEMORIES[name](tmp_path) for name in ("small", "torch", "numpy", "file", "shared")]
    weights, caches = [*kinds, *(torch.randn(n) for n in range(1, 40))], [WeightCache(), WeightCache()]

    def assert_all_current():
        for cache in caches:
            values = [cache.get(weights, lambda: torch.cat(list(map(borrowed, weights)))) for _ in range(4)]
            assert torch.equal(values[0], torch.cat(weights)) and all(value is values[0] for value in values)

    assert_all_current()
    with (tmp_path / "weights").open("r+b") as file:
        file.seek(80_000)
        file.write(bytes(8))
    os.utime(tmp_path / "weights", (0, 0))
    assert_all_current()
    for weight in (*kinds, *weights[-2:], weights[len(kinds)]):
        for place in (0, len(weight) // 2, -1, -1):
            weight.data[place] += 1
            assert_all_current()


def test_any_of_many_weights_may_be_moved_or_freed(system):
    share_torch_threads(2)
    weights, cache = (
        [in_inference_mode(), *(torch.randn(8)[:4] for _ in range(20))],
        WeightCache(),
    )
    last, memory = weights[-1], torch.randn(8)

    def joined():
        return cache.get(weights, lambda: torch.cat(list(map(borrowed, weights))))

    for move in (
        lambda: None,
        *[lambda: setattr(last, "data", torch.randn(4))] * 3,  # which reuses an address
        lambda: last.untyped_storage().resize_(0).resize_(64).fill_(1),
        lambda: last.share_memory_().data.add_(1),
        lambda: setattr(last, "data", memory[:4]),
        lambda: setattr(last, "data", memory[4:]),
        lambda: torch.utils.swap_tensors(last, torch.randn(4)),
        lambda: weights.insert(1, weights.pop()),
    ):
        move()
        values = [joined() for _ in range(4)]
        assert torch.equal(values[0], torch.cat(weights)) and all(value is values[0] for value in values)
    prepared = weakref.ref(values[0])
    del values, weights[5]
    assert prepared() is None


@pytest.mark.parametrize("rank", [2, 5, 6])
def test_any_of_many_weights_may_get_another_layout(system, rank):
    cache, weights = WeightCache(), [torch.randn([2] * rank) for _ in range(20)]
    last = weights[-1]
    for view in (last.data, last.data.mT, last.data[:1], last.data[:1].expand_as(last), last.data.view(torch.int32)):
        last.data = view
        torch.testing.assert_close(cache.get(weights, last.clone), view)


def test_this_pytorchs_tensors_are_read_natively_and_those_of_an_unknown_one_are_not(monkeypatch):
    weights = [torch.zeros(4) for _ in range(20)]
    places, states = tensor_fields.places_and_states(weights)
    assert tensor_fields.reads_natively(weights) and tensor_fields.places_and_states(weights) == (places, states)
    torch.autograd.graph.increment_version(weights[7])
    now = tensor_fields.places_and_states(weights)
    assert now[0] == places and now[1] != states

    torch.set_default_dtype(torch.bfloat16)
    try:
        assert tensor_fields._checked_reader.__wrapped__() is not None
    finally:
        torch.set_default_dtype(torch.float32)
    found = tensor_fields._offsets_in
    monkeypatch.setattr(tensor_fields, "_offsets_in", lambda *trials: found(*trials)._replace(size=0))
    assert tensor_fields._checked_reader.__wrapped__() is None
    monkeypatch.setattr(tensor_fields, "_offsets_in", found)
    monkeypatch.setattr(tensor_fields, "storage_address", lambda _: 12345)  # which no field holds
    assert tensor_fields._checked_reader.__wrapped__() is None


@pytest.mark.parametrize("export", ["numpy before", "numpy after", "dlpack after"])
def test_an_array_that_is_kept_stays_an_alias_and_is_watched(system, export):
    cache, weight = WeightCache(), torch.randn(SIZE)
    if export.endswith("after"):
        doubled(cache, weight)
    array = weight.numpy() if export.startswith("numpy") else np.from_dlpack(weight)
    for value in range(3):
        assert_current(cache, weight)
        array[SIZE // 2] = value
        assert weight[SIZE // 2] == value
    assert_current(cache, weight)


@pytest.mark.parametrize("shared", [False, True])
def test_a_write_to_a_mapped_file_is_noticed(system, shared, tmp_path):
    cache, weight = WeightCache(), from_file(tmp_path, shared)
    os.utime(tmp_path / "weights", (0, 0))
    assert_current(cache, weight)
    with (tmp_path / "weights").open("r+b") as file:
        file.seek(80_000)
        file.write(bytes(8))
    assert weight[19_995] == 0
    assert_current(cache, weight)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_keeps_the_entries_and_its_writes_are_noticed(system):
    cache, private, shared = WeightCache(), torch.randn(SIZE // 4), torch.randn(SIZE // 4).share_memory_()
    before = [doubled(cache, weight) for weight in (private, shared)]
    if not (child := os.fork()):
        is_right = False
        try:
            is_kept = doubled(cache, private) is before[0]
            private.data[5000] = shared.data[5000] = 3
            is_right = is_kept and doubled(cache, private)[5000] == 6
        finally:
            os._exit(not is_right)
    assert os.waitpid(child, 0)[1] == 0
    assert doubled(cache, private) is before[0] and doubled(cache, shared)[5000] == 6


@pytest.mark.parametrize("memory", ["torch", "inference", "file"])
def test_an_unchanged_weight_is_not_read_where_that_can_be_avoided(system, memory, tmp_path, monkeypatch):
    if system == "checksums" or not pages.can_see_copies():
        pytest.skip("it cannot be avoided")
    monkeypatch.setattr(changes, "checksum", None)
    assert_current(WeightCache(), MEMORIES[memory](tmp_path))


def test_copies_of_a_watched_weight_are_plain_tensors_and_checksums_end_after_them(system, monkeypatch):
    cache, weight, saved = WeightCache(), torch.nn.Parameter(torch.randn(SIZE), requires_grad=False), io.BytesIO()
    doubled(cache, weight)
    torch.save(weight, saved)
    copies = [copy.deepcopy(weight), pickle.loads(pickle.dumps(weight)), torch.load(io.BytesIO(saved.getvalue()))]
    weight.data.add_(1)
    assert all(torch.equal(each + 1, weight) for each in copies)
    assert_current(cache, weight)
    if system != "checksums":
        monkeypatch.setattr(changes, "checksum", None)
        assert_current(cache, weight)


def test_one_cache_hides_no_change_from_another(system):
    array = np.zeros(SIZE, np.float32)
    tied = torch.zeros(SIZE)
    weights = [torch.from_numpy(array), torch.from_numpy(array[10:]), tied, tied[1:]]
    caches = [WeightCache() for _ in weights]
    for value in (0, 1, 1, 1, 2):
        if array[SIZE // 2] != value:
            array[SIZE // 2] = tied.data[SIZE // 2] = value
        assert [doubled(cache, weight).sum() for cache, weight in zip(caches, weights, strict=True)] == [2 * value] * 4


def test_a_write_during_other_threads_calls_is_noticed_after_it(system):
    cache, weight = WeightCache(), torch.zeros(SIZE)
    with ThreadPoolExecutor(2) as pool:
        for _ in range(10):
            calls = [pool.submit(doubled, cache, weight) for _ in range(4)]
            weight.add_(1)
            assert torch.equal(doubled(cache, weight), weight * 2)
            for call in calls:
                call.result()


def test_a_freed_weight_takes_its_entry_with_it(system):
    cache, weight = WeightCache(), torch.randn(SIZE)
    original, prepared = weakref.ref(weight.untyped_storage()), weakref.ref(doubled(cache, weight))
    assert prepared() is not None
    del weight
    assert original() is None and prepared() is None


def test_a_storage_that_is_given_other_memory_has_changed(system):
    cache, weight = WeightCache(), torch.randn(SIZE)
    for size in (4 * SIZE, 4 * SIZE, 8 * SIZE):  # as offloading does
        assert_current(cache, weight)
        weight.untyped_storage().resize_(0)
        weight.untyped_storage().resize_(size)
        weight.data.normal_()
    assert_current(cache, weight)
    weight.share_memory_().data.add_(1)
    assert_current(cache, weight)


@pytest.mark.parametrize(
    "enlarge",
    [
        lambda weight: weight.resize_(2 * SIZE),
        lambda weight: weight.data.resize_(2 * SIZE),
        lambda weight: weight.resize_as_(torch.empty(2 * SIZE)),
        lambda weight: torch.ones(2 * SIZE, out=weight.resize_(0)),
    ],
)
def test_a_weight_can_be_written_after_it_is_enlarged(system, enlarge):
    cache, weight = WeightCache(), torch.randn(SIZE)
    assert_current(cache, weight)
    enlarge(weight)
    weight.data.fill_(3)
    assert_current(cache, weight)


@pytest.mark.filterwarnings("error::UserWarning")
def test_other_tensors_are_resized_as_usual_once_a_weight_is_flagged():
    flags.set_flag(torch.zeros(SIZE))
    with torch._subclasses.FakeTensorMode():
        assert torch.empty(2).resize_(2, 3).shape == (2, 3)
    assert torch.empty(2, device="meta").resize_(5).shape == (5,)
    assert torch.eye(2).to_sparse().resize_as_(torch.eye(3).to_sparse()).shape == (3, 3)
    grown = torch.compile(lambda x: (x + 1).resize_(6).fill_(2) * 2, backend="eager")
    assert grown(torch.ones(2)).tolist() == [4] * 6


def test_an_operator_that_writes_through_a_read_only_pointer_can_be_made_to_clear_the_flag():
    """It stands for CUDA's fused optimisers."""
    library, weights = torch.library.Library("farm_test", "DEF"), [torch.zeros(4), torch.zeros(4)]
    library.define("add_(Tensor(a!)[] sums, Tensor terms, *, float alpha) -> ()")
    library.impl(
        "add_", lambda sums, terms, alpha: [borrowed(x).add_(terms, alpha=alpha) for x in sums] and None, "CPU"
    )
    add, terms = torch.ops.farm_test.add_.default, torch.ones(4)
    for tensor in (*weights, terms):
        flags.set_flag(tensor)
    add(weights, terms, alpha=2)
    assert all(map(flags.is_flagged, weights))
    flags.clear_flags_before([add._schema], library, "CPU")
    add(weights, terms, alpha=3)
    assert list(map(flags.is_flagged, [*weights, terms])) == [False, False, True] and weights[1].tolist() == [5] * 4
    assert {"aten::_fused_adamw_", "aten::_foreach_copy_"} <= {schema.name for schema in flags.list_writers()}


def test_views_of_one_storage_have_their_own_entries():
    cache, memory = WeightCache(), torch.randn(2, 4, 4)
    views = [memory[0], memory[0].t(), memory[1], memory[0, :2], memory[0].view(torch.int32)]
    copies = [doubled(cache, view) for view in views]
    for view, prepared in zip(views, copies, strict=True):
        assert doubled(cache, view) is prepared and torch.equal(prepared, view * 2)


def test_a_gpus_checksum_shows_any_byte_and_an_exchange_at_any_alignment(tmp_path):
    memory = np.random.default_rng(0).integers(256, size=37, dtype=np.uint8)
    variants = [memory, np.concatenate([memory[:20], memory[24:28], memory[20:24], memory[28:]])]
    variants += [memory ^ (np.arange(37) == byte).astype(np.uint8) << byte % 8 for byte in range(37)]
    rows = torch.zeros(len(variants) + 1, 64, dtype=torch.uint8).numpy()
    rows[:, 5:42] = [*variants, memory]
    rows[-1, [4, 42]] = 1  # which lie outside
    table = np.array([(row.ctypes.data + 5, 37) for row in rows])
    emulator = Emulator(checksum_function(2, 32), target_for(H100), tmp_path)
    _, sums = next(emulator.run([table, np.zeros(len(rows), np.int64)], [len(rows)]))
    assert len(set(sums)) == len(variants) and sums[0] == sums[-1]


def test_a_replayed_cuda_graph_may_write_to_a_flagged_weight(monkeypatch):
    monkeypatch.setattr(pages, "can_protect", lambda: False)
    cache, weight = WeightCache(), torch.randn(SIZE)
    unseen, replay = borrowed(weight), replays._counted(lambda graph: graph())
    for graph in (lambda: None, lambda: unseen[7].add_(1), lambda: None, unseen.neg_):
        assert_current(cache, weight)
        replay(graph)
    assert_current(cache, weight)
    monkeypatch.setattr(changes, "checksum", None)
    replays.exempt(ours := lambda: None)
    replay(ours)
    assert_current(cache, weight)


@pytest.mark.gpu
def test_writes_on_a_gpu_are_noticed_without_waiting_for_it_in_between(monkeypatch):
    cache, weight = WeightCache(), torch.randn(SIZE, device="cuda")
    weight.grad = torch.randn_like(weight)
    for write in (
        lambda: None,
        lambda: weight.data[7].add_(1),
        lambda: weight.data.neg_(),
        lambda: torch._foreach_lerp_([weight.data], [weight.grad], 0.5),  # as a moving average is kept
        lambda: torch._foreach_copy_([weight.data], [weight.grad]),
        torch.optim.AdamW([weight], fused=True).step,
    ):
        write()
        assert_current(cache, weight)
    monkeypatch.setattr(changes, "checksum", None)
    monkeypatch.setattr(survey, "gpu_checksums", None)
    assert_current(cache, weight)
