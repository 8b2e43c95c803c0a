"""Separates a scheduled function's one-off weight packing from the work of each call."""

from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.tirx import PrimFunc

# A scheduled kernel, and by the index of the parameter, the function that packs each of its weights.
Scheduled = tuple[PrimFunc, dict[int, PrimFunc]]

# `split` moves a block with this annotation into a function of its own, which runs once for each weight.
PACKING_ANNOTATION = "meta_schedule.layout_rewrite_preproc"


def split(func: PrimFunc) -> Scheduled:
    """Returns the kernel, which takes packed weights in place of the originals, and a function that packs each.

    The kernel is named "main". A packing function is named "pack_INDEX", and takes the original and the packed buffer.
    A function that packs nothing is returned as it is.
    """
    root = func.body.block if isinstance(func.body, s_tir.SBlockRealize) else None
    if root is None or not isinstance(root.body, tirx.SeqStmt):
        return func, {}
    params, work, packs = list(func.params), [], {}
    for statement in root.body.seq:
        block = _packing_block(statement)
        if block is None:
            work.append(statement)
            continue
        original, packed = block.reads[0].source, block.writes[0].source
        index = next(n for n, param in enumerate(func.params) if param.same_as(original))
        if index in packs:
            raise ValueError(f"parameter {index} is packed twice")
        params[index] = packed
        packs[index] = _function(f"pack_{index}", [original, packed], [statement], [], {})
    if not packs:
        return func, {}
    temporaries = [buffer for buffer in root.alloc_buffers if not any(buffer.same_as(param) for param in params)]
    return _function("main", params, work, temporaries, root.annotations), packs


def _packing_block(statement: tirx.Stmt) -> s_tir.SBlock | None:
    """Returns the block in the statement that packs a weight, if there is one."""
    while isinstance(statement, tirx.For):
        statement = statement.body
    blocks: list[s_tir.SBlock] = []
    if not isinstance(statement, s_tir.SBlockRealize):
        tvm_ffi.structural_walk(statement, (s_tir.SBlock, blocks.append))
    else:
        blocks.append(statement.block)
    return next(
        (block for block in blocks if block.annotations.get(PACKING_ANNOTATION) and len(block.reads) == 1), None
    )


def _function(
    name: str, params: list[ir.Var], statements: list[tirx.Stmt], temporaries: list[ir.Var], annotations: Any
) -> PrimFunc:
    body = statements[0] if len(statements) == 1 else tirx.SeqStmt(statements)
    root = s_tir.SBlock([], [], [], "root", body, alloc_buffers=temporaries, annotations=annotations)
    func = PrimFunc(params, s_tir.SBlockRealize([], True, root))
    # The parts share variables, which TVM allows within one function only.
    return s_tir.renew_defs(func.with_attrs({"global_symbol": name, "tirx.noalias": True, "s_tir": True}))
