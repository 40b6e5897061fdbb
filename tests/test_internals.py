"""Each use of torch's private API has a test here, so that a release which breaks one names it."""

import inspect
import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from kfacopt import internals
from kfacopt.engine import flow, graph


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def leaf(*shape):
    return torch.ones(shape, requires_grad=True)


def during_backward(function, x=None):
    """Return what the function returns in a hook of a backward pass that reaches x."""
    results, y = [], (leaf(2) if x is None else x).sum()
    y.grad_fn.register_prehook(lambda _: results.append(function()))
    y.backward()
    return results[0]


def during_forward(function, run):
    """Return what the function returns while `run(forward, x)` calls `forward`."""
    results = []
    run(lambda x: results.append(function()) or x.sin(), leaf(2))
    return results[0]


@pytest.fixture
def group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def mesh(group):
    return init_device_mesh("cpu", (1,))


def test_every_name_has_a_test():
    functions = inspect.getmembers(internals, inspect.isfunction)
    names = [name for name, x in functions if x.__module__ == internals.__name__]
    names += [name.lower() for name in vars(internals) if name.isupper()]
    assert [x for x in names if not x.startswith("_") and f"test_{x}" not in globals()] == []


def test_backward_id():
    first, second = (during_backward(internals.backward_id) for _ in range(2))
    assert internals.backward_id() is None
    assert len({first, second, None}) == 3


def test_running_node():
    assert during_backward(internals.running_node).name() == "SumBackward0"


def test_will_accumulate():
    x, unused, answers = leaf(2), leaf(2), []
    assert during_backward(partial(internals.will_accumulate, x), x)
    assert not during_backward(partial(internals.will_accumulate, unused), x)
    y = x.sum()
    y.register_hook(lambda _: answers.append(internals.will_accumulate(x)))
    torch.autograd.grad(y, x)
    assert answers == [False]


def test_after_backward():
    x, grads = leaf(), []
    during_backward(lambda: internals.after_backward(lambda: grads.append(x.grad)), x)
    assert grads == [1]


def test_is_custom_function():
    assert internals.is_custom_function(Double.apply(leaf(2)).grad_fn)
    assert not internals.is_custom_function(leaf(2).sin().grad_fn)
    y = checkpoint(torch.sin, leaf(2), use_reentrant=True)
    assert not internals.is_custom_function(y.grad_fn)


def test_result_shape():
    assert internals.result_shape((leaf(2, 3) @ leaf(3, 4)).grad_fn) == [2, 4]


def test_saved_argument():
    assert internals.saved_argument(leaf(2).add(leaf(2), alpha=3).grad_fn, "alpha") == 3
    assert internals.saved_argument(leaf(2).unsqueeze(1).grad_fn, "dim") == 1


def test_is_within_torch_func():
    assert during_forward(internals.is_within_torch_func, lambda f, x: torch.vmap(f)(x))
    assert not internals.is_within_torch_func()


def test_unmapped():
    x, seen = torch.arange(3.0), []
    torch.vmap(lambda row: seen.append(internals.unmapped(row).tolist()) or row)(x)
    assert seen == [[0, 1, 2]]
    assert internals.unmapped(x) is x


def test_never_compile_alone():
    def function(x):
        return x + torch.compiler.is_dynamo_compiling()

    internals.never_compile_alone(function)
    assert torch.compile(function, backend="eager")(torch.zeros(())) == 0
    assert torch.compile(lambda x: function(x), backend="eager")(torch.zeros(())) == 1


def test_in_selective_checkpoint():
    run = partial(checkpoint, use_reentrant=False)
    selective = partial(run, context_fn=partial(create_selective_checkpoint_contexts, []))
    assert during_forward(internals.in_selective_checkpoint, selective)
    assert not during_forward(internals.in_selective_checkpoint, run)


def test_running_checkpoint():
    run = partial(checkpoint, use_reentrant=False)
    first, second = (during_forward(internals.running_checkpoint, run) for _ in range(2))
    assert internals.running_checkpoint() is None
    assert len({id(first), id(second), id(None)}) == 3


def test_version():
    x = torch.zeros(2)
    before = internals.version(x)
    assert internals.version(x.add_(1)) == before + 1


def test_view_base():
    x = torch.zeros(2, 3)
    assert internals.view_base(x.T[0]) is x
    assert internals.view_base(x) is None


def test_has_gradient_hooks():
    x = leaf(2)
    with x.register_hook(lambda grad: grad):
        assert internals.has_gradient_hooks(x)
    assert not internals.has_gradient_hooks(x)


def test_unsaved_buffers():
    module = nn.BatchNorm1d(2)
    module.register_buffer("cache", torch.zeros(()), persistent=False)
    assert internals.unsaved_buffers(module) == {"cache": module.cache}


def test_forward_pre_hooks():
    module = nn.Identity()
    module.register_forward_pre_hook(print)
    assert internals.forward_pre_hooks(module) == [print]


def test_running_ddp(group):
    wrapper, seen = DistributedDataParallel(nn.Linear(2, 2)), []
    wrapper.module.register_forward_pre_hook(lambda *_: seen.append(internals.running_ddp()))
    wrapper(leaf(2))
    assert seen == [wrapper]
    assert internals.running_ddp() is None


def test_is_joining(group):
    wrapper = DistributedDataParallel(nn.Linear(2, 2))
    assert not internals.is_joining(wrapper)
    with Join([wrapper]):
        assert internals.is_joining(wrapper)


def test_finish_setup(group):
    def rebuilds_in_second_forward(is_finished):
        wrapper = DistributedDataParallel(nn.Linear(2, 2))
        wrapper(leaf(2)).sum().backward()
        if is_finished:
            internals.finish_setup(wrapper)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            wrapper(leaf(2))
        return any("broadcast" in event.name for event in profile.events())

    assert rebuilds_in_second_forward(is_finished=False)
    assert not rebuilds_in_second_forward(is_finished=True)


def test_composed_modules(mesh):
    module = nn.Linear(2, 2)
    assert module not in internals.composed_modules()
    fully_shard(module, mesh=mesh)
    assert module in internals.composed_modules()


def test_local_extent(mesh):
    # This sends nothing. In torch 2.6, destroying a group just after a transfer can hang.
    dtensor = DTensor.from_local(torch.zeros(2, 3), mesh, [Shard(0)])
    assert internals.local_extent(dtensor) == ((0, 0), (2, 3))


def test_fill_cpu_generator():
    """Python's generator is the same Mersenne Twister, so equal states give equal draws."""
    words = [random.Random(n).getrandbits(32) for n in range(624)]
    entropy = b"".join(word.to_bytes(8, "little") for word in words)
    generator, twister = torch.Generator().manual_seed(0), random.Random()
    internals.fill_cpu_generator(generator, lambda size: entropy[:size])
    twister.setstate((3, (*words, 624), None))
    draws = torch.randint(2**16, (624,), generator=generator).tolist()
    assert draws == [twister.getrandbits(32) % 2**16 for _ in range(624)]


def test_compiled_child():
    module = nn.Identity()
    children = dict(torch.compile(module, backend="eager").named_children())
    assert children == {internals.COMPILED_CHILD: module}


@pytest.mark.parametrize("name", internals.FORWARD_METHODS)
def test_forward_methods(name):
    subclass = type("Subclass", (nn.Conv1d,), {name: lambda *_: "overridden"})
    assert subclass(1, 1, 1)(leaf(1, 1)) == "overridden"


@pytest.mark.filterwarnings("ignore:FSDP is switching")
def test_fsdp1_marks(group):
    module = nn.Linear(2, 2)
    wrapper = FullyShardedDataParallel(module, device_id=torch.device("cpu"), use_orig_params=True)
    flat_wrapper = FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"))
    original, flat = next(wrapper.parameters()), next(flat_wrapper.parameters())
    assert all(map(hasattr, (original, flat), internals.FSDP1_MARKS))


def test_weight_norm():
    (added,) = parametrizations.weight_norm(nn.Linear(2, 2)).parametrizations.weight
    assert type(added).__name__ == internals.WEIGHT_NORM


def test_spectral_norm():
    (added,) = parametrizations.spectral_norm(nn.Linear(2, 2)).parametrizations.weight
    assert type(added).__name__ == internals.SPECTRAL_NORM


def compiled_output():
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))
    return torch.compile(model, backend="aot_eager", dynamic=False)(leaf(2, 2))


def partial_pass_through_reentrant_checkpoint():
    x = leaf()
    torch.autograd.grad(checkpoint(torch.sin, x, use_reentrant=True), x)


NODE_NAMES = {
    "ToCopyBackward0": lambda: leaf(2).half(),
    "AddBackward0": lambda: leaf(2) + leaf(2),
    "UnsqueezeBackward0": lambda: leaf(2).unsqueeze(0),
    "ExpandBackward0": lambda: leaf(1).expand(2),
    "CheckpointFunctionBackward": lambda: checkpoint(torch.sin, leaf(2), use_reentrant=True),
    "CompiledFunctionBackward": compiled_output,
    "DoubleBackward": lambda: Double.apply(leaf(2)),  # as "TapBackward" is named after `Tap`
}
PRODUCTS = {
    "mm": lambda: leaf(2, 2) @ leaf(2, 2),
    "addmm": lambda: F.linear(leaf(2, 2), leaf(2, 2), leaf(2)),
    "bmm": lambda: leaf(1, 2, 2).bmm(leaf(1, 2, 2)),
    "bilinear": lambda: F.bilinear(leaf(2, 2), leaf(2, 2), leaf(2, 2, 2)),
    "convolution": lambda: F.conv1d(leaf(1, 1, 2), leaf(1, 1, 1)),
    "attention": lambda: F.scaled_dot_product_attention(*[leaf(1, 1, 2, 8)] * 3),
    "lstm": lambda: nn.LSTM(2, 2)(leaf(2, 1, 2))[0],
}
VIEWS = {
    "t": lambda: leaf(2, 3).t(),
    "transpose": lambda: leaf(2, 3).mT,
    "permute": lambda: leaf(2, 3).permute(1, 0),
    "select": lambda: leaf(2, 3)[0],
    "unbind": lambda: leaf(2, 3).unbind()[0],
    "view": lambda: leaf(2, 3).view(6),
    "cast": lambda: leaf(2, 3).half(),
    "clone": lambda: leaf(2, 3).clone(),
}
ERRORS = {
    "use_reentrant=True": partial_pass_through_reentrant_checkpoint,
}


@pytest.mark.parametrize("case", [*NODE_NAMES, *PRODUCTS, *VIEWS, *ERRORS])
def test_text_that_the_engine_matches(case):
    if case in NODE_NAMES:
        assert NODE_NAMES[case]().grad_fn.name() == case
    elif case in PRODUCTS:
        nodes = graph.nodes_behind([PRODUCTS[case]().grad_fn])
        assert any(flow._PRODUCT.search(node.name()) for node in nodes)
    elif case in VIEWS:
        name = VIEWS[case]().grad_fn.name()
        assert graph._VIEW.match(name)
        assert not flow._PRODUCT.search(name)
    else:
        with pytest.raises(RuntimeError, match=case):
            ERRORS[case]()


def test_replica_or():
    layer = nn.Linear(3, 2)
    layer.forward = lambda: internals.replica_or(layer)
    replica = layer._replicate_for_data_parallel()
    assert (layer(), replica()) == (layer, replica)


def test_scaler_step():
    assert "optimizer.step(" in inspect.getsource(
        getattr(torch.amp.GradScaler, internals.SCALER_STEP)
    )


def test_is_compilers_error():
    def backend(graph, inputs):
        raise OSError("no compiler")

    with pytest.raises(RuntimeError) as caught:
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert internals.is_compilers_error(caught.value)
    assert not internals.is_compilers_error(RuntimeError("out of memory"))
