"""Writes a launch config into the source of each Triton kernel that Inductor generates.

A kernel with a fixed config is never benchmarked. Since the config is in its source, that holds in Inductor's compile
workers, and for whatever is loaded from its caches.
"""

import ast
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.runtime.hints import TRITON_MAX_BLOCK
from torch._inductor.utils import Placeholder

from farm.canonical import Json, digest
from farm.records.types import Candidate
from farm.runtime.inductor.adapter.choices import LoweringReport
from farm.runtime.inductor.adapter.failures import optional
from farm.runtime.inductor.recipes import check_launch

KEY_FIELD = "farm_kernel"  # a pinned kernel has its key under this name in its `inductor_meta`

_DECORATOR = re.compile(r"@(triton_heuristics\.(\w+)\(.*?\))\s*(?=@triton\.jit)", re.DOTALL)
_ALREADY_FIXED = ("template", "fixed_config")
_FREELY_SIZED = ("pointwise", "reduction", "persistent_reduction")
# With these in its metadata, a kernel has rules for its blocks that only Inductor's own configs are known to keep.
_OWN_RULES = ("combo_grid_meta", "RSPLIT_SIZE", "tma_min_block_sizes", "native_matmul", "min_xblock", "min_rblock")


class GeneratedKernel:
    """Reads and rewrites the source of one kernel, in which Inductor has not yet filled in the name."""

    def __init__(self, source: str) -> None:
        (self._match,) = _DECORATOR.finditer(source)
        self._source, self.heuristic = source, self._match[2]

    @property
    def key(self) -> str:
        """Hashes the code and the types of its arguments, but no name, device number or option of Inductor's."""
        signature = ast.unparse(_fields(self._keywords()["triton_meta"])["signature"])
        return digest([self.heuristic, signature, self._source[self._match.end() :].strip()])[:16]

    def pinned(self, launch: Candidate) -> str:
        """Returns the source with `launch` as its only config."""
        keywords = self._keywords(**{KEY_FIELD: self.key})
        kept = {name: keywords[name] for name in ("filename", "triton_meta", "inductor_meta")}
        return self._decorated("fixed_config", {"config": ast.parse(repr(launch), mode="eval").body} | kept)

    def space(self) -> Json:
        """Describes the configs to try: Inductor's own, then those of max-autotune, and how large others may be."""
        (default, loaded), (searched, _) = (self._configs(is_searching) for is_searching in (False, True))
        configs = default + [each for each in searched if each not in default]
        for launch in configs:
            check_launch(launch)
        keywords, hints = self._keywords(), loaded.size_hints or {}
        has_own_rules = any((loaded.inductor_meta | loaded.triton_meta).get(name) for name in _OWN_RULES)
        has_own_rules |= "min_elem_per_thread" in keywords and ast.literal_eval(keywords["min_elem_per_thread"]) > 0
        if has_own_rules or self.heuristic not in _FREELY_SIZED:
            return {"configs": configs, "limits": {}, "row": 1}
        sizes = {f"{axis.upper()}BLOCK": min(size, TRITON_MAX_BLOCK[axis.upper()]) for axis, size in hints.items()}
        limits = {name: size for name, size in sizes.items() if name in default[0]}
        return {"configs": configs, "limits": limits, "row": math.prod(sizes[name] for name in sizes.keys() - limits)}

    def _configs(self, is_searching: bool) -> tuple[list[Candidate], Any]:
        """Loads the kernel without compiling it, and returns its configs with the kernel itself."""
        keywords = self._keywords(max_autotune_pointwise=is_searching, force_disable_caches=True)
        source = self._decorated(self.heuristic, keywords)
        for placeholder in (Placeholder.KERNEL_NAME, Placeholder.DESCRIPTIVE_NAME):
            source = source.replace(str(placeholder), "kernel")
        kernel = PyCodeCache.load(source).kernel
        return [x.kwargs | {"num_warps": x.num_warps, "num_stages": x.num_stages} for x in kernel.configs], kernel

    def _keywords(self, **meta: str | bool) -> dict[str, ast.expr]:
        """Returns the arguments of the kernel's decorator, with `meta` added to its `inductor_meta`."""
        call: Any = ast.parse(self._match[1], mode="eval").body
        keywords = {each.arg: each.value for each in call.keywords}
        fields = _fields(keywords["inductor_meta"]) | {name: ast.Constant(value) for name, value in meta.items()}
        return keywords | {"inductor_meta": ast.Dict([ast.Constant(name) for name in fields], [*fields.values()])}

    def _decorated(self, heuristic: str, keywords: Mapping[str, ast.expr]) -> str:
        arguments = "".join(f"    {name}={ast.unparse(value)},\n" for name, value in keywords.items())
        start, end = self._match.span(1)
        return f"{self._source[:start]}triton_heuristics.{heuristic}(\n{arguments}){self._source[end:]}"


def _fields(mapping: Any) -> dict[str, ast.expr]:
    return {name.value: value for name, value in zip(mapping.keys, mapping.values, strict=True)}


@contextmanager
def pinning(launches: Mapping[str, Candidate], report: LoweringReport, is_listing: bool) -> Iterator[None]:
    """Pins the kernels that are generated in a `with` block and are in `launches`, and reports the others.

    With `is_listing`, it also reports the configs that each of the others may have.
    """
    stock = TritonScheduling.define_kernel

    def define_kernel(self: Any, source: str, *arguments: Any, **keywords: Any) -> Any:
        with optional("pinning launch configs"):
            kernel = GeneratedKernel(source)
            if kernel.heuristic in _ALREADY_FIXED:
                pass
            elif (key := kernel.key) in launches:
                source = kernel.pinned(launches[key])
            else:
                report.unpinned.add(key)
                if is_listing and key not in report.launches:
                    report.launches[key] = kernel.space()
        return stock(self, source, *arguments, **keywords)

    with mock.patch.object(TritonScheduling, "define_kernel", define_kernel):
        yield
