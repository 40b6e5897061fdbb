"""Runs a random model so that it gives the same at any batch size."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kfacopt import isolation

_DRAWS = {
    **dict.fromkeys(["rand", "rand_like", "uniform_", "exponential_"], (0.01, 0.99)),
    **dict.fromkeys(["randn", "randn_like", "normal_", "normal"], (-0.5, 0.5)),
    **dict.fromkeys(["bernoulli", "bernoulli_"], (0.0, 1.0)),
}
"""What each gives in place of random numbers: low, or high."""

_DROPOUT_PLACES = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}
"""Where the argument `dropout_p` is."""

_HOST_SEEDS = (31, 9), (2, 4)
"""Those at which Python's and NumPy's generators first draw near 0, or near 1."""

_RECURRENT = "lstm", "gru", "rnn_tanh", "rnn_relu"


class Steady(TorchFunctionMode):
    """Drops nothing, and draws constants. Unlike eval mode, it keeps to the training path.

    Args:
        is_high: Which end of their range the constants are at. A random branch is taken at one.
    """

    def __init__(self, is_high: bool) -> None:
        super().__init__()
        self._is_high = is_high
        self.has_drawn = False
        """Whether the other end might have given something else."""

    @contextmanager
    def undisturbed(self, model: nn.Module) -> Iterator[None]:
        """Each run within this starts from the same state, and leaves no trace."""
        with (
            isolation.own_stream(0, {p.device for p in model.parameters()}),
            isolation.host_streams_seeded(*_HOST_SEEDS[self._is_high]),
            isolation.attributes_kept(model),
            isolation.buffers_kept([model]),
        ):
            before = isolation.host_random_states()
            yield
            self.has_drawn |= isolation.host_random_states() != before

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, args, kwargs = getattr(func, "__name__", ""), list(args), dict(kwargs or {})
        if "dropout" in name and args:
            return args[0]
        if name in _RECURRENT:
            args[5 if isinstance(args[3], bool) else 6] = 0.0
        elif len(args) > _DROPOUT_PLACES.get(name, len(args)):
            args[_DROPOUT_PLACES[name]] = 0.0
        elif name in _DROPOUT_PLACES:
            kwargs["dropout_p"] = 0.0
        result = func(*args, **kwargs)
        if name in _DRAWS or name in ("randint", "randint_like", "multinomial", "gumbel_softmax"):
            self.has_drawn = True
            return self._constant(name, result, args, kwargs)
        return result

    def _constant(
        self, name: str, drawn: Tensor, args: list[Any], kwargs: dict[str, Any]
    ) -> Tensor:
        if name == "gumbel_softmax":
            return torch.softmax(args[0] / kwargs["tau"], kwargs["dim"])
        if name == "multinomial":
            return args[0].argmax(-1, keepdim=True).expand_as(drawn).contiguous()
        if name.startswith("randint"):
            *low, high = [
                x for x in (*args, kwargs.get("low"), kwargs.get("high")) if isinstance(x, int)
            ]
            return drawn.fill_(high - 1 if self._is_high else sum(low))
        value = _DRAWS[name][self._is_high]
        if name == "normal" and args and isinstance(args[0], Tensor):
            return args[0] + value * (args[1] if len(args) > 1 else kwargs.get("std", 1))
        drawn.data.fill_(value)
        return drawn
