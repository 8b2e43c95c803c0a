"""Models that compile quickly."""

import torch


class Waves(torch.nn.Module):
    """By default Inductor recomputes the envelope for every row, which is many times slower than storing it."""

    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(8, 1024)
        self.phase = torch.nn.Parameter(torch.rand(1024))

    def forward(self, x):
        return self.project(x) * self.phase.sin().cos().tan().atan().sin().erf().cos()


class Mixer(torch.nn.Module):
    """An mm with an epilogue, a bmm and an addmm."""

    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(128, 256, bias=False), torch.nn.Linear(128, 64)

    def forward(self, x):
        hidden = self.up(x).relu()
        return self.down(hidden @ hidden.transpose(1, 2) / 256)


def waves():
    return Waves().eval(), (torch.randn(256, 8),)


def mixer():
    return Mixer().half().eval(), (torch.randn(2, 128, 128).half(),)
