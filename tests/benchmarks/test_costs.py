"""The counts of operations and memory behind the cost estimates."""

import pytest
import torch

from benchmarks.costs import counting, estimate, large, scaling

pytestmark = pytest.mark.float32


def test_the_scaling_checks_arithmetic():
    """For one linear layer, the forward and the weight's gradient are one product each."""
    model, x = torch.nn.Linear(5, 3), torch.randn(7, 5)
    assert scaling.operations(lambda: model(x).sum().backward()) == 2 * (2 * 7 * 5 * 3)
    assert scaling.operations(lambda: torch.linalg.eigh(torch.eye(4).expand(2, 4, 4))) == 2 * 9 * 64


def test_the_meter_counts_a_product_and_follows_memory():
    x = torch.ones(1000, 500)
    with counting.Meter() as meter:
        y = x.bfloat16() @ x.bfloat16().T
        y[0, 0].item()
    assert meter.counts.flops["bfloat16"] == 2 * 1000 * 1000 * 500
    assert (meter.counts.launches, meter.counts.waits) == (4, 1)
    assert (meter.bytes, meter.peak) == (2_000_000, 4_000_000)


def test_an_estimate_on_fake_tensors_has_the_counts_of_real_ones():
    case = large.TINY["GPT"]
    steps, _ = estimate.count(case, "kfac")
    with counting.as_on_a_gpu(meter := counting.Meter()):
        model, batch = case.build(), case.batch()
        (optimizer,) = large.optimizers_for("kfac", model)
        for _ in range(6):
            meter.take()
            model.zero_grad()
            large.loss_of(model, *batch).backward()
            optimizer.step()
    assert (len(steps), sum(step.waits for step in steps)) == (large.ROUND, 1)
    assert (steps[-1].launches, steps[-1].flops) == (meter.counts.launches, meter.counts.flops)
