"""Per-sample gradients for any module, by running it again on one sample at a time."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from kfacopt.containers import leaves_of, map_leaves, nested_parts
from kfacopt.devices import working_dtype
from kfacopt.layers.base import Attach, Layer
from kfacopt.layers.rows import LazyRows

_UNCALLED = nn.ParameterList, nn.ParameterDict, nn.utils.parametrize.ParametrizationList

_SLOT = torch.empty(0, device="cpu")
"""This stands where a call's arguments had a tensor."""


class ReplayError(RuntimeError):
    """A module does not give on one sample at a time what it gave on the batch."""


def direct_parameters(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Parameter]]:
    """Yield the parameters that the module uses itself, rather than by calling a child."""
    if prefix or not isinstance(module, _UNCALLED):
        yield from module.named_parameters(prefix, recurse=False)
        for name, child in module.named_children():
            path = f"{prefix}.{name}".lstrip(".")
            if name == "parametrizations":
                yield from child.named_parameters(path)
            elif isinstance(child, _UNCALLED):
                yield from direct_parameters(child, path)


def _is_recurrent(module: nn.Module) -> bool:
    return any(isinstance(part, nn.RNNBase) for part in module.modules())


@contextmanager
def plain_kernels(module: nn.Module) -> Iterator[None]:
    """Turn off the fused kernels of recurrent layers, which do not work under torch.func."""
    fused: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
    with ExitStack() as stack:
        for backend in fused if _is_recurrent(module) else ():
            stack.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False
        yield


class Replayed(Layer):
    """This layer holds parameters of no known layer. It has `sample_gradients` in place of A.

    Each output of each call gets a copy that remembers how the call was made.
    """

    def __init__(self, name: str, module: nn.Module, named: dict[str, nn.Parameter]) -> None:
        super().__init__(name, module, None, None)
        self._named = named

    @property
    def parameters(self) -> list[nn.Parameter]:
        return list(self._named.values())

    def activations(self, x: Tensor, /) -> LazyRows:
        raise TypeError(f"{self.name!r} is not a matrix product.")

    def backprops(self, grad: Tensor, /) -> Tensor:
        rows = torch.atleast_1d(grad).movedim(self.sample_axis, 0)
        return rows.unsqueeze(-1).flatten(1)[:, None, None]

    def tap_output(self, inputs: Any, output: Any, attach: Attach) -> Any:
        """Return the output with a tap on each of its tensors."""
        tensors = list(filter(torch.is_tensor, leaves_of(inputs, nested_parts)))
        self._layout = map_leaves(
            lambda x: _SLOT if torch.is_tensor(x) else x, inputs, nested_parts
        )
        self.call_id, indices = object(), count()

        def tapped(y: Any) -> Any:
            index, use = next(indices), copy.copy(self)
            if not isinstance(y, Tensor):
                return y
            use._remember(index, y)
            return attach(use, tensors, y)

        return map_leaves(tapped, output, nested_parts)

    def _remember(self, index: int, y: Tensor) -> None:
        device = y.device.type
        self._index, self.sample_axis = index, self._axis(index)
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def _axis(self, index: int) -> int:
        """Return the sample axis of the input or output at this index."""
        module = self.module
        return int(isinstance(module, nn.RNNBase) and (index > 0 or not module.batch_first))

    def to_save(self, inputs: Sequence[Tensor], y: Tensor) -> tuple[Tensor, ...]:
        """Return copies, as the model may overwrite what this module's backward does not need."""
        return tuple(tensor.detach().clone() for tensor in (y, *inputs))

    def sample_gradients(self, captured: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
        """Return `[N, *shape]` for each parameter. Raise if the outputs differ on replay."""
        y, *inputs = captured
        y, grad = (tensor.movedim(self.sample_axis, 0) for tensor in (y, grad))
        axes: list[int | None] = [
            axis if x.dim() > (axis := self._axis(index)) and x.shape[axis] == len(y) else None
            for index, x in enumerate(inputs)
        ]
        # A shared input, such as a mask, may be as long as the batch by chance.
        guesses = [axes]
        if any(axis is not None for axis in axes[1:]):
            guesses.append([axes[0], *[None] * len(axes[1:])])
        for guess in guesses:
            try:
                with plain_kernels(self.module):
                    gradients, replayed = self._each_sample(inputs, guess, grad)
            except (RuntimeError, ValueError, IndexError, AssertionError) as error:
                cause = f"that fails ({str(error).partition('. ')[0]})"
                continue
            if replayed.shape == y.shape and self._agrees(replayed, y):
                return list(gradients.values())
            cause = "that gives other outputs, so it is random or it mixes samples"
        # cuDNN refuses a recurrent layer's backward in eval mode.
        remedy = "Set its dropout = 0.0" if _is_recurrent(self.module) else "Put it in eval mode"
        raise ReplayError(
            f"{self.name or 'The model'!r} ({type(self.module).__name__}) is not a known layer, so "
            f"per-sample gradients of its {', '.join(self._named)} come from running it on one "
            f"sample at a time; but {cause}. {remedy}, freeze those parameters, or "
            "describe it in layer_types=."
        )

    def _each_sample(
        self, inputs: Sequence[Tensor], axes: Sequence[int | None], grad: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        buffers = {name: b.clone() for name, b in self.module.named_buffers()}
        one = partial(self._one_sample, buffers, axes)
        try:
            gradients, outputs = torch.func.vmap(one, (0, *axes))(grad, *inputs)
        except RuntimeError as error:
            if "randomness" in str(error):
                raise RuntimeError("it draws random numbers") from error
            # Some operations, and any branch on a value, cannot be batched.
            rows = []
            for n, b in enumerate(grad):
                pairs = zip(inputs, axes, strict=True)
                rows.append(one(b, *(x if a is None else x.select(a, n) for x, a in pairs)))
            gradients = {key: torch.stack([row[key] for row, _ in rows]) for key in self._named}
            outputs = torch.stack([y for _, y in rows])
        if not all(torch.equal(buffers[name], b) for name, b in self.module.named_buffers()):
            raise RuntimeError("it changes its buffers")
        return gradients, outputs

    def _one_sample(
        self, buffers: dict[str, Tensor], axes: Sequence[int | None], grad: Tensor, *inputs: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        def run(parameters: dict[str, Tensor]) -> Tensor:
            pairs = zip(inputs, axes, strict=True)
            given = ((x if axis is None else x.unsqueeze(axis)).clone() for x, axis in pairs)
            args, kwargs = map_leaves(
                lambda x: next(given) if x is _SLOT else x, self._layout, nested_parts
            )
            # Untied, so that a child's use of the same parameter is left to the child's layer.
            with torch.autocast(*self._autocast):
                output = torch.func.functional_call(
                    self.module, (parameters, buffers), args, kwargs, tie_weights=False
                )
            y: Tensor = list(leaves_of(output, nested_parts))[self._index]
            return y.squeeze(self.sample_axis)

        y, pull_back, *_ = torch.func.vjp(run, {key: p.detach() for key, p in self._named.items()})
        return pull_back(grad)[0], y

    def _agrees(self, replayed: Tensor, y: Tensor) -> bool:
        _, low, autocasts = self._autocast
        tolerance = torch.finfo(low if autocasts else y.dtype).eps ** (1 / 3)
        replayed, y = (x.to(working_dtype(y)).unsqueeze(-1).flatten(1) for x in (replayed, y))
        return not ((replayed - y).norm(dim=1) > tolerance * y.norm(dim=1)).any()
