"""Detects a kernel that writes just outside a buffer."""

import torch


class GuardedBuffer:
    """Holds `size` bytes between two guard bands of a known byte, `before` and `after` bytes wide."""

    def __init__(self, size: int, before: int, after: int, pattern: int, device: str | torch.device) -> None:
        self.padded = torch.full((before + size + after,), pattern, dtype=torch.uint8, device=device)
        self.start, self._pattern = before, pattern
        self.bytes = self.padded[before : before + size]
        self._bands = {"before the start": self.padded[:before], "past the end": self.padded[before + size :]}

    def take_overwritten(self) -> str | None:
        """Says where a band was overwritten, if one was, and repairs the bands for the next run."""
        sides = [side for side, band in self._bands.items() if (band != self._pattern).any()]
        for side in sides:
            self._bands[side].fill_(self._pattern)
        return sides[0] if sides else None
