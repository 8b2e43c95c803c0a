"""Runs the backward pass of a model that is tuned for training."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class Backward:
    """Differentiates a model's outputs. It keeps the gradients that it gives them, so that every run has the same."""

    output_gradients: dict[tuple[object, ...], torch.Tensor] = field(default_factory=dict)

    def __call__(self, outputs: Sequence[torch.Tensor], leaves: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
        """Runs the backward pass, and takes each leaf's gradient from it, as `zero_grad` would before the next step."""
        if outputs := [each for each in outputs if each.requires_grad]:
            torch.autograd.backward(outputs, [self._gradient_of(*numbered) for numbered in enumerate(outputs)])
        gradients = [leaf.grad for leaf in leaves]
        for leaf in leaves:
            leaf.grad = None
        return gradients

    def _gradient_of(self, number: int, output: torch.Tensor) -> torch.Tensor:
        """Returns one for a loss, and otherwise random values: with equal ones a norm or a softmax would give zero."""
        key = (number, output.shape, output.dtype, output.device)
        if key not in self.output_gradients:
            values = torch.randn(output.shape, generator=torch.Generator().manual_seed(number + 1))
            self.output_gradients[key] = values.to(output) if output.ndim else torch.ones_like(output)
        return self.output_gradients[key]


def differentiated_types(outputs: Sequence[torch.Tensor]) -> Iterator[tuple[str, torch.dtype]]:
    """Yields the name and the dtype of each step that eager mode recorded on its way to some outputs."""
    seen = {each.grad_fn for each in outputs if each.grad_fn}
    pending = list(seen)
    while pending:
        node = pending.pop()
        yield from ((node.name(), each.dtype) for each in getattr(node, "_input_metadata", ()))
        earlier = {each for each, _ in node.next_functions if each} - seen
        seen |= earlier
        pending += earlier
