"""What a step allocates, keeps, waits for and compiles."""

import copy
import gc
import weakref
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from kfacopt import EKFAC, KFAC, devices
from tests.helpers import INTERVALS, Tagger, assert_same_weights, tagger_batches, token_loss, train

CE = {"loss": "cross_entropy"}


class Log(TorchDispatchMode):
    """How often each operation ran, the largest result, and whose memory is still in use."""

    def __init__(self):
        super().__init__()
        self.names, self.largest, self.storages = Counter(), 0, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.names[func.__name__.split(".")[0]] += 1
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor):
                self.note(tensor)
        return result

    def note(self, tensor):
        storage = tensor.untyped_storage()
        self.largest = max(self.largest, storage.nbytes() // tensor.element_size())
        self.storages[StorageWeakRef(storage)] = storage.nbytes()

    def live_bytes(self):
        return sum(size for storage, size in self.storages.items() if not storage.expired())


@pytest.fixture
def _no_cycle_collection():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    "options", [{}, {"update": "normalized"}, {"update": "natural", "kl_clip": 0.1}]
)
def test_a_step_that_collects_nothing_never_waits_for_the_device(kind, options):
    model, ((x, y),) = Tagger(), tagger_batches(1)
    optimizer = kind(model, factor_every=9, eigen_every=9, **CE, **options)
    train(model, optimizer, [(x, y)])
    with Log() as log:
        token_loss(model(x), y).backward()
        optimizer.step()
    assert not log.names.keys() & {"_local_scalar_dense", "_linalg_eigh", "_to_copy", "nonzero"}

    # The meta device has no values to wait for and mixes with no other, so both would raise.
    for parameter in model.parameters():
        torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().to("meta")))
    token_loss(model(x.to("meta")), y.to("meta")).backward()
    optimizer.step()
    assert optimizer.state[model.head.weight]["momentum"].is_meta


def repeated(depth):
    """Blocks of the same shapes: a grouped layer, a norm, a plain layer and one left to AdamW."""
    kinds = partial(nn.Conv1d, 4, 4, 1, groups=2), partial(nn.GroupNorm, 1, 4)
    kinds += partial(nn.Linear, 3, 3), nn.PReLU
    return nn.Sequential(*(build() for _ in range(depth) for build in kinds))


UPDATES = [
    {"weight_decay": 0.1},
    {"update": "normalized"},
    {"update": "natural", "kl_clip": 1e-6, "damping": 0.1},
]


@pytest.mark.parametrize("options", UPDATES)
def test_a_steps_operations_grow_with_shapes_and_not_with_layers(kind, options):
    def operations(depth):
        model, batch = repeated(depth), (torch.randn(5, 4, 3), torch.randn(5, 4, 3))
        optimizer = kind(model, loss="mse", factor_every=9, eigen_every=9, **options)
        train(model, optimizer, [batch] * 2, F.mse_loss)
        with Log() as log:
            optimizer.step()
        return log.names

    assert operations(3) == operations(8)


def test_a_bucket_of_thin_layers_is_sized_by_their_factors(monkeypatch):
    monkeypatch.setattr(devices, "BATCH_ELEMENTS", 2 * 64**2)
    monkeypatch.setattr(devices, "CPU", devices.CPU._replace(bucket_weight=1))
    model = nn.Sequential(*(nn.Linear(*shape, bias=False) for shape in [(64, 2), (2, 64)] * 8))
    optimizer = KFAC(model, factor_every=9, eigen_every=9)
    train(model, optimizer, [torch.randn(2, 5, 64)] * 2, F.mse_loss)
    with Log() as log:
        optimizer.load_state_dict(optimizer.state_dict())  # which forms the buckets again
        optimizer.step()
    assert log.largest == devices.BATCH_ELEMENTS


@pytest.mark.parametrize("options", UPDATES)
def test_layers_step_together_as_they_would_alone(kind, options, monkeypatch):
    def trained(model):
        first = list(model[:5].parameters())  # parts a layer from others of its shape
        groups = [{"params": first, "lr": 0.02}, {"params": model[5:].parameters()}]
        optimizer = kind(groups, model=model, loss="mse", **INTERVALS, **options)
        train(model, optimizer, batches, F.mse_loss)
        return model

    model, batches = repeated(4), [(torch.randn(9, 4, 3), torch.randn(9, 4, 3)) for _ in range(5)]
    model[10].bias.requires_grad_(False)
    together = trained(copy.deepcopy(model))
    monkeypatch.setattr(devices, "BATCH_ELEMENTS", 1)
    assert_same_weights(together, trained(model))


@pytest.mark.parametrize("options", UPDATES)
def test_a_layer_that_sits_a_step_out_leaves_its_bucket_as_it_would_alone(
    kind, options, monkeypatch
):
    def trained(layers):
        optimizer = kind(layers, curvature="empirical", **INTERVALS, **options)
        for step, x in enumerate(batches):
            layers[2].bias.requires_grad_(step != 5)
            used = nn.Sequential(*(layer for i, layer in enumerate(layers) if i != step % 3))
            train(used, optimizer, [(x, x.sin())], F.mse_loss)
        return layers

    layers, batches = nn.ModuleList(nn.Linear(3, 3) for _ in range(4)), torch.randn(9, 8, 3)
    together = trained(copy.deepcopy(layers))
    monkeypatch.setattr(devices, "BATCH_ELEMENTS", 1)
    assert_same_weights(together, trained(layers))


@pytest.mark.parametrize("in_place", [False, True])
def test_state_that_was_offloaded_and_brought_back_is_still_used(kind, in_place):
    model, batches = repeated(3), torch.randn(6, 2, 9, 4, 3)
    twin = copy.deepcopy(model)
    train(twin, kind(twin, loss="mse", **INTERVALS), batches, F.mse_loss)
    optimizer = kind(model, loss="mse", **INTERVALS)
    for batch in batches:
        train(model, optimizer, [batch], F.mse_loss)
        for state in optimizer.state.values():
            for key in [key for key, value in state.items() if torch.is_tensor(value)]:
                if in_place:
                    state[key].data = state[key].clone()
                else:
                    state[key] = state[key].clone()
    assert_same_weights(model, twin, atol=0)


@pytest.mark.float32
@pytest.mark.parametrize("update", ["orthogonal", "natural"])
def test_a_convolution_is_never_unfolded_whole(kind, update):
    model, x = nn.Conv2d(8, 2, 5, padding=2), torch.randn(64, 8, 32, 32)
    optimizer = kind(model, loss="mse", update=update)
    with Log() as log:
        train(model, optimizer, [(x, None)], lambda z, _: z.square().mean())
    assert log.largest < 25 * x.numel() / 3


@pytest.mark.float32
@pytest.mark.parametrize("positions", [1, 8])
def test_ekfac_never_holds_every_samples_gradient(positions):
    model, x = nn.Linear(1024, 1024), torch.randn(256 // positions, positions, 1024)
    optimizer = EKFAC(model, loss="mse", update="natural", max_factor_dim=128)
    with Log() as log:
        train(model, optimizer, [(x, None)], lambda z, _: z.square().mean())
    assert optimizer.state[model.weight]["scales"].any()
    assert log.largest <= 4 * 1024 * 1024


def test_an_embedding_is_never_one_hot(kind):
    model, ids = nn.Embedding(20_000, 2), torch.randint(20_000, (4, 8))
    optimizer = kind(model, loss="mse")
    with Log() as log:
        train(model, optimizer, [(ids, None)] * 2, lambda z, _: z.square().mean())
    assert log.largest <= model.weight.numel()


@pytest.mark.usefixtures("_no_cycle_collection")
@pytest.mark.parametrize("curvature", ["empirical", "sampled"])
def test_forwards_without_a_backward_keep_nothing(kind, curvature):
    model, ((x, _),) = Tagger(), tagger_batches(1)
    optimizer = kind(model, curvature=curvature, **CE)
    model(x)
    with Log() as log:
        model(x)
        once = log.live_bytes()
        for _ in range(100):
            model(x)
    assert log.live_bytes() == once
    optimizer.close()


@pytest.mark.usefixtures("_no_cycle_collection")
def test_memory_is_flat_over_many_collections(kind):
    def census():
        return sum(isinstance(x, torch.Tensor | weakref.ref | dict) for x in gc.get_objects())

    model, batch = Tagger(), tagger_batches(1)
    optimizer = kind(model, factor_every=8, eigen_every=8, **CE)
    train(model, optimizer, batch * 32)
    early = census()
    train(model, optimizer, batch * 240)
    assert census() - early < 20


def test_checkpointing_still_saves_memory(kind):
    def kept_by_forward(make_optimizer, run):
        model = Tagger()
        model.block = nn.Sequential(nn.Linear(6, 500), nn.Tanh(), nn.Linear(500, 6))
        model.run_block = partial(run, model.block)
        _optimizer = make_optimizer(model)
        with Log() as log:
            _logits = model(tagger_batches(1, size=100)[0][0])
        return log.live_bytes()

    saving = partial(checkpoint, use_reentrant=False)
    without = kept_by_forward(lambda model: None, lambda block, x: block(x))
    assert kept_by_forward(partial(kind, **CE), saving) < without / 5
