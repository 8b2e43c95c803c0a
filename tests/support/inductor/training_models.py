"""Models that are tuned for training, or have FlexAttention."""

from pathlib import Path

import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

FOLDER = Path(__file__).parent


def layer():
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh()), (torch.randn(16, 8, requires_grad=True),)


def dropping():
    return nn.Sequential(nn.Linear(8, 32), nn.Dropout()), (torch.randn(16, 8),)


def pretrained():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval(), (torch.randn(16, 8),)


def partly_frozen():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8).eval()), (torch.randn(16, 8),)


def documents_mask(documents, queries):
    def mask(batch, head, query, key):
        return documents[query] == documents[key]

    return create_block_mask(mask, None, None, queries, len(documents), device=documents.device)


class Documents(nn.Module):
    """Attends twice within short documents and once within long ones. Both masks have the same function and shapes."""

    def __init__(self, queries, device):
        super().__init__()
        self.queries, self.project = queries, nn.Linear(32, 96, bias=False)
        self.short, self.long = (documents_mask(torch.arange(256, device=device) // n, queries) for n in (128, 256))

    def forward(self, x):
        query, key, value = self.project(x).view(1, 256, 3, 2, 16).permute(2, 0, 3, 1, 4).contiguous()
        query = query[:, :, : self.queries]
        for mask in (self.short, self.short, self.long):
            query = query + flex_attention(query, key, value, block_mask=mask)
        return query


def documents(queries=256, device="cpu", dtype="float32"):
    dtype = getattr(torch, dtype)
    return Documents(queries, device).to(dtype), (torch.randn(1, 256, 32, dtype=dtype),)


def rows(batch):
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh()), (torch.randn(batch, 8, requires_grad=True),)
