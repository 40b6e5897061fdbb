"""The counts of operations and memory behind the cost estimates."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks.costs import counting, estimate, kernels, large

pytestmark = pytest.mark.float32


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


@pytest.mark.skipif(torch.__version__ < "2.11", reason="counts through a newer inductor's hook")
def test_fused_passes_are_counted_as_one_kernel_and_a_product_as_another():
    def step(x):
        return (x.sin() * x + 1) @ x.T

    x, meter = torch.ones(40, 20), counting.Meter()
    kernels.counting_compiler(meter)(make_fx(step, tracing_mode="fake")(x).forward)(x)
    assert (meter.counts.launches, meter.counts.flops["tf32"]) == (2, 2 * 40 * 40 * 20)
