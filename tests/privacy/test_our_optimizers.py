"""A wrapped KFAC, EKFAC or DiagGGN steps by the noised gradient alone."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests import zoo
from tests.helpers import Adapted, Tagger, assert_same_state, assert_same_weights, flat, mlp, train
from tests.privacy.mechanism import private, released, saved, step_on


@pytest.mark.parametrize("gives_model", [True, False])
def test_the_step_orthogonalises_the_released_gradient(kind, gives_model):
    model, x = nn.Linear(6, 4, bias=False), torch.randn(32, 6) * torch.tensor([3, 2, 1, 1, 1, 1])
    inner = kind(model if gives_model else model.parameters(), 0.1, loss="mse")
    before = model.weight.detach().clone()
    gradient = step_on(private(model, inner), model, x).view(4, 6)
    left, _, right = torch.linalg.svd(gradient, full_matrices=False)
    step = before - model.weight.detach()
    assert F.cosine_similarity(step.flatten(), (left @ right).flatten(), dim=0) > 0.95
    assert F.cosine_similarity(gradient.flatten(), (left @ right).flatten(), dim=0) < 0.9
    assert step.square().mean().sqrt() == pytest.approx(0.7 * 0.1)
    assert inner.summary().shares["only orthogonalised"] == 1


@pytest.mark.parametrize("update", ["orthogonal", "normalized"])
@pytest.mark.parametrize("case", ["tagger", "adapter", "lenet"])
def test_nothing_but_the_released_gradients_reaches_the_state(kind, update, case):
    """A twin that sees no example, and is handed those gradients, ends up the same."""
    cases = {"tagger": (Tagger(), zoo.ids(5)), "adapter": (Adapted(30, 20), zoo.noise(30))}
    model, x = cases.get(case) or zoo.EXACT[case]()
    twin, start = copy.deepcopy(model), flat(model)
    inner, blind = (kind(m, update=update, loss="mse") for m in (model, twin))
    optimizer = private(model, inner)
    private(twin, blind).close()
    for step in range(40):
        optimizer.backward(lambda one: zoo.losses_of(model(one)), x[: 1 + step % 3])
        optimizer.step()
        for p, other in zip(model.parameters(), twin.parameters(), strict=True):
            other.grad = None if p.grad is None else p.grad.clone()
        blind.step()
    assert_same_weights(model, twin, atol=0)
    assert_same_state(
        inner.state_dict(), blind.state_dict() | {"param_groups": saved(inner)["param_groups"]}
    )
    assert flat(model).isfinite().all()
    assert (flat(model) - start).norm() > 0 < released(model).norm()
    assert inner.summary().shares["whitened"] == 0 < inner.summary().coverage


def test_a_resume_takes_the_same_step(kind):
    def start():
        torch.manual_seed(0)
        model = Tagger()
        return model, private(model, kind(model.parameters(), loss="cross_entropy"))

    (model, optimizer), (twin, resumed), x = start(), start(), zoo.ids(5)
    for _ in range(3):
        step_on(optimizer, model, x)
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(saved(optimizer))
    step_on(optimizer, model, x)
    step_on(resumed, twin, x)
    assert_same_weights(model, twin, atol=1e-12)


def test_they_never_hold_private_curvature(kind):
    model, x, y = mlp(3, 4, 3), torch.randn(8, 3), torch.randint(3, (8,))
    used = kind(model, loss="cross_entropy")
    train(model, used, [(x, y)])
    with pytest.raises(ValueError, match="curvature from earlier batches"):
        private(model, used)
    used.close()
    with pytest.raises(ValueError, match="natural"):
        private(model, kind(model, loss="cross_entropy", update="natural"))

    optimizer = private(model, inner := kind(model, loss="cross_entropy"))
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match="curvature from earlier batches"):
        optimizer.load_state_dict(before | {"state": used.state_dict()["state"]})
    assert_same_state(optimizer.state_dict(), before)
    inner.load_state_dict(used.state_dict())
    with pytest.raises(ValueError, match="curvature from earlier batches"):
        optimizer.step()
