"""Running Inductor with a recipe."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any
from unittest import mock

import torch
from torch._dynamo.utils import counters
from torch._inductor import codecache, config, cpu_vec_isa
from torch._inductor.choices import InductorChoices
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.triton_compat import triton_key
from torch._inductor.virtualized import V

from farm import __version__
from farm.canonical import Json, digest
from farm.records.types import Candidate
from farm.runtime.inductor.adapter import Compiler, compile_as_usual
from farm.runtime.inductor.adapter.choices import Choices, Findings, operation_name, work_of
from farm.runtime.inductor.adapter.launches import row_length, two_dimensional_rows
from farm.runtime.inductor.adapter.threads import threads_until_workers_are_up
from farm.runtime.inductor.gemms import ATEN, Gemm
from farm.runtime.inductor.recipes import OPTIONS, Recipe

# What mode="max-autotune" turns on. The farm has done the search for a graph that it tuned whole.
_POINTWISE_SEARCHES = ("max_autotune_pointwise", "coordinate_descent_tuning")
_SEARCHES = ("max_autotune", "max_autotune_gemm", *_POINTWISE_SEARCHES)


def has_foreign_choices() -> bool:
    return type(V.choices) is not InductorChoices or config.inductor_choices_class is not None


def freezes_weights(options: Json | None) -> bool:
    return bool((options or {}).get("freezing", config.freezing))


def compile_with(
    recipe: Recipe, hardware: str, graph: Any, inputs: Sequence[Any], *, may_search: bool = False, **keywords: Any
) -> tuple[Any, Findings]:
    """The compiled graph. The options that the caller passed to torch.compile override the recipe's."""
    findings = Findings()
    asked = keywords.pop("config_patches", None) or {}
    patches = _options(recipe) | asked
    if not may_search:
        own = () if asked.get("max_autotune") else asked.keys() & _POINTWISE_SEARCHES  # a mode looks like options
        patches |= {name: recipe.settings.get(name, False) for name in _SEARCHES if name not in own}
    # Every cache key holds this option's values, those of a backward graph that is compiled later included.
    stamp = digest([__version__, hardware, asdict(recipe)])
    marked = patches.get("unsafe_marked_cacheable_functions", config.unsafe_marked_cacheable_functions)
    patches["unsafe_marked_cacheable_functions"] = marked | {__name__: stamp}
    hits = counters["inductor"]["fxgraph_cache_hit"]
    with threads_until_workers_are_up():
        compiled = _compile(Choices(recipe, findings), graph, inputs, config_patches=patches, **keywords)
    findings.is_cached = counters["inductor"]["fxgraph_cache_hit"] > hits
    return compiled, findings


def _options(recipe: Recipe) -> Json:
    options = {name: value for name, value in recipe.settings.items() if name in OPTIONS}
    # Left to itself, Inductor times each product with and without padding.
    return options | ({"shape_padding": options.get("force_shape_pad", False)} if recipe.whole else {})


def _compile(choices: Choices, graph: Any, inputs: Sequence[Any], **keywords: Any) -> Any:
    stock_inner = keywords.pop("inner_compile", compile_fx_inner)

    def inner_compile(*arguments: Any, **inner_keywords: Any) -> Any:
        with V.set_choices_handler(choices), two_dimensional_rows():
            return stock_inner(*arguments, **inner_keywords)

    return compile_as_usual(graph, inputs, inner_compile=inner_compile, **keywords)


class Interruption(BaseException):
    """Leaves a compilation early. Dynamo and Inductor would wrap an Exception."""


def survey(recipe: Recipe, graph: Any, inputs: Sequence[Any], findings: Findings) -> Compiler:
    """Lowers and schedules a graph but generates no code. Returns the graph as it runs in eager mode."""
    eager = copy.deepcopy(graph)

    def before_fusion(nodes: list[Any]) -> list[Any]:
        findings.operations |= {operation_name(node): work_of(node) for node in nodes}
        return nodes

    def after_fusion(nodes: list[Any]) -> list[Any]:
        findings.kernels += map(work_of, nodes)
        findings.generated += (work_of(node) for node in nodes if not node.is_extern())
        findings.has_long_rows |= any(row_length(node.get_nodes()) for node in nodes)
        convolution = torch.ops.aten.convolution.default
        findings.has_convolutions |= any(node.target is convolution for node in V.graph.graph.nodes)
        raise Interruption

    patches = _options(recipe) | dict.fromkeys(_SEARCHES, False) | {"fx_graph_cache": False}
    patches |= {"_pre_fusion_custom_pass": before_fusion, "_post_fusion_custom_pass": after_fusion}
    with suppress(Interruption), torch._functorch.config.patch(enable_autograd_cache=False):
        _compile(Choices(recipe, findings, surveying=True), graph, inputs, config_patches=patches)
    return eager.forward


def gemm_source(gemm: Gemm, choice: Candidate, operands: Sequence[torch.Tensor]) -> str:
    """Compiles one product, launching nothing, and returns the module that Inductor generated for it."""
    graph = torch.fx.Graph()
    scalars = {"alpha": gemm.alpha, "beta": gemm.beta} if (gemm.alpha, gemm.beta) != (1, 1) else {}
    arguments = tuple(graph.placeholder(f"operand{index}") for index in range(len(operands)))
    graph.output((graph.call_function(getattr(torch.ops.aten, gemm.op).default, arguments, scalars),))
    findings, sources = Findings(), list[str]()
    patches = dict.fromkeys((*_SEARCHES, "fx_graph_cache", "shape_padding", "pattern_matcher", "size_asserts"), False)
    with (
        mock.patch.object(GraphLowering, "save_output_code", staticmethod(sources.append)),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        choices = Choices(Recipe(gemms={gemm.key: choice}), findings)
        _compile(choices, torch.fx.GraphModule({}, graph), operands, config_patches=patches)
    if choice != ATEN and (findings.missed or findings.gemms != [gemm]):
        raise ValueError(f"Inductor does not offer {choice['template']} for {gemm}")
    return sources[-1]


def load_source(source: str) -> Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]:
    """The function empties the list that it is given."""
    return codecache.PyCodeCache.load(source).call


@contextmanager
def unlimited_recompiles() -> Iterator[None]:
    """Each candidate is another compilation of the same Python code, and none may fall back to eager mode."""
    limits = {"recompile_limit": 1 << 20, "accumulated_recompile_limit": 1 << 20, "suppress_errors": False}
    with torch._dynamo.config.patch(limits):
        yield


def warm_up(device: str) -> None:
    """The parts of a first compilation that need no device, for a process that others are forked from."""
    codecache.torch_key()
    if device == "cuda":
        triton_key()
    else:
        # It probes the compiler for seconds under a lock, which a builder paused for a timing would go on holding.
        cpu_vec_isa.pick_vec_isa()
