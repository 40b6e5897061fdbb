"""What only a GPU can show. `pytest --device cuda` runs the other tests on one too."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

from kfacopt import KFAC, stats
from tests import zoo
from tests.distributed.launch import join
from tests.helpers import INTERVALS, UPDATES, Tagger, flat, mlp, tagger_batches, token_loss, train
from tests.privacy.mechanism import private, step_on

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def _cpu_by_default(_seeded_and_in_float64):
    """As in a user's program, so that a tensor made without its device shows."""
    torch.set_default_device(None)


def on_gpu(batches):
    return [(x.cuda(), y.cuda()) for x, y in batches]


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("curvature", ["empirical", "exact"])
def test_training_equals_the_cpus_with_all_state_on_the_device(kind, curvature, update):
    options = {"loss": "cross_entropy", "curvature": curvature, "update": update, **INTERVALS}
    model, batches = Tagger(), tagger_batches(6)
    twin = copy.deepcopy(model).cuda()
    train(model, kind(model, **options), batches)
    train(twin, optimizer := kind(twin, **options), on_gpu(batches))
    assert_close(flat(twin).cpu(), flat(model), rtol=0, atol=1e-6)
    values = [x for state in optimizer.state.values() for x in state.values()]
    assert all(x.is_cuda for x in values if torch.is_tensor(x))


def test_a_step_that_collects_nothing_makes_no_sync(kind):
    model, ((x, y),) = Tagger().cuda(), on_gpu(tagger_batches(1))
    optimizer = kind(model, loss="cross_entropy", factor_every=9, eigen_every=9)
    train(model, optimizer, [(x, y)] * 2)
    before = flat(model)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(flat(model), before)


@pytest.mark.float32
def test_tf32_stays_out_of_the_factors():
    model, x = torch.nn.Linear(256, 8, bias=False).cuda(), torch.randn(512, 256).cuda()
    torch.set_float32_matmul_precision("high")
    try:
        with stats.collect(model, factors := stats.KroneckerFactors()):
            model(x).sum().backward()
        in_tf32 = x.T @ x / 512
    finally:
        torch.set_float32_matmul_precision("highest")
    exact = x.double().T @ x.double() / 512
    assert (factors.result()[""][0] - exact).norm() < (in_tf32 - exact).norm() / 30


def test_inductor(kind):
    torch.compiler.reset()
    model, batches = Tagger().cuda(), on_gpu(tagger_batches(6))
    plain, options = copy.deepcopy(model), {"loss": "cross_entropy", **INTERVALS}
    train(plain, kind(plain, **options), batches)
    train(torch.compile(model, fullgraph=True), kind(model, **options), batches)
    assert_close(flat(model), flat(plain), rtol=0, atol=1e-6)


@pytest.mark.parametrize("wrap", [DDP, fully_shard])
def test_one_nccl_rank_equals_no_wrapper(kind, wrap, tmp_path):
    model, batches = Tagger().cuda(), on_gpu(tagger_batches(6))
    plain, options = copy.deepcopy(model), {"loss": "cross_entropy", **INTERVALS}
    expected = train(plain, kind(plain, **options), batches)
    join(0, 1, tmp_path)
    try:
        wrapped = wrap(model)
        assert train(wrapped, kind(wrapped, **options), batches) == pytest.approx(expected)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    "case", ["lenet", "norms", "padding_idx", "encoder", "bare parameter", "lstm"]
)
def test_per_sample_results_equal_the_cpus(case):
    def results(model, x):
        found = stats.SampleGradients([2, 0]), stats.SampleNorms(), stats.Variance(), stats.Blocks()
        with stats.collect(model, *found):
            zoo.losses_of(model(x)).sum().backward()
        return [one.result() for one in found], step_on(private(model), model, x)

    model, x = zoo.EXACT[case]()
    assert_close(
        results(copy.deepcopy(model).cuda(), x.cuda()), results(model, x), check_device=False
    )


@pytest.mark.float32
def test_no_step_of_a_round_but_one_makes_a_sync():
    model, batch = Tagger().cuda(), on_gpu(tagger_batches(1))
    optimizer = KFAC(model, loss="cross_entropy")
    train(model, optimizer, batch * 74)
    syncs = []
    for x, y in batch * 6:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                optimizer.zero_grad()
                token_loss(model(x), y).backward()
                optimizer.step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        syncs.append(sum("called a synchronizing" in str(warning.message) for warning in caught))
    assert syncs == [1, 0, 0, 0, 0, 0]


def test_a_model_on_two_devices_with_two_forwards_in_a_backward():
    def trained(place):
        model = copy.deepcopy(start)
        model.g.to(place)
        optimizer = KFAC(model, loss="mse", curvature="exact", update="natural", damping=0.1)
        for first, second in batches:
            optimizer.zero_grad()
            (model(first).square().mean() + model(second).square().mean()).backward()
            optimizer.step()
        return flat(model.cpu())

    def wiring(m, x):
        return m.g(m.f(x).tanh().to(m.g.weight.device))

    start = zoo.Net(wiring, f=torch.nn.Linear(3, 4), g=torch.nn.Linear(4, 2))
    batches = torch.randn(5, 2, 6, 3)
    assert_close(trained("cuda"), trained("cpu"))


@pytest.mark.float32
def test_thousands_of_norm_channels_take_little_memory():
    model, x = torch.nn.LayerNorm(30_000).cuda(), torch.randn(8, 30_000).cuda()
    optimizer = KFAC(model, update="normalized")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model(x).sin().mean().backward()
    optimizer.step()
    assert optimizer.state[model.weight]["ready"]
    assert torch.cuda.max_memory_allocated() - before < 2**27


@pytest.mark.float32
def test_the_default_update_on_tensor_cores_stays_near_the_cpus():
    model, batch = mlp(300, 600, 300, 10), (torch.randn(2048, 300), torch.randint(10, (2048,)))
    twin, start = copy.deepcopy(model).cuda(), flat(model)
    train(model, KFAC(model), [batch])
    train(twin, KFAC(twin), on_gpu([batch]))
    assert (flat(twin).cpu() - flat(model)).norm() < 0.15 * (flat(model) - start).norm()


def test_the_fused_step_equals_the_eager_one():
    model, batches = Tagger().cuda(), on_gpu(tagger_batches(6))
    eager = copy.deepcopy(model)
    train(eager, KFAC(eager), batches)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fused=True")
        train(model, KFAC(model, fused=True), batches)
    assert_close(flat(model), flat(eager), rtol=0, atol=1e-6)
