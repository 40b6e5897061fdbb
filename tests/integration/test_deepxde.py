"""The manual's recipe trains a problem that is written with DeepXDE."""

import re

import pytest
import torch

from tests.test_docs import PAGES


def test_the_manuals_recipe(monkeypatch):
    monkeypatch.setenv("DDE_BACKEND", "pytorch")
    pytest.importorskip("deepxde")
    page = PAGES["least_squares.md"].read_text("utf-8")
    exec(re.search(r"```py\n(.*?)```", page, re.S)[1], names := {})
    x = torch.linspace(-1, 1, 50).unsqueeze(1)
    torch.testing.assert_close(names["net"](x), (torch.pi * x).sin(), rtol=0, atol=1e-4)
