from types import SimpleNamespace

import pytest
import torch

from farm.errors import MissWarning
from farm.hardware.cpu import cpu_class
from farm.runtime.folder import PulledWinner
from farm.runtime.inductor import serving, toolchain
from farm.runtime.inductor.adapter import failures
from farm.runtime.inductor.adapter.compiling import StopCompilation, compile_with
from farm.runtime.inductor.attention import Attention
from farm.runtime.inductor.gemms import Gemm
from farm.runtime.inductor.graphs import graph_key
from farm.runtime.inductor.recipes import OPTIONS, Recipe, launches_key

TILE = {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 32, "GROUP_M": 8, "num_stages": 3, "num_warps": 4}


@pytest.mark.parametrize(
    "candidate",
    [
        {"settings": {"cpp.cxx": "sh"}},
        {"settings": {"max_fusion_size": "4"}},
        {"settings": []},
        {"gemms": {"key": TILE | {"template": "triton", "BLOCK_M": "64\nimport os"}}},
        {"gemms": {"key": TILE | {"template": "triton", "ACC_TYPE": 1}}},
        {"gemms": {"key": {"template": ["aten"]}}},
        {"gemms": {"key": "aten"}},
        {"attention": {"key": {"BLOCK_M": "64\nimport os"}}},
        {"attention": {"key": {"ROWS_GUARANTEED_SAFE": 1}}},
        {"attention": {"key": {"BLOCK_M": 64, "SPLIT_KV": 4}}},
        {"launches": {"key": {"XBLOCK": "1", "num_warps": 4}}},
        {"launches": {"key": {"X'''": 1, "num_warps": 4}}},
        {"launches": {"key": {"XBLOCK": 0, "num_warps": 4}}},
        {"launches": []},
    ],
)
def test_only_known_names_and_plain_numbers_reach_inductor(candidate):
    with pytest.raises(ValueError):
        Recipe.of(candidate)


def test_inductor_has_every_option():
    assert set(OPTIONS) <= set(torch._inductor.list_options())


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        (torch._inductor.list_mode_options("max-autotune"), (False, False)),
        ({"coordinate_descent_tuning": True}, (False, True)),
    ],
)
def test_a_modes_searches_are_dropped_and_the_programs_own_options_stay(asked, expected):
    def stop(*_, **__):
        raise StopCompilation(torch._inductor.config.max_autotune, torch._inductor.config.coordinate_descent_tuning)

    def backend(graph, inputs):
        compile_with(Recipe(), "cpu", graph, inputs, config_patches=asked, inner_compile=stop)

    with pytest.raises(StopCompilation) as interruption:
        torch.compile(lambda x: x.sin() + 17, backend=backend)(torch.ones(3))
    assert interruption.value.args == expected


def test_a_moved_entry_point_does_not_break_the_import_that_installs_the_hooks(monkeypatch):
    monkeypatch.delattr("torch._inductor.compile_fx.compile_fx")
    monkeypatch.setattr(failures, "_reported", set())
    with pytest.warns(MissWarning, match="serving recipes failed on PyTorch"):
        serving.install()


def test_the_toolchain_names_farms_version_once_it_is_raised(monkeypatch):
    released = toolchain.toolchain(cpu_class())
    monkeypatch.setattr(toolchain, "RECIPES_VERSION", 2)
    assert toolchain.toolchain(cpu_class()) == released | {"recipes": "2"} != released


def key_of(function, *inputs):
    keys = []
    torch.compiler.reset()
    torch.compile(function, backend=lambda graph, inputs: keys.append(graph_key(graph, inputs)) or graph)(*inputs)
    return keys[0]


def test_a_graphs_key_ignores_names_and_values_only():
    def renamed(other):
        doubled = other * 2
        return doubled.sum(0)

    x = torch.ones(4, 4)
    key = key_of(lambda x: (x * 2).sum(0), x)
    assert key_of(renamed, x + 1) == key
    others = [key_of(renamed, each) for each in (x.T, x.half(), torch.ones(4, 5), x.clone().requires_grad_())]
    others += [key_of(lambda x: (x * 3).sum(0), x), key_of(lambda x: (x * 2).mean(0), x)]
    assert len({key, *others}) == 7


@pytest.mark.parametrize(
    ("settings", "microseconds", "is_pinned"),
    [
        ({"combo_kernels": True}, 101, True),
        ({"combo_kernels": True}, 110, False),
        ({"combo_kernels": False}, 90, False),
    ],
    ids=["level with Inductor's", "slower", "for an earlier recipe"],
)
def test_launch_configs_are_served_with_the_recipe_that_they_are_for(settings, microseconds, is_pinned):
    launches, attention = {"kernel": {"XBLOCK": 8, "num_warps": 2}}, {"BLOCK_N": 32}
    model = {"definition": {"graphs": ["graph"], "other_templates": []}}
    winners = {
        "model": PulledWinner(model, {"settings": {"combo_kernels": True}}, 100),
        "attention": PulledWinner({"definition": {"attention": {}}}, attention, 1),
        launches_key("model"): PulledWinner(
            {"definition": {}}, {"settings": settings, "launches": launches}, microseconds, ("Inductor's", 100)
        ),
    }
    folder = SimpleNamespace(winners=lambda *_: SimpleNamespace(why_empty=None, by_key=winners))
    served = serving.InductorWinners(SimpleNamespace(folder=folder, top_k=0), cpu_class(1))
    assert served.graphs["graph"][0] == Recipe({"combo_kernels": True}, launches=launches if is_pinned else {})
    assert served.for_other_graphs.attention == {"attention": attention}


def test_the_keys_of_attention_scaled_products_and_launches_do_not_change():
    attention = Attention(True, "bfloat16", 2, [1, 2, 256, 16], [1, 2, 256, 16], [128, 128], {"WRITE_DQ": True}, "rest")
    scaling = {"dtypes": ["float8_e4m3fn"] * 2 + ["float32"] * 2, "sizes": [[], []], "output": "bfloat16"}
    scaled = Gemm("scaled_mm", "float8_e4m3fn", 1, 1, 16, 16, 32, [[32, 1], [1, 32], [], []], scaling=scaling)
    assert [key[:16] for key in (attention.key, scaled.key, launches_key("model"))] == [
        "5337739aa1422427",
        "f8f36bfdc2ac92b2",
        "25a8d3f3990409e3",
    ]
