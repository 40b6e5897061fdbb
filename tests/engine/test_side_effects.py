"""Our passes, a failed pass, an interrupt and a second thread all leave nothing behind."""

import copy
import gc
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from kfacopt import KFAC, stats
from kfacopt.diagnostics import diagnose
from kfacopt.engine import compiled
from kfacopt.privacy import PrivateOptimizer
from tests.helpers import assert_same_weights, flat, hook_count, mlp, train
from tests.zoo import Net

CE = {"loss": "cross_entropy"}


class OverwritesItsInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0].data.mul_(2 * grad)


class OverwritesItsOutput(torch.autograd.Function):
    """Which the next layer has as its input."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0].data.mul_(grad)


class FreesItsContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slopes = [x.cos()]
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        slope = ctx.slopes.pop()
        del ctx.slopes
        return slope.mul_(grad)


class KeepsARecord(torch.autograd.Function):
    """Whose tensor has an attribute, as a quantized one has its scale."""

    @staticmethod
    def forward(ctx, x):
        ctx.record = SimpleNamespace(half=x / 2)
        ctx.record.half.scale = 4
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return ctx.record.half.mul_(ctx.record.half.scale * grad)


FUSED = {
    "record": (KeepsARecord.apply, torch.square),
    "input": (OverwritesItsInput.apply, torch.square),
    "output": (OverwritesItsOutput.apply, torch.exp),
    "context": (FreesItsContext.apply, torch.sin),
    "checkpointed": (
        lambda h: checkpoint(OverwritesItsInput.apply, h, use_reentrant=False),
        torch.square,
    ),
}


@pytest.fixture(params=FUSED)
def twins(request):
    """A model with a fused activation, and the same with torch's own."""
    parts = {"f": nn.Linear(4, 5), "g": nn.Linear(5, 3)}
    return [
        Net(lambda m, x, act=act: m.g(act(m.f(x))), **copy.deepcopy(parts))
        for act in FUSED[request.param]
    ]


def batch():
    return torch.randn(8, 4), torch.randint(3, (8,))


@pytest.mark.parametrize("options", [{}, {"update": "natural", "curvature": "exact"}], ids=str)
def test_a_kernel_that_reuses_memory_trains_as_torchs_own(kind, twins, options):
    data = [batch()] * 2
    for model in twins:
        train(model, kind(model, 1e-3, damping=0.1, **CE, **options), data)
    assert_close(*([p.grad for p in model.parameters()] for model in twins))
    assert_same_weights(*twins)


def test_it_has_the_same_statistics_and_private_step(twins):
    x, y = batch()

    def results(model):
        with stats.collect(model, own := stats.SampleGradients()):
            F.cross_entropy(model(x), y).backward()
        with stats.collect(model, diagonal := stats.Diagonal()):
            stats.backward_ggn(model(x), "cross_entropy")
        grads = [p.grad.clone() for p in model.parameters()]
        trace = diagnose(model, [(x, y)], "cross_entropy").total["fisher/trace"]
        sizes = {"max_norm": 0.1, "noise_multiplier": 0, "expected_batch_size": 8}
        private = PrivateOptimizer(torch.optim.SGD(model.parameters(), 1), model, **sizes)
        private.zero_grad()
        private.backward(lambda one: F.cross_entropy(model(one[0]), one[1]), (x, y))
        private.step()
        return grads, own.result(), diagonal.result(), trace, flat(model)

    assert_close(*map(results, twins))


@pytest.mark.parametrize("name", ["grad", "main_grad"])
def test_a_kernel_that_adds_to_grad_itself_does_so_once(name):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gain):
            ctx.save_for_backward(x, gain)
            return x * gain

        @staticmethod
        def backward(ctx, grad):
            x, gain = ctx.saved_tensors
            getattr(gain, name).add_((grad * x).sum(0))
            return grad * gain, None

    gain, (x, y) = nn.Parameter(torch.ones(3)), batch()
    model = Net(lambda m, x: Scale.apply(m.f(x), m.gain), f=nn.Linear(4, 3), gain=gain)
    optimizer = KFAC(model, **CE)
    setattr(gain, name, torch.zeros(3))
    F.cross_entropy(model(x), y).backward()
    optimizer.close()
    (expected,) = torch.autograd.grad(F.cross_entropy(model.f(x) * gain, y), gain)
    assert_close(getattr(gain, name), expected)


def test_retained_gradients_are_the_users_alone():
    def wiring(m, x):
        kept.append(inner := m.f(x).relu())
        inner.retain_grad()
        kept.append(logits := m.g(2 * inner))
        return logits

    def retained():
        kept.clear()
        model(x).retain_grad()
        F.cross_entropy(kept[-1], y).backward()
        return [tensor.grad for tensor in kept]

    model, (x, y), kept = Net(wiring, f=nn.Linear(4, 5), g=nn.Linear(5, 3)), batch(), []
    expected, optimizer = retained(), KFAC(model, **CE)
    assert_close(retained(), expected)
    optimizer.close()
    gc.collect()
    assert "retain_grad" not in vars(torch.Tensor)


class Quantizer:
    """As TransformerEngine's, it is callable, and records the largest gradient."""

    def __init__(self):
        self.amax = torch.zeros(())

    def __call__(self, grad):
        self.amax.clamp_min_(grad.abs().max())
        return grad


class Quantized(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, quantizer):
        ctx.quantizer = quantizer
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.quantizer(grad), None


def test_a_quantizer_sees_the_users_gradient_alone():
    def largest(**options):
        train(model := copy.deepcopy(start), KFAC(model, **options), batches)
        return model.quantizer.amax

    parts = {"f": mlp(4, 8), "g": mlp(8, 3), "quantizer": Quantizer()}
    start, batches = Net(lambda m, x: m.g(Quantized.apply(m.f(x), m.quantizer)), **parts), [batch()]
    assert 0 < largest(**CE) == largest()


@pytest.mark.parametrize("copies", [False, True])
def test_a_replica_of_data_parallel_runs_on_its_own_weights(copies):
    optimizer = KFAC(layer := nn.Linear(3, 2))
    replica = (copy.deepcopy(layer) if copies else layer)._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros(2, 3), torch.zeros(2)
    assert not replica(torch.ones(1, 3)).any()
    optimizer.close()


def test_so_is_that_of_an_activation_which_a_module_stores():
    def forward(m, x):
        m.hidden = m.f(x).tanh()
        m.hidden.retain_grad()
        return m.g(2 * m.hidden)

    model, (x, y) = Net(forward, f=nn.Linear(4, 5), g=nn.Linear(5, 3)), batch()
    F.cross_entropy(model(x), y).backward()
    expected = model.hidden.grad
    with stats.collect(model, stats.SampleGradients()):
        F.cross_entropy(model(x), y).backward()
    assert_close(model.hidden.grad, expected)


def raises(error):
    def hook(*_):
        raise error

    return hook


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("layer", [0, 2])
@pytest.mark.parametrize("curvature", ["sampled", "empirical"])
def test_a_backward_pass_that_fails(kind, curvature, layer, error):
    model, (x, y) = mlp(4, 5, 3), batch()
    twin = copy.deepcopy(model)
    optimizer = kind(model, curvature=curvature, **CE)
    with model[layer].weight.register_hook(raises(error)), pytest.raises(error):
        F.cross_entropy(model(10 * x), y).backward()
    train(model, optimizer, [(x, y)])
    train(twin, kind(twin, curvature=curvature, **CE), [(x, y)])
    assert torch.equal(flat(model), flat(twin))


def test_a_step_that_fails_still_collects_next_time(monkeypatch):
    model, data = mlp(4, 5, 3), [batch()]
    optimizer = KFAC(model)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(torch.linalg, "eigh", raises(KeyboardInterrupt))
        train(model, optimizer, data)
    train(model, optimizer, data)
    assert optimizer.state[model[0].weight]["adam_steps"] == 0
    assert optimizer.state[model[0].weight]["collections"] == 2


def encoder():
    return nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)


@pytest.mark.parametrize("user", ["optimizer", "statistics"])
def test_an_interrupt_inside_attention(user, monkeypatch):
    model, x = encoder(), torch.randn(2, 3, 4)
    monkeypatch.setattr(F, "scaled_dot_product_attention", raises(KeyboardInterrupt))
    optimizer = KFAC(model) if user == "optimizer" else None
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        if optimizer:
            model(x)
        with stats.collect(model):
            model(x)
    assert not _get_current_function_mode_stack()
    del optimizer
    gc.collect()
    assert not hook_count(model)
    assert not compiled._eager_holders
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_second_thread_that_runs_the_model_meanwhile(mode):
    model, x = encoder(), torch.randn(2, 3, 4)
    twin, errors, main = copy.deepcopy(model), [], threading.current_thread()
    paused, may_go_on = threading.Event(), threading.Event()

    def other():
        try:
            with mode():
                model(x)
        except Exception as error:
            errors.append(error)

    def pause(*_):
        """The other thread stays inside the model through whole steps."""
        if threading.current_thread() is not main:
            paused.set()
            may_go_on.wait()

    options, data = {"loss": "mse", "factor_every": 1}, [(x, x.sin())] * 3
    optimizer = KFAC(model, **options)
    model.linear1.register_forward_hook(pause)
    (thread := threading.Thread(target=other)).start()
    paused.wait()
    train(model, optimizer, data, F.mse_loss)
    may_go_on.set()
    thread.join()
    train(twin, KFAC(twin, **options), data, F.mse_loss)
    assert not errors
    assert optimizer.state[model.linear1.weight]["collections"] == 3
    assert torch.equal(flat(model), flat(twin))


@pytest.mark.parametrize("model", [nn.Linear(2, 2).requires_grad_(False), nn.LazyLinear(2)])
def test_a_refused_collection_says_why(model):
    with pytest.raises(ValueError, match=r"no trainable|lazy"), stats.collect(model):
        pass
    assert not compiled._eager_holders
