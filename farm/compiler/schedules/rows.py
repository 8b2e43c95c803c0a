"""Finds runs of stages that work row by row, such as the four steps of a softmax.

Such a group can share its outer loops, so that a row passes through every step while it is in fast memory.
"""

from collections.abc import Sequence

from farm.compiler.schedules.stages import BlockStage, is_plain, nominal, position


def reduces_contiguously(stage: BlockStage) -> bool:
    """Says whether the stage's main input is contiguous along its innermost reduction, and along no output axis."""
    extents = stage.extents
    if not stage.reduced or not stage.loads:
        return False
    widest = max(stage.loads, key=lambda load: len(stage.axes_in(load.indices)))
    moving = ([axis for axis in stage.axes_in(index) if extents[axis] > 1] for index in reversed(widest.indices))
    last = next((axes for axes in moving if axes), [])
    return stage.reduced[-1] in last and set(last) <= set(stage.reduced)


def row_rank(group: Sequence[BlockStage]) -> int:
    """Returns how many leading axes all the stages share, such that a row of each needs only that row of the others."""
    written = [region.source for stage in group for region in stage.block.writes]
    rank = 0
    while all(_is_row_axis(stage, rank, written) and stage.extents[rank] == group[0].extents[rank] for stage in group):
        rank += 1
    return rank


def row_group(pending: Sequence[BlockStage]) -> list[BlockStage]:
    """Returns the longest run of stages, from the first on, that shares its rows and reduces along them. It may be [].

    Each later stage must read the result of an earlier one, or an input of the first.
    """
    best: list[BlockStage] = []
    for count, stage in enumerate(pending, 1):
        if not is_plain(stage) or not (stage.is_elementwise or reduces_contiguously(stage)):
            break
        group = list(pending[:count])
        if count > 1 and not any(position(p.block, [s.block for s in group]) is not None for p in stage.producers()):
            first_inputs = [region.source for region in group[0].block.reads]
            if all(position(region.source, first_inputs) is None for region in stage.block.reads):
                break
        reductions = [member for member in group if member.reduced]
        if reductions:
            rank = row_rank(group)
            if any(member.extents[axis] > 1 for member in reductions for axis in member.spatial if axis >= rank):
                break
            best = group
    return best


def _is_row_axis(stage: BlockStage, axis: int, written: Sequence[object]) -> bool:
    """Says whether the axis is spatial, and the stage touches only its own index of it in each `written` buffer."""
    if axis not in stage.spatial:
        return False
    block, iterator = stage.block, stage.block.iter_vars[axis]
    shared = [region for region in (*block.reads, *block.writes) if position(region.source, written) is not None]
    return all(
        axis < len(region.region)
        and (region.region[axis].min.same_as(iterator.var) or nominal(region.source.shape[axis]) == 1)
        and nominal(region.region[axis].extent) == 1
        for region in shared
    )
