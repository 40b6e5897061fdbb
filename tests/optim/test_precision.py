"""Loss scaling, autocast, low-precision weights and TF32, on the CPU and on any GPU."""

import copy
import warnings

import pytest
import torch
from torch import nn

from kfacopt import KFAC
from kfacopt.devices import full_precision
from tests.helpers import (
    INTERVALS,
    UPDATES,
    Tagger,
    assert_same_weights,
    factors,
    flat,
    tagger_batches,
    token_loss,
    train,
)
from tests.zoo import Net

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
OPTIONS = {"loss": "cross_entropy", "lr": 0.01, **INTERVALS}


def on(device, batches):
    return [(x.to(device), y.to(device)) for x, y in batches]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("curvature", ["empirical", "sampled"])
def test_grad_scaler_with_clipping_and_overflows(kind, curvature, update, device):
    model, batches = Tagger().to(device), on(device, tagger_batches(7))
    plain = copy.deepcopy(model)
    for net in plain, model:
        scaler = torch.amp.GradScaler(device, growth_interval=2, enabled=net is model)
        told = {"damping": 0.1} if update == "natural" else {}
        optimizer = kind(net, curvature=curvature, update=update, **OPTIONS, **told)
        for step, (x, y) in enumerate(batches):
            for factor in [torch.inf, 1] if net is model and step in (0, 3, 4) else [1]:
                scaler.scale(token_loss(net(x), y) * factor).backward()
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(net.parameters(), 0.3)
                scaler.step(optimizer)
                scaler.update()
                net.zero_grad()
    assert_same_weights(model, plain)


@pytest.mark.float32
def test_the_older_spelling_of_grad_scaler():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scaler = torch.cuda.amp.GradScaler()
    # Without a GPU it is disabled, and this shows only that its scale of 1 is read.
    device = "cuda" if scaler.is_enabled() else "cpu"
    model, batches = Tagger().to(device), on(device, tagger_batches(1))
    plain, options = copy.deepcopy(model), {"update": "natural", "damping": 0.1, "lr": 0.1}
    train(plain, KFAC(plain, **options), batches)
    optimizer, ((x, y),) = KFAC(model, grad_scaler=scaler, **options), batches
    scaler.scale(token_loss(model(x), y)).backward()
    scaler.step(optimizer)
    assert_same_weights(model, plain, atol=1e-5)


@pytest.mark.float32
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("curvature", ["empirical", "sampled"])
@pytest.mark.parametrize("mode", ["float16", "bfloat16", "bfloat16 weights"])
def test_low_precision_stays_close(kind, curvature, mode, device):
    model, batches = Tagger().to(device), on(device, tagger_batches(12, size=64))
    plain, start = copy.deepcopy(model), flat(model)
    options = OPTIONS | {"curvature": curvature, "lr": 0.03}
    expected = train(plain, kind(plain, **options), batches)
    dtype, autocast = getattr(torch, mode.split()[0]), "weights" not in mode
    optimizer = kind(model if autocast else model.to(dtype), **options)
    scaler = torch.amp.GradScaler(device, init_scale=1024, enabled=mode == "float16")
    for x, y in batches:
        optimizer.zero_grad()
        # Backward and step sit inside autocast on purpose: some loops have them there.
        with torch.autocast(device, dtype, enabled=autocast):
            loss = token_loss(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
        scaler.update()
    assert loss.item() == pytest.approx(expected[-1], rel=0.03)
    assert torch.cosine_similarity(flat(model) - start, flat(plain) - start, dim=0) > 0.95
    held = [v for state in optimizer.state.values() for v in state.values() if torch.is_tensor(v)]
    assert {(tensor.dtype, tensor.device.type) for tensor in held} == {(torch.float32, device)}


@pytest.mark.float32
def test_an_input_overwritten_under_autocast():
    def wiring(m, x):
        x = x.clone()
        x += m.f(x)
        return x

    model, x = Net(wiring, f=nn.Linear(4, 4, bias=False)), torch.randn(6, 4).bfloat16().float()
    optimizer = KFAC(model, update="natural")
    with torch.autocast("cpu", torch.bfloat16):
        model(x).square().sum().backward()
    optimizer.step()
    torch.testing.assert_close(factors(optimizer.state[model.f.weight])[1][0], x.T @ x / 6)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="older versions have one switch")
@pytest.mark.parametrize("switch", ["overall", "allow_tf32", "fp32_precision"])
def test_reduced_matmul_precision_is_lifted_and_put_back(switch):
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    original = [backend.fp32_precision for backend in backends]
    try:
        if switch == "overall":
            torch.set_float32_matmul_precision("medium")
        else:
            setattr(backends[0], switch, True if switch == "allow_tf32" else "tf32")
        before = [backend.fp32_precision for backend in backends]
        with full_precision([]):
            assert [backend.fp32_precision for backend in backends] == ["ieee", "ieee"]
            assert not backends[0].allow_tf32
        assert [backend.fp32_precision for backend in backends] == before
        assert switch == "fp32_precision" or backends[0].allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
        for backend, value in zip(backends, original, strict=True):
            backend.fp32_precision = value


@needs_cuda
@pytest.mark.parametrize("curvature", ["empirical", "exact"])
def test_a_model_moved_to_the_gpu_follows_the_cpu(kind, curvature):
    model, batches = Tagger(), tagger_batches(7)
    plain = copy.deepcopy(model)
    train(plain, kind(plain, curvature=curvature, **OPTIONS), batches)
    optimizer = kind(model, curvature=curvature, **OPTIONS)
    train(model, optimizer, batches[:3])
    train(model.cuda(), optimizer, on("cuda", batches[3:]))
    assert_same_weights(model.cpu(), plain, atol=1e-6)
