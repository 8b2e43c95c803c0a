"""Build one executable for a range of sizes, and run it at sizes that the build has not checked."""

import itertools
from pathlib import Path

import pytest
import torch
import tvm
from torch import nn
from tvm import relax

from farm.cli.build import build as build_command
from farm.compiler.templates.product_loops import ProductWriter
from farm.errors import FarmError, InputError, MissError
from farm.hardware.classes import cuda_class
from farm.hardware.cpu import cpu_class
from farm.hardware.devices import device_class
from farm.results.executable.building import BuildOptions, build_model
from farm.runtime.folder import PulledSection, PulledWinner, write_folder
from farm.tuners.model.loading import load_model, outputs_of
from farm.tuners.model.tuner import TUNER as MODEL_TUNER
from farm.tuners.protocol import Request, Site

pytestmark = pytest.mark.usefixtures("inference")


class Calls(nn.Module):
    """Stands for a function, whose first argument is a layer."""

    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, *inputs):
        return self.function(self.layer, *inputs)


SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}


def encoder(batch, length):
    transformers = pytest.importorskip("transformers")
    bert = transformers.BertModel(transformers.BertConfig(**SMALL, max_position_embeddings=20))
    mask = (torch.arange(length) <= torch.randint(length, (batch, 1))).long()
    return Calls(lambda m, *x: m(*x).last_hidden_state, bert), (torch.randint(50, (batch, length)), mask)


def decoder(length, batch=1):
    transformers = pytest.importorskip("transformers")
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, num_key_value_heads=2))
    return Calls(lambda m, ids: m(ids, use_cache=False).logits, llama), (torch.randint(50, (batch, length)),)


def images(batch):
    layers = nn.Conv2d(48, 48, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(768, 5)
    return nn.Sequential(*layers), (torch.randn(batch, 48, 8, 8),)


def signal(length):
    return nn.Conv1d(3, 4, 3, padding=1, stride=2), (torch.randn(2, 3, length),)


def products(rows, depth):
    return Calls(lambda _, a, b: (a @ b, a[: len(a) // 2 + 1].sum(0))), (
        torch.randn(rows, depth),
        torch.randn(depth, 2 * rows + 1),
    )


def branches(length):
    def forward(layer, x, unread):
        return layer(x) * (5 if len(x) == 1 else 3 if len(unread) == 14 else 2 if len(x) > 20 else 1)

    return Calls(forward, nn.Linear(8, 8, bias=False)), (torch.randn(length, 8), torch.zeros(length))


def lookups(rows, count):
    return Calls(lambda _, x, ids: x[ids[1:]]), (torch.randn(rows, 4), torch.zeros(count, dtype=torch.int64))


def running_sums(rows, columns=5):
    def forward(_, x):
        return x.cumsum(0), x.T[1:].cumsum(-1), (x.T > 0).cumsum(0), x.half().cumsum(1, dtype=torch.float32)

    return Calls(forward), (torch.randn(rows, columns),)


def attention(length):
    forward = nn.functional.scaled_dot_product_attention
    return Calls(lambda m, x: forward(m(x), x, x, is_causal=True), nn.Linear(8, 8)), (torch.randn(1, 2, length, 8),)


def unfit(length, kind, unused=0):
    x = torch.randn(length)
    return {
        "parity": (Calls(lambda _, x: x * 2 if len(x) % 2 else x + 1), (x,)),
        "sort": (Calls(lambda _, x: x.sort()[0]), (x,)),
        "power": (Calls(lambda _, x: x ** len(x)), (x,)),
        "number": (Calls(lambda _, x, n: x * n), (x, length)),
        "square": (nn.ReLU(), (torch.randn(length**2),)),
        "weight": (nn.Linear(length, 2), (x,)),
        "wrong": (Calls(lambda _, x: x * (3 if len(x) == 99 and torch.compiler.is_compiling() else 2)), (x,)),
        "plain": (nn.Tanh(), (x,)),
    }[kind]


@pytest.fixture
def build(tmp_path):
    def run(name, ranges, hardware=cpu_class(1), out="model.so", **choices):  # noqa: B008
        folder = write_folder(tmp_path / "pulled", [PulledSection(hardware, "metaschedule", {}, [])])
        return build_model(f"{__file__}:{name}", folder.path, tmp_path / out, BuildOptions(ranges=ranges, **choices))

    return run


def parameters_of(built):
    saved = tvm.runtime.load_param_dict_from_file(str(built.files[1])) if built.files[1:] else {}
    return [saved[str(n)] for n in range(len(saved))]


def main_of(built, device=tvm.cpu()):  # noqa: B008
    main = relax.VirtualMachine(tvm.runtime.load_module(str(built.files[0])), device)["main"]
    parameters = parameters_of(built)

    def run(*inputs):
        results = main(*(tvm.runtime.tensor(x.numpy(), device) for x in inputs), *parameters)
        results = [results] if isinstance(results, tvm.runtime.Tensor) else results
        return [torch.from_numpy(x.numpy()) for x in results]

    return run


def assert_right_at_every_size(main, name, ranges, tolerance=1e-4):
    for values in itertools.product(*(range(low, high + 1) for low, high in ranges.values())):
        model = load_model(Path(), f"{__file__}:{name}", dict(zip(ranges, values, strict=True)), "cpu")
        torch.testing.assert_close(main(*model.inputs), outputs_of(model, model.module), rtol=tolerance, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranges"),
    [
        ("encoder", {"batch": (1, 3), "length": (1, 20)}),
        ("decoder", {"length": (1, 20)}),
        ("images", {"batch": (1, 6)}),
        ("branches", {"length": (1, 30)}),
    ],
)
def test_one_copy_of_the_weights_serves_every_size(build, name, ranges):
    built = build(name, ranges, embeds_parameters=False)
    assert_right_at_every_size(main_of(built), name, ranges)
    # Packing reorders a weight and may repeat its last column, but one of its values is in no other parameter.
    packed = [torch.from_numpy(x.numpy()) for x in parameters_of(built)]
    module = load_model(Path(), f"{__file__}:{name}", dict.fromkeys(ranges, 1), "cpu").module
    weights = [x for key, x in module.named_parameters() if x.dim() > 1 and "pooler" not in key]
    assert all(sum(bool((x == weight.max()).any()) for x in packed) == 1 for weight in weights)
    assert not any(x.numel() > 2 * max(map(torch.numel, weights)) for x in packed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranges", "choices"),
    [
        ("products", {"rows": (2, 9), "depth": (1, 4)}, {"exec_mode": "compiled", "relax_pipeline": "zero"}),
        ("running_sums", {"rows": (1, 6)}, {}),
        ("running_sums", {"rows": (3, 3)}, {}),
        ("signal", {"length": (4, 12)}, {"relax_pipeline": "target", "tir_pipeline": "s_tir"}),
    ],
)
def test_kernels_without_a_template_take_any_size(build, name, ranges, choices):
    assert_right_at_every_size(main_of(build(name, ranges, **choices)), name, ranges)


def two_layers(batch, length):
    layers = nn.Linear(24, 40), nn.ReLU(), nn.Linear(40, 24)
    return Calls(lambda m, unread, y, x: m(x) + y, nn.Sequential(*layers)), (
        torch.zeros(batch),
        torch.randn(length, 1),
        torch.randn(batch, length, 24),
    )


@pytest.mark.slow
def test_a_tuned_range_is_a_hit_and_runs_each_of_its_tilings(tmp_path, monkeypatch):
    hardware, place, ranges = cpu_class(1), f"{__file__}:two_layers", {"batch": (1, 3), "length": (1, 12)}
    spec = {"model": place, "range": {"fixed": {}, "bounds": ranges, "listed": []}}
    winners = []
    for task in MODEL_TUNER.discover(Request("two_layers", {}, spec), Site(hardware, Path(), tmp_path)):
        most = task.workload["definition"].get("rows", [0, 0])[1]
        change = {"rows": 2 if most <= 16 else 3} if most else {}
        winners.append(PulledWinner(task.workload, task.stock[0] | change, 1))
    section = PulledSection(hardware, task.workload["tuner"], MODEL_TUNER.toolchain(hardware), winners)
    folder, heights = write_folder(tmp_path / "pulled", [section]).path, set()

    def watched(kernel, matrices, micro, tiling):
        heights.add(tiling.rows)
        return ProductWriter(kernel, matrices, micro, tiling)

    monkeypatch.setattr("farm.compiler.templates.product.ProductWriter", watched)
    options = BuildOptions(ranges=ranges, strict=True, embeds_parameters=False)
    built = build_model(place, folder, tmp_path / "model.so", options)
    assert (built.misses, heights, len(parameters_of(built))) == (None, {2, 3}, 4)
    assert_right_at_every_size(main_of(built), "two_layers", ranges)
    wider = BuildOptions(ranges={"batch": (2, 3), "length": (2, 13)}, strict=True)
    with pytest.raises(MissError, match=r"no tuned range holds {'batch': 2, 'length': 13}"):
        build_model(place, folder, tmp_path / "wider.so", wider)


def test_wrong_sizes_raise(build):
    main = main_of(build("products", {"rows": (4, 9), "depth": (2, 4)}))
    for a, b, message in [
        ((10, 3), (3, 21), "rows is out of range: it should be from 4 to 9"),
        ((3, 3), (3, 7), "rows is out of range"),
        ((4, 0), (0, 9), "depth is out of range"),
        ((4, 3), (2, 9), "disagree: axis 0 of input 1 should be depth, as axis 1 of input 0 is depth"),
        ((4, 3), (3, 8), r"disagree: axis 1 of input 1 should be 2\*rows \+ 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            main(torch.ones(a), torch.ones(b))


def test_an_index_is_checked_against_the_size_of_its_call(build):
    main = main_of(build("lookups", {"rows": (2, 9), "count": (3, 6)}))
    for rows, count in [(2, 6), (7, 3), (9, 5)]:
        x = torch.randn(rows, 4)
        for index in (-rows, rows - 1):
            ids = torch.tensor([99] + [index] * (count - 1))
            torch.testing.assert_close(main(x, ids), [x[ids[1:]]])
        for index in (-rows - 1, rows):
            with pytest.raises(IndexError, match="out of range"):
                main(x, torch.tensor([0] * (count - 1) + [index]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranges"),
    [("attention", {"length": (1, 9)}), ("running_sums", {"rows": (2, 9)}), ("images", {"batch": (1, 3)})],
)
def test_a_range_builds_for_an_absent_gpu(build, name, ranges):
    built = build(name, ranges, cuda_class("A100", (8, 0)), out="model.tar")
    assert built.files[0].stat().st_size


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "ranges"),
    [
        ("encoder", {"batch": (1, 3), "length": (1, 20)}),
        ("decoder", {"length": (1, 20)}),
        ("images", {"batch": (1, 6)}),
    ],
)
def test_a_range_runs_on_a_gpu(build, name, ranges):
    assert_right_at_every_size(main_of(build(name, ranges, device_class("cuda")), tvm.cuda()), name, ranges, 1e-2)


@pytest.mark.parametrize(
    ("kind", "choices", "error", "message"),
    [
        ("parity", {}, InputError, "depends on whether .*length.*too many parts"),
        ("sort", {}, InputError, "cannot import aten.sort"),
        ("power", {}, InputError, "aten.pow.* has no TVM form for a range"),
        ("number", {}, InputError, "no tensor changes"),
        ("square", {}, InputError, "axis 0 of input 0 should be"),
        ("weight", {}, InputError, "weight changes its shape"),
        ("wrong", {}, FarmError, "disagrees with PyTorch at {'length': 99}"),
        ("plain", {"strict": True}, MissError, "tanh"),
        ("plain", {"ranges": {"length": (2, 9), "unused": (1, 2)}}, InputError, "depends on unused"),
        ("plain", {"ranges": {"kind": (2, 9)}}, InputError, "both a --shape and a --range"),
    ],
)
def test_what_cannot_be_built_writes_nothing(build, tmp_path, kind, choices, error, message):
    with pytest.raises(error, match=message):
        build("unfit", **{"ranges": {"length": (2, 200)}, "shape": {"kind": kind}} | choices)
    assert not list(tmp_path.glob("*model*"))


@pytest.mark.parametrize("ranges", [["n"], ["n=4"], ["n=-1:4"], ["n=1:2.5"], ["n=5:4"], ["n=1:2", "n=1:3"]])
def test_a_malformed_range_is_refused(ranges):
    with pytest.raises(InputError, match="--range"):
        build_command("m.py:f", Path("pulled"), Path("m.so"), ranges=ranges)
