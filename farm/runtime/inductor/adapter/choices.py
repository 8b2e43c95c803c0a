"""Makes Inductor's decisions on GEMMs, fusion and launch sizes from a recipe."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch._inductor import config, ir, utils
from torch._inductor.choices import InductorChoices
from torch._inductor.kernel import bmm, mm
from torch._inductor.kernel_inputs import MMKernelInputs
from torch._inductor.select_algorithm import ExternKernelChoice, realize_inputs
from torch._inductor.virtualized import V

from farm.canonical import Json
from farm.records.types import Candidate
from farm.runtime.inductor.adapter.epilogues import with_narrow_loads
from farm.runtime.inductor.adapter.launches import pointwise_launch, row_launch
from farm.runtime.inductor.gemms import ATEN, OPERATORS, PARAMETERS, Gemm
from farm.runtime.inductor.predictor import predicted_choices
from farm.runtime.inductor.recipes import Recipe

_OFFER_TEMPLATES = {"max_autotune_gemm": True, "triton.enable_persistent_tma_matmul": True}


@dataclass
class LoweringReport:
    """Collects what Inductor met while it lowered and scheduled a graph. It stays empty on a cache hit."""

    gemms: list[Gemm] = field(default_factory=list)  # one for each call
    stock: dict[str, list[Candidate]] = field(default_factory=dict)  # what max-autotune would time, by key
    is_cached: bool = False  # then Inductor asked nothing, and the rest is empty
    missed: list[str] = field(default_factory=list)  # GEMMs that were left to Inductor's own choice
    predicted: list[str] = field(default_factory=list)  # GEMMs whose choice came from a heuristic
    other_templates: set[str] = field(default_factory=set)  # operators that only Inductor's own search tunes
    fusions: dict[str, set[str]] = field(default_factory=dict)  # the operations that each kind of fusion would join
    operations: dict[str, tuple[int, int]] = field(default_factory=dict)  # FLOPs and bytes, unfused
    kernels: list[tuple[int, int]] = field(default_factory=list)  # the same, after fusion
    generated: list[tuple[int, int]] = field(default_factory=list)  # those of them that call no library
    has_convolutions: bool = False
    has_long_rows: bool = False  # whether a GPU kernel reduces long rows, as a norm does


class RecipeChoices(InductorChoices):
    """Answers Inductor's questions from a recipe, and writes what it was asked into a report.

    With `analysing`, it also reports the stock choices of each GEMM and the possible fusions, for discovery.
    """

    def __init__(self, recipe: Recipe, report: LoweringReport, analysing: bool = False) -> None:
        self._recipe, self._report, self._analysing = recipe, report, analysing
        self._last_served: Any = None
        self._renderers: list[Any] = []

    def get_template_configs(
        self, kernel_inputs: Any, templates: Any, op_name: str, kwarg_overrides: Any = None
    ) -> Any:
        """Returns the ways of running one GEMM that Inductor may pick from.

        That is the recipe's choice, or else a heuristic's, or else whatever Inductor itself offers.
        """
        if op_name not in OPERATORS or kernel_inputs.out_dtype() != kernel_inputs.dtype(-1):
            self._report.other_templates.add(op_name)
            return super().get_template_configs(kernel_inputs, templates, op_name, kwarg_overrides)
        inputs = _with_broadcast_bias(kernel_inputs) if op_name == "addmm" else kernel_inputs
        gemm = _gemm(inputs, op_name)
        if gemm is None:
            self._report.missed.append(f"{op_name} with dynamic sizes")
            return super().get_template_configs(kernel_inputs, templates, op_name, kwarg_overrides)
        if self._last_served == (V.graph.current_node, gemm):
            return []  # under max-autotune, one addmm asks several times
        self._report.gemms.append(gemm)
        if self._analysing and gemm.key not in self._report.stock:
            self._report.stock[gemm.key] = self._stock_choices(inputs, gemm)
        choice = self._recipe.gemms.get(gemm.key, ATEN if self._recipe.whole else None)
        callers: list[Any] = []
        for each in [choice] if choice else predicted_choices(self._recipe.heuristics, gemm):
            if each == ATEN:
                externs = [template for template in templates if isinstance(template, ExternKernelChoice)]
                callers += super().get_template_configs(kernel_inputs, externs, op_name, kwarg_overrides)[:1]
            else:
                callers += self._template_callers(inputs, gemm, each)
            if len(callers) >= self._recipe.top_k:
                break
        if callers and not choice:
            self._report.predicted.append(str(gemm))
        if not callers:
            self._report.missed.append(str(gemm))
            return super().get_template_configs(kernel_inputs, templates, op_name, kwarg_overrides)
        self._last_served = (V.graph.current_node, gemm)
        return callers

    def get_flex_attention_fwd_configs(self, *arguments: Any, **keywords: Any) -> Any:
        self._report.other_templates.add("flex_attention")
        return super().get_flex_attention_fwd_configs(*arguments, **keywords)

    def triton_kernel_kwargs(self, kernel_cls: Any, features: Any, groups: Any, kernel_kwargs: Any) -> Any:
        """Adds the recipe's launch size, if it has one, to a generated kernel's options."""
        if kernel_kwargs.get("mix_order_reduction"):
            return kernel_kwargs  # it reduces both ways, with sizes of its own
        launch = row_launch if features.is_reduction() else pointwise_launch
        return kernel_kwargs | launch(self._recipe.settings, features, groups[0])

    def can_fuse(self, scheduler: Any, node1: Any, node2: Any, shared_data_score: int) -> bool:
        kind = _fusion_kind(node1, node2)
        if not self._recipe.settings.get(f"fuse_{kind}", True):
            return False
        if not self._recipe.whole and (self._is_served(node1) or self._is_served(node2)):
            return False  # it was checked alone, and with an epilogue it may not fit in shared memory
        allowed = InductorChoices.can_fuse(scheduler, node1, node2, shared_data_score)
        if allowed and self._analysing:
            self._report.fusions.setdefault(kind, set()).update(
                map(operation_name, (*node1.get_nodes(), *node2.get_nodes()))
            )
        return allowed

    def score_fusion(self, scheduler: Any, node1: Any, node2: Any) -> Any:
        """Ranks a possible fusion in the recipe's `fusion_order`. Inductor fuses higher scores first."""
        score = InductorChoices.score_fusion(scheduler, node1, node2)
        order = self._recipe.settings.get("fusion_order")
        if order == "nearest":
            return (score.template_score, score.proximity_score, score)
        if order == "roofline":
            balance = self._recipe.settings.get("flops_per_byte", 1)
            (flops1, bytes1), (flops2, bytes2) = work_of(node1), work_of(node2)
            apart = max(flops1 / balance, bytes1) + max(flops2 / balance, bytes2)
            together = max((flops1 + flops2) / balance, bytes1 + bytes2 - score.memory_score)
            return (not node2.is_template(), apart - together, score)  # Inductor needs prologues to come last
        return score

    def _is_served(self, node: Any) -> bool:
        """Says whether a scheduler node runs a template that this recipe chose."""
        renderer = getattr(node.get_template_node(), "make_kernel_render", None)
        return renderer is not None and any(renderer is served for served in self._renderers)

    def _stock_choices(self, inputs: Any, gemm: Gemm) -> list[Candidate]:
        """Lists the template configs that max-autotune would time for a GEMM."""
        with config.patch(_OFFER_TEMPLATES):
            return [
                {"template": name} | {key: int(option.params.to_kwargs()[key]) for key in PARAMETERS[name]}
                for name, template in _templates(inputs, gemm).items()
                for option in self.get_ktc(inputs, template, gemm.op)
            ]

    def _template_callers(self, inputs: Any, gemm: Gemm, choice: Candidate) -> list[Any]:
        """Returns the template's first stock config overlaid with `choice`, or nothing if that does not apply."""
        overrides = {name: value for name, value in choice.items() if name != "template"}
        if "BLOCK_K" in choice:
            overrides["EVEN_K"] = gemm.k % choice["BLOCK_K"] == 0
        with config.patch(_OFFER_TEMPLATES):
            template = _templates(inputs, gemm).get(choice["template"])
            option = template and next(self.get_ktc(inputs, template, gemm.op, overrides), None)
            if not option:
                return []
            option.layout = inputs.output_layout(flexible=False)
            if option.choice is None:
                return []
        if choice["template"] == "triton" and self._recipe.settings.get("narrow_epilogue_loads"):
            option.choice.make_kernel_render = with_narrow_loads(option.choice.make_kernel_render)
        self._renderers.append(getattr(option.choice, "make_kernel_render", None))
        return [option.choice]


def _templates(inputs: Any, gemm: Gemm) -> dict[str, Any]:
    """Returns the templates that Inductor allows for a GEMM, by our names for them."""
    layout = inputs.output_layout(flexible=False)
    if layout.device.type != "cuda" or not utils.use_triton_template(layout):
        return {}
    if gemm.op == "bmm":
        return {"triton": bmm.bmm_template}
    templates = {"triton": mm.mm_template}
    if utils.use_triton_tma_template(*inputs.mat1mat2(), output_layout=layout):
        templates["persistent_tma"] = mm.persistent_tma_mm_template
    if gemm.op == "mm" and utils.use_decompose_k_choice(*inputs.mnk_symbolic()):
        templates["decompose_k"] = mm.decompose_k_subgraph_template
    return templates


def _with_broadcast_bias(inputs: Any) -> Any:
    """Broadcasts addmm's bias as templates get it. Inductor hands ATen the bias as it is."""
    bias, left, right = inputs.nodes()
    size = [left.get_size()[0], right.get_size()[1]]
    if list(bias.get_size()) != size:
        bias = ir.ExpandView.create(bias, size)
    scalars = {name: inputs.get_scalar(name) for name in ("alpha", "beta")}
    return MMKernelInputs([realize_inputs(bias), left, right], scalars=scalars)


def _gemm(inputs: Any, op: str) -> Gemm | None:
    """Describes Inductor's kernel inputs as a Gemm, or returns None if a size is symbolic."""
    try:
        *_, left, right = [[int(size) for size in sizes] for sizes in inputs.shapes_symbolic()]
        strides = [[int(stride) for stride in each] for each in inputs.strides_symbolic()]
        scalars: Json = {name: float(inputs.get_scalar(name)) for name in ("alpha", "beta") if op == "addmm"}
    except TypeError:  # a symbol
        return None
    (m, k), n, dtype = left[-2:], right[-1], inputs.dtype(-1)
    if op == "addmm":
        strides[0] = [stride * (size > 1) for stride, size in zip(strides[0], (m, n), strict=True)]
    tf32 = inputs.device_type == "cuda" and dtype == torch.float32
    tf32 = tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    name, batch = str(dtype).removeprefix("torch."), left[0] if op == "bmm" else 1
    return Gemm(op, name, dtype.itemsize, batch, m, n, k, strides, tf32=tf32, **scalars)


def _fusion_kind(first: Any, second: Any) -> str:
    if first.is_template() or second.is_template():
        return "template"
    if not first.get_operation_names() & second.ancestors:
        return "horizontal"
    return "after_reduction" if first.is_reduction() else "into_reduction" if second.is_reduction() else "pointwise"


def operation_name(node: Any) -> str:
    """Names a scheduler node uniquely among a model's graphs."""
    return f"{V.graph.post_grad_graph_id}/{node.get_name()}"


def work_of(node: Any) -> tuple[int, int]:
    """Returns a scheduler node's FLOPs and the bytes that it reads and writes."""
    return int(node.estimate_flops() or 0), int(node.get_read_write_buffers_sizes())
