"""Generates FlexAttention, scaled_mm and training code for an H100 that is not there, for on_absent_gpu.py.

Autograd needs a real GPU even for fake tensors. So graphs are traced on the CPU, and moved before they are lowered.
"""

import re
import warnings
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import torch
from torch._guards import TracingContext
from torch._inductor.codecache import PyCodeCache
from torch._inductor.graph import GraphLowering
from torch._subclasses import FakeTensorMode
from torch.fx.node import map_aggregate
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

from farm.runtime.inductor.adapter import analysing, compiling
from farm.runtime.inductor.adapter.analysing import analyse
from farm.runtime.inductor.adapter.choices import LoweringReport
from farm.runtime.inductor.gemms import ATEN
from farm.runtime.inductor.recipes import Recipe
from farm.tuners.inductor.attention_calls import attention_calls
from farm.tuners.inductor.attention_discovery import attention_tasks
from farm.tuners.inductor.model import InductorModel
from farm.tuners.inductor.training import Backward
from farm.tuners.protocol import Request
from tests.support.inductor.training_models import documents_mask

TILE = {"BLOCK_M": 64, "BLOCK_N": 32, "BLOCK_K": 64, "GROUP_M": 4, "num_stages": 3, "num_warps": 4}
MAX_AUTOTUNE = {"max_autotune": True, "coordinate_descent_tuning": True}
PIPELINE = {"num_stages": 2, "num_warps": 2}
CONFIGS = {
    "forward": {"BLOCK_M": 16, "BLOCK_N": 32, "USE_TMA": 1} | PIPELINE,
    "backward": {"BLOCK_M1": 16, "BLOCK_N1": 32, "BLOCK_M2": 64, "BLOCK_N2": 16} | PIPELINE,
    "decoding": {"BLOCK_N": 16, "SPLIT_KV": 4} | PIPELINE,
}


def fake(*size, dtype=torch.bfloat16, **keywords):
    return torch.empty(size, dtype=dtype, **keywords)


def on_gpu(value):
    if isinstance(value, torch.Tensor):
        with getattr(value, "fake_mode", None) or TracingContext.get().fake_mode:
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cuda")
    return torch.device("cuda", 0) if isinstance(value, torch.device) else value


def following_on_gpu(choices, inner_compile, graph, inputs, stock=compiling.following, **keywords):
    for module in graph.modules():
        for node in module.graph.nodes:
            node.kwargs = map_aggregate(node.kwargs, on_gpu)
            node.meta |= {"val": tree_map(on_gpu, node.meta["val"])} if "val" in node.meta else {}
        module.recompile()
    return stock(choices, inner_compile, graph, list(map(on_gpu, inputs)), **keywords)


@contextmanager
def lowering_for_gpu():
    with (
        mock.patch.object(compiling, "following", following_on_gpu),
        mock.patch.object(analysing, "following", following_on_gpu),
        mock.patch("torch.nn.attention.flex_attention._validate_device", lambda *_: None),
        mock.patch("torch._higher_order_ops.flex_attention._permute_strides", lambda out, _: out),  # it would copy
    ):
        yield


def traced(backend, make):
    """Gives the backend the graph of the function that `make` returns with its inputs."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        model, inputs = make()

    def once(graph, example_inputs):
        backend(graph, example_inputs)
        raise compiling.StopCompilation

    torch.compiler.reset()
    with suppress(compiling.StopCompilation), lowering_for_gpu():
        torch.compile(model, backend=once, dynamic=False)(*inputs)


def analysed(make, recipe=None, **keywords):
    report = LoweringReport()
    traced(lambda graph, inputs: analyse(recipe or Recipe(), graph, inputs, report, **keywords), make)
    return report


def sources(make, recipe, builds=False, **keywords):
    """The module of each pass. Triton compiles their kernels only if it `builds`."""
    found = []
    with ExitStack() as patched:
        patched.enter_context(mock.patch.object(GraphLowering, "save_output_code", staticmethod(found.append)))
        patched.enter_context(compiling.backward_at_once())
        if not builds:
            patched.enter_context(mock.patch("torch._inductor.runtime.triton_heuristics.CachingAutotuner.precompile"))
        traced(lambda graph, inputs: compiling.compile_with(recipe, "h100", graph, inputs, **keywords), make)
    return found


def attention(queries=256, block=128, gradients=False, **options):
    def make():
        rows, columns = -(-queries // block), 256 // block
        counts, indices = fake(1, 1, rows, dtype=torch.int32), fake(1, 1, rows, columns, dtype=torch.int32)
        documents = fake(256, dtype=torch.int32)
        tables = [table.clone() for _ in range(4) for table in (counts, indices)]
        mask = BlockMask((queries, 256), *tables, (block, block), lambda b, h, q, k: documents[q] == documents[k])
        inputs = [fake(1, 2, length, 16, requires_grad=gradients) for length in (queries, 256, 256)]
        return lambda *qkv: flex_attention(*qkv, block_mask=mask, kernel_options=options, return_lse=gradients), inputs

    return make


def templates_in(source):
    """The tiles and the launch of each template in a module."""
    found = []
    for kernel in source.split("@triton_heuristics.template(")[1:]:
        pairs = re.findall(r"(\w+)(?: : tl.constexpr = |=)(\d+|True)\b", kernel.split("''', device_str")[0])
        names = {name for config in (TILE, *CONFIGS.values()) for name in config} | {"USE_FAST_ACCUM"}
        found.append({name: int(value == "True" or value) for name, value in reversed(pairs) if name in names})
    return found


def served_attention(make, builds=False, whole=True):
    """The kernels that discovery finds, and their configs as compiled under max-autotune with those of CONFIGS."""
    report = analysed(make)
    recipe = Recipe(attention={key: CONFIGS[kernel] for key, (_, kernel) in report.attention.items()}, whole=whole)
    code = sources(make, recipe, builds, may_search=not whole, config_patches=dict(MAX_AUTOTUNE))
    return {
        "stock": {kernel: report.stock[key] for key, (_, kernel) in report.attention.items()},
        "compiled": [template for source in code for template in templates_in(source)],
        "others": sorted(report.other_templates),
    }


def discovered_attention():
    """The tasks of a model that attends under two real masks, the first of them twice."""

    class Twice(torch.nn.Module):
        def forward(self, query, key, masks):
            for mask in masks:
                query = checkpoint(flex_attention, query, key, key, block_mask=mask, use_reentrant=False)
            return query

    short, long = (documents_mask(torch.arange(256) // size, 256) for size in (128, 256))
    query, key = (torch.randn(1, 2, 256, 16, requires_grad=True) for _ in range(2))
    model, report = (
        InductorModel(Twice(), (query, key, [short, long, short]), False, backward=Backward()),
        LoweringReport(),
    )
    with lowering_for_gpu():
        torch.compiler.reset()
        model.forward(model.compiled(lambda graph, inputs: analyse(Recipe(), graph, inputs, report)))
        tasks = attention_tasks(attention_calls(model), report, Request("model", {}, {}), {"trials": None})
    return {x.workload["name"]: [[case.weight for case in x.cases], x.workload["work"]["flops"]] for x in tasks}


def block():
    def model(x, weight, scale):
        hidden = torch.nn.functional.layer_norm(x, x.shape[-1:], scale)
        return torch.nn.functional.silu(hidden @ weight)

    return model, [fake(*size, requires_grad=True) for size in ((512, 2048), (2048, 1100), (2048,))]


def launches():
    """The kernels of a training step, and the configs that they have when loaded once they are pinned."""
    report = analysed(block, with_launches=True)
    chosen = {key: kernel["configs"][-1] for key, kernel in report.launches.items()}
    loaded, products = {}, []
    for source in sources(block, Recipe(launches=chosen), builds=True, config_patches=dict(MAX_AUTOTUNE)):
        products += re.findall(r"extern_kernels\.mm\(.*", source)
        for kernel in (each for each in vars(PyCodeCache.load(source)).values() if hasattr(each, "inductor_meta")):
            configs = [result.config for result in kernel.compile_results]
            described = [x.kwargs | {"num_warps": x.num_warps, "num_stages": x.num_stages} for x in configs]
            loaded[kernel.inductor_meta.get("farm_kernel")] = [kernel.heuristic_type.name, *described]
    served = []
    with (
        compiling.backward_at_once(),
        mock.patch("torch._inductor.runtime.triton_heuristics.CachingAutotuner.precompile"),
    ):
        recipe = Recipe(launches=dict(list(chosen.items())[1:]))
        traced(lambda graph, inputs: served.append(compiling.compile_with(recipe, "h100", graph, inputs)[1]), block)
    return {
        "kernels": report.launches,
        "loaded": loaded,
        "unpinned": sorted(served[0].unpinned),
        "gemms": [[gemm.key for gemm in each.gemms] for each in (report, served[0])],
    }


def scaled(scales, bias=(), fast=False):
    def make():
        left, right = fake(256, 128, dtype=torch.float8_e4m3fn), fake(64, 128, dtype=torch.float8_e4m3fn)
        others = [*(fake(*size, dtype=torch.float) for size in scales), *(fake(n, dtype=torch.bfloat16) for n in bias)]
        keywords = {"out_dtype": torch.bfloat16, "use_fast_accum": fast}
        return lambda a, b, *rest: torch._scaled_mm(a, b.t(), *rest, **keywords), [left, right, *others]

    return make


def served_scaled(make, template):
    """A product's templates, and how it runs in its model on ATen and on one of them, and alone on that one."""
    report = analysed(make)
    (gemm,), choice = report.gemms, TILE | {"template": template}
    (on_aten,) = sources(
        make, Recipe(gemms={gemm.key: ATEN}, whole=False), may_search=True, config_patches=dict(MAX_AUTOTUNE)
    )
    (in_model,) = sources(make, Recipe(gemms={gemm.key: choice}), builds=True)
    with FakeTensorMode(allow_non_fake_inputs=True):
        layouts = zip(gemm.sizes, gemm.strides, gemm.dtypes, strict=True)
        operands = [torch.empty_strided(*x, dtype=getattr(torch, dtype), device="cuda") for *x, dtype in layouts]
    return {
        "offered": sorted({each["template"] for each in report.stock[gemm.key]}),
        "aten": "extern_kernels._scaled_mm" in on_aten and not templates_in(on_aten),
        "compiled": [*templates_in(in_model), *templates_in(compiling.gemm_source(gemm, choice, operands))],
        "has_descriptors": "make_tensor_descriptor" in in_model,
    }


def with_failing_hooks():
    """The warnings and the code of a recipe whose attention and launch configs cannot be applied."""
    recipe, moved = Recipe(launches={"kernel": {"num_warps": 1}}), AttributeError("it has moved")
    with (
        warnings.catch_warnings(record=True) as caught,
        mock.patch("farm.runtime.inductor.adapter.attention.with_config", side_effect=moved),
        mock.patch("farm.runtime.inductor.adapter.pinning.GeneratedKernel", side_effect=moved),
    ):
        warnings.simplefilter("always")
        (source,) = sources(attention(queries=1), recipe)
    features = [found[1] for each in caught if (found := re.search("compile: (.*) failed on", str(each.message)))]
    return {"features": features, "compiled": templates_in(source), "is_pinned": "fixed_config" in source}


def results():
    return {
        "training attention": served_attention(attention(gradients=True), builds=True),
        "decoding": served_attention(attention(queries=1), whole=False),
        "own options": served_attention(attention(block=64, fwd_num_warps=8)),
        "attention tasks": discovered_attention(),
        "pinned": launches(),
        "failing hooks": with_failing_hooks(),
        "scaled rows": served_scaled(scaled([(256, 1), (1, 64)], fast=True), "persistent_tma"),
        "scaled tensors": served_scaled(scaled([(), ()], bias=[64]), "triton"),
    }
