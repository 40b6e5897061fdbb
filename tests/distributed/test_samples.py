"""DP-SGD and the mean gradient on two ranks."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

from kfacopt import stats
from tests import zoo
from tests.distributed.launch import device, join, launch
from tests.helpers import Tagger, mlp, tagger_batches
from tests.privacy.mechanism import clipped, gradient_rows, private, step_on

SPLITS = [(3, 3), (0, 6), (6, 0), (1, 5)]


def tagger_and_batch():
    torch.manual_seed(0)
    model = Tagger()
    model.register_buffer("constant", torch.ones(1))  # DDP would broadcast it in a forward
    return model, tagger_batches(1, size=6)[0][0]


def sums(rank, **options):
    """For each split of the batch: the sum over all of it, and with each example left out."""
    model, x = (part.to(device()) for part in tagger_and_batch())
    model = DDP(model)
    model(x).sum().backward()  # a public warm-up leaves DDP with a collective still to make
    optimizer, index = private(model, **options), torch.arange(6)
    return torch.stack([
        torch.stack([step_on(optimizer, model, x[own[own != out]]) for out in range(-1, 6)])
        for own in (index.split(split)[rank] for split in SPLITS)
    ])  # fmt: skip


def error_of(action):
    with pytest.raises((RuntimeError, ValueError)) as caught:
        action()
    return str(caught.value)


def everything(rank, size, folder):
    public = torch.randint(7, (4, 5), generator=torch.Generator().manual_seed(rank))
    found = {
        "plain": sums(rank),
        "whitened": sums(rank, whiten=[public], loss="cross_entropy", class_dim=-1, whiten_every=7),
    }
    model = DDP(nn.Linear(200, 200).to(device()))
    optimizer = private(
        model, max_norm=1, noise_multiplier=2, expected_batch_size=4, dataset_size=8
    )
    found["drawn"] = set()
    for batch in optimizer.loader(range(8), steps=40):
        found["noise"] = step_on(optimizer, model, torch.zeros(len(batch), 200, device=device()))
        found["drawn"].update(batch.tolist())
    found["ledger"] = optimizer.state_dict()["param_groups"][0]["privacy_ledger"]

    (batch,) = optimizer.loader(list(range(8))[:: 1 - 2 * rank], 1)
    x = torch.zeros(len(batch), 200, device=device())
    found["shuffled"] = error_of(lambda: step_on(optimizer, model, x))

    torch.manual_seed(rank)
    found["apart"] = error_of(private(mlp(3, 2).to(device()), process_group="all").step)

    model, x = (part.to(device()) for part in tagger_and_batch())
    optimizer = private(wrapper := DDP(model))
    optimizer.backward(lambda one: zoo.losses_of(wrapper(one)), x.split([2, 4])[rank])
    found["function"] = step_on(optimizer, wrapper)

    model, x = mlp(3, 2).to(device()), zoo.noise(3).to(device())
    found["unlike"] = error_of(lambda: private(model, max_norm=1 + rank, process_group="all"))
    found["static"] = error_of(lambda: private(DDP(mlp(3, 2).to(device()), static_graph=True)))
    wrapper = DDP(model := mlp(3, 2).to(device()))
    found["inner"] = error_of(lambda: step_on(private(model), wrapper, x))

    model, x = (part.to(device()) for part in tagger_and_batch())
    batches = [
        (own, own[:, :, None].double()) for own in x.split([1, 2, 3])[2 * rank :][: 2 - rank]
    ]
    found["mean"] = stats.mean_gradient(DDP(model), batches, squared_error)
    return found


def squared_error(logits, target):
    return F.mse_loss(logits, target.expand_as(logits))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return launch(everything, 2, tmp_path_factory.mktemp("samples"))


def test_the_sum_is_that_of_one_process_on_every_rank(ranks):
    expected = clipped(gradient_rows(*tagger_and_batch()).values(), 0.1)
    assert_close(ranks[0]["plain"][:, 0], expected.expand(len(SPLITS), -1))
    assert_close(ranks[0]["function"], expected)
    for key in "plain", "whitened", "noise", "function":
        assert torch.equal(ranks[0][key], ranks[1][key])


@pytest.mark.parametrize("key", ["plain", "whitened"])
def test_one_example_moves_the_sum_by_the_bound(ranks, key):
    whole, without = ranks[0][key].split([1, 6], dim=1)
    assert_close((whole - without).norm(dim=2), torch.full((len(SPLITS), 6), 0.1))


def test_noise_and_steps_count_once_and_the_shares_are_disjoint(ranks):
    assert ranks[0]["noise"].std() == pytest.approx(0.5, rel=0.022)
    assert [own["drawn"] for own in ranks] == [{0, 2, 4, 6}, {1, 3, 5, 7}]
    assert ranks[0]["ledger"] == ranks[1]["ledger"]
    assert "0.5, 2.0, true, 40]" in ranks[0]["ledger"]


def test_refusals(ranks):
    for own in ranks:
        assert "max_norm is" in own["unlike"]
        assert "the data set given to loader" in own["shuffled"]
        assert "the fingerprint of the weights" in own["apart"]
        assert "static_graph" in own["static"]
        assert "the DDP wrapper" in own["inner"]


def test_the_mean_gradient_is_over_all_ranks(ranks):
    model, x = tagger_and_batch()
    (loss := squared_error(model(x), x[:, :, None].double())).backward()
    for own in ranks:
        assert_close(own["mean"], (loss, {name: p.grad for name, p in model.named_parameters()}))


def loader_before_the_group(rank, size, folder):
    """Return how often each example was in a step, and the error for a batch drawn too early."""
    model = nn.Linear(8, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = private(
        model, max_norm=1, expected_batch_size=8, dataset_size=8, process_group="all"
    )
    (early,) = loader = optimizer.loader(torch.eye(8))
    join(rank, size, folder)
    model.to(device())
    error = error_of(lambda: step_on(optimizer, model, early))
    optimizer.zero_grad()
    return 8 * step_on(optimizer, model, *loader, losses_of=torch.sum), error


def test_a_loader_finds_its_share_when_it_draws(tmp_path):
    for counts, error in launch(loader_before_the_group, 2, tmp_path, joins=False):
        assert_close(counts, torch.ones(8))
        assert "drawn for 1 rank(s), but there are 2" in error
