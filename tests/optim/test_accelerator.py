"""The path that a GPU takes, run on any device: its waits, launches, memory and accuracy."""

import copy
import threading
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import models
from benchmarks.costs.counting import Meter, as_on_a_gpu
from kfacopt import KFAC, curvature, devices, internals, stats
from kfacopt.devices import full_precision
from kfacopt.preconditioners.polar import polar
from tests.helpers import (
    INTERVALS,
    UPDATES,
    Tagger,
    assert_same_state,
    assert_same_weights,
    factors,
    flat,
    mlp,
    tagger_batches,
    token_loss,
    train,
)
from tests.zoo import Net

CE = {"loss": "cross_entropy"}


def metered_steps(model, optimizer, batches, micro_batches=1):
    found = []
    with as_on_a_gpu(meter := Meter()):
        for x, y in batches:
            optimizer.zero_grad()
            for _ in range(micro_batches):
                token_loss(model(x), y).backward()
            optimizer.step()
            found.append(meter.take())
    return found


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("curvature", ["empirical", "sampled"])
def test_a_step_waits_once_if_it_collects_and_else_never(kind, update, curvature):
    model = Tagger()
    optimizer = kind(model, update=update, curvature=curvature, **CE, **INTERVALS)
    batches = [(x, y.masked_fill(x == 0, -100)) for x, y in tagger_batches(5)]
    waits = [step.waits for step in metered_steps(model, optimizer, batches, micro_batches=2)]
    assert waits[1:4] == [0, 1, 0]
    assert waits[4] > 0
    assert optimizer.state[model.head.weight]["collections"] == 3


@pytest.mark.float32
def test_the_counts_of_a_settled_round():
    model = models.GPT(20, 8, width=16, depth=4)
    optimizer, batch = KFAC(model, **CE), torch.randint(20, (2, 4, 8))
    train(model, optimizer, [batch] * 74)
    steps = metered_steps(model, optimizer, [batch] * 6)
    assert [step.waits for step in steps] == [1, 0, 0, 0, 0, 0]
    (adamw,) = metered_steps(model, torch.optim.AdamW(model.parameters(), fused=True), [batch] * 2)[
        1:
    ]
    extra = [step.launches - adamw.launches for step in steps]
    assert extra[5] < 560
    assert extra[0] < 3700
    assert len(set(extra[1:])) == 1


def test_roots_by_products_train_as_those_by_eigh_do(monkeypatch):
    model, batches = Tagger(), tagger_batches(6)
    twin = copy.deepcopy(model)
    train(model, KFAC(model, **CE, **INTERVALS), batches)
    monkeypatch.setattr(devices, "CPU", devices.ACCELERATOR)
    monkeypatch.delattr(torch.linalg, "eigh")
    train(twin, KFAC(twin, **CE, **INTERVALS), batches)
    assert_same_weights(twin, model)


class TF32(TorchDispatchMode):
    """Rounds the inputs of products to 11 bits while a GPU would, and notes their rows' lengths."""

    def __init__(self):
        super().__init__()
        self.lengths = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "bmm" in func.__name__ and torch.backends.cuda.matmul.allow_tf32:
            self.lengths |= {max(x.stride()[1:]) for x in args[-2:]}
            if args[-1].dtype == torch.bfloat16:  # which a CPU may be very slow at
                return func(*(x.float() for x in args), **(kwargs or {})).bfloat16()
            bits = ((x.contiguous().view(torch.int32) + 2**12) & -(2**13) for x in args[-2:])
            args = *args[:-2], *(x.view(torch.float32) for x in bits)
        return func(*args, **(kwargs or {}))


@pytest.mark.float32
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 0.05), (torch.bfloat16, 0.15)])
def test_narrow_products_move_a_step_little_on_ill_conditioned_inputs(dtype, bound, monkeypatch):
    monkeypatch.setattr(devices, "CPU", devices.ACCELERATOR._replace(polar_dtype=torch.float32))
    mixing = torch.linalg.qr(torch.randn(64, 64)).Q * torch.logspace(1, -2, 64)
    model, x = mlp(64, 96, 48, 10), torch.randn(512, 64) @ mixing.T + 1
    twin, start, batch = copy.deepcopy(model), flat(model), (x, torch.randint(10, (512,)))
    train(model, KFAC(model, 1e-3, **CE), [batch])
    monkeypatch.setattr(devices, "CPU", devices.ACCELERATOR._replace(polar_dtype=dtype))
    with TF32():
        train(twin, KFAC(twin, 1e-3, **CE), [batch])
    assert 0 < (flat(twin) - flat(model)).norm() < bound * (flat(model) - start).norm()
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.float32
@pytest.mark.parametrize(("update", "traits"), [("natural", "ACCELERATOR"), ("orthogonal", "CPU")])
def test_tf32_is_only_for_the_orthogonal_update_on_a_gpu(update, traits, monkeypatch):
    monkeypatch.setattr("kfacopt.devices.traits", lambda device: getattr(devices, traits))
    model = Tagger()
    with TF32() as mode:
        train(model, KFAC(model, update=update, **CE), tagger_batches(2))
    assert not mode.lengths


@pytest.mark.float32
def test_wide_layers_multiply_rows_that_tensor_cores_take(monkeypatch):
    monkeypatch.setattr(devices, "CPU", devices.ACCELERATOR)
    model = nn.Sequential(mlp(768, 768, 1536, 768), nn.Linear(768, 8).requires_grad_(False))
    optimizer = KFAC(model, factor_every=1)
    with TF32() as mode:
        train(model, optimizer, [torch.randn(2, 3072, 768)] * 2, lambda z, _: z.square().mean())
    assert all(state["ready"] for state in optimizer.state.values() if "ready" in state)
    assert {length % 8 for length in mode.lengths} == {0}


@pytest.mark.skipif(torch.__version__ < "2.9", reason="older versions have one switch")
def test_an_inherited_precision_is_still_inherited_after_a_step():
    before = torch.backends.fp32_precision, torch.backends.cuda.matmul.fp32_precision
    try:
        torch.backends.fp32_precision, torch.backends.cuda.matmul.fp32_precision = "tf32", "none"
        with full_precision([]):
            assert torch.backends.cuda.matmul.fp32_precision == "ieee"
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
        torch.backends.fp32_precision = "ieee"
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    finally:
        torch.backends.fp32_precision, torch.backends.cuda.matmul.fp32_precision = before


def test_one_threads_exit_does_not_end_anothers_exact_products():
    entered, may_leave = threading.Event(), threading.Event()

    def hold():
        with full_precision([torch.device("cuda")], allow_tf32=True):
            entered.set()
            may_leave.wait()

    (thread := threading.Thread(target=hold)).start()
    entered.wait()
    seen = [torch.backends.cuda.matmul.allow_tf32]
    with full_precision([]):
        seen.append(torch.backends.cuda.matmul.allow_tf32)
        may_leave.set()
        thread.join()
        seen.append(torch.backends.cuda.matmul.allow_tf32)
    assert seen == [True, False, False]
    assert torch.get_float32_matmul_precision() == "highest"


def test_the_users_pass_may_go_on_while_a_sent_one_runs(monkeypatch):
    """As on a second device's thread: a call of the user's reports in the midst of a sent pass."""
    model = Net(lambda m, x: m.g(m.f(x)), f=nn.Linear(3, 4, False), g=nn.Linear(4, 2, False))
    optimizer = KFAC(model, lr=0, loss="mse", update="natural", curvature="exact")
    x, other, passes = torch.randn(5, 3), torch.randn(7, 3), []
    aside = model.f(other)  # only the hook below runs its tap

    def interleave(grad):
        passes.append(internals.backward_id())
        if len(passes) == 2:
            with monkeypatch.context() as patch:
                patch.setattr(internals, "backward_id", lambda: passes[0])
                patch.setattr(internals, "will_accumulate", lambda parameter: True)
                aside.grad_fn.apply(torch.ones(7, 4))

    (z := model(x)).register_hook(interleave)
    F.mse_loss(z, torch.zeros(5, 2)).backward()
    optimizer.step()
    bb, aa = (factor[0] for factor in factors(optimizer.state[model.f.weight]))
    rows = torch.cat([x, other])
    torch.testing.assert_close(aa, rows.T @ rows / 12)
    torch.testing.assert_close(bb, model.g.weight.T @ model.g.weight)


@pytest.mark.float32
@pytest.mark.parametrize("shape", [(1, 512), (64, 8)], ids=str)
@pytest.mark.parametrize("loss", ["cross_entropy", "mse"])
def test_a_known_loss_adds_one_tensor_of_the_logits_size(loss, shape, monkeypatch):
    monkeypatch.setattr(devices, "CPU", devices.CPU._replace(chunk_elements=2**13))
    x, y = torch.randn(*shape, 4, dtype=torch.bfloat16), torch.randint(1000, shape)

    def peak(**options):
        model = nn.Linear(4, 1000, dtype=torch.bfloat16)
        optimizer, logits = KFAC(model, **options), model(x)
        criterion = token_loss(logits, y) if loss == "cross_entropy" else logits.square().mean()
        (grad,) = torch.autograd.grad(criterion, logits)
        with Meter() as meter:
            logits.backward(grad)
        optimizer.step()
        assert optimizer.state[model.weight]["ready"]
        return meter.peak / logits.nbytes

    assert 0.5 < peak(loss=loss) - peak() < 1.15


@pytest.mark.parametrize("class_dim", [1, -1])
@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), nn.MSELoss()], ids=str)
def test_logits_in_slices_give_the_same_curvature(loss, class_dim, monkeypatch):
    def trained(model):
        def criterion(z, y):
            masked = y.masked_fill(y == 0, -100)
            return loss(z, z.detach().sin()) if is_mse else loss(z.movedim(class_dim, 1), masked)

        optimizer = KFAC(model, loss=loss, curvature="exact", update="natural", damping=0.1)
        train(model, optimizer, batches, criterion)
        return model

    is_mse, batches = isinstance(loss, nn.MSELoss), tagger_batches(2, size=2)
    model = Net(lambda m, x: m.f(x).movedim(-1, class_dim), f=Tagger())
    whole = trained(copy.deepcopy(model))
    for elements in 40, 15:
        monkeypatch.setattr(devices, "CPU", devices.CPU._replace(chunk_elements=elements))
        assert_same_weights(trained(copy.deepcopy(model)), whole)


@pytest.mark.parametrize("shape", [(8000,), (40, 200)], ids=str)
def test_a_large_batchs_factors_come_from_a_sample_of_its_rows(shape):
    def collected(max_patches):
        optimizer = KFAC(twin := copy.deepcopy(model), max_patches=max_patches)
        with Meter() as meter:
            twin(x).square().mean().backward()
        optimizer.step()
        return factors(optimizer.state[twin.weight]), meter.counts.flops.total()

    model, x = nn.Linear(6, 5), torch.randn(*shape, 6) * torch.arange(6)
    (whole, all_flops), (sampled, flops) = collected(None), collected(250)
    assert flops < 0.6 * all_flops
    for estimate, exact in zip(sampled, whole, strict=True):
        assert 0 < (estimate - exact).norm() < 0.2 * exact.norm()


@pytest.mark.parametrize("fault", ["overflows", "all ignored"])
def test_a_batch_that_counts_for_nothing_is_left_out(kind, fault):
    model, x, y = nn.Linear(3, 2, bias=False), torch.randn(4, 3), torch.randint(2, (4,))
    optimizer = kind(model, 0, factor_every=1, eigen_every=2, curvature="sampled", **CE)
    train(model, optimizer, [(x, y)])
    kept = {k: v.clone() for k, v in optimizer.state[model.weight].items() if torch.is_tensor(v)}
    bad = (x * torch.inf, y) if fault == "overflows" else (x, y * 0 - 100)
    optimizer.zero_grad()
    F.cross_entropy(model(bad[0]), bad[1]).backward()
    model.weight.grad.fill_(1)
    with (
        pytest.warns(RuntimeWarning, match="not finite") if fault == "overflows" else nullcontext()
    ):
        optimizer.step()
    state = optimizer.state[model.weight]
    assert state["collections"] == 1
    assert all(torch.equal(state[k], kept[k]) for k in kept.keys() - {"momentum", "history"})


def test_saving_between_steps_changes_no_result(kind):
    model, batches = Tagger(), [tagger_batches(1, size)[0] for size in (8, 2, 30, 4, 9, 1, 7)]
    twin, options = copy.deepcopy(model), {"factor_every": 1, "eigen_every": 5, **CE}
    train(twin, unsaved := kind(twin, **options), batches)
    optimizer = kind(model, **options)
    for batch in batches:
        train(model, optimizer, [batch])
        optimizer.state_dict()
    assert_same_state(optimizer.state_dict(), unsaved.state_dict())


@pytest.mark.skipif(torch.__version__ < "2.9", reason="older versions have one switch")
def test_the_older_tf32_switch_can_still_be_read_after_a_step():
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    before = [backend.fp32_precision for backend in backends]
    try:
        torch.set_float32_matmul_precision("medium")
        torch.backends.cuda.matmul.allow_tf32 = True
        with full_precision([]):
            assert not torch.backends.cuda.matmul.allow_tf32
        assert torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
        for backend, value in zip(backends, before, strict=True):
            backend.fp32_precision = value


def test_cudnn_is_asked_for_no_backward_in_eval_mode_and_no_second_derivative(monkeypatch):
    def lstm(*args):
        modes.append(args[6] if torch.backends.cudnn.enabled else "plain")
        return torch.lstm(*args)

    monkeypatch.setattr(torch._VF, "lstm", lstm, raising=False)
    core, x, modes = nn.LSTM(2, 3, 2, dropout=0.1, batch_first=True), torch.randn(4, 5, 2), []
    model = Net(lambda m, x: m.core(x)[0][:, -1], core=core)
    curvature.fit(model, [(x, torch.randint(3, (4,)))], "cross_entropy", samples=1)
    assert (set(modes) - {"plain"}, core.dropout) == ({True}, 0.1)
    modes.clear()
    stats.hessian_diagonal(model, x, lambda z: z.square().mean(), samples=1)
    assert modes == ["plain"]


@pytest.mark.float32
@pytest.mark.parametrize("decay", [0.5, 1, 2])
def test_polar_in_bfloat16_points_nearly_as_in_float32(decay, monkeypatch):
    left, right = (torch.linalg.qr(torch.randn(size, 48)).Q for size in (48, 96))
    x = (left * torch.arange(1.0, 49) ** -decay @ right.T).unsqueeze(0)
    exact = polar(x)
    monkeypatch.setattr(devices, "CPU", devices.ACCELERATOR)
    rounded = polar(x)
    assert rounded.dtype == torch.float32
    assert 0.95 < F.cosine_similarity(rounded.flatten(), exact.flatten(), dim=0) < 1
