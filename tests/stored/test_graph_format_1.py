"""Checks that a graph which was captured in format 1 still plans, and still computes what it did."""

from pathlib import Path

import torch

from farm.campaign.plan import plan_campaign
from farm.tuners.user_model import UserModel

FOLDER = Path(__file__).with_name("graph_format_1")


def test_a_captured_graph_is_rebuilt():
    request = plan_campaign(FOLDER / "captured.yaml").items[0].request
    model = UserModel.load(FOLDER, request.spec["inductor"], request.shape)
    (table, weight, bias), (tokens,) = model.module.parameters(), model.inputs
    assert tokens.shape == (12,)
    torch.testing.assert_close(model.module(tokens)[0], (table[tokens] @ weight.T + bias).relu())
