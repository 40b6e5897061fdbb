"""Runs a random model so that it gives the same at any batch size."""

import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kfacopt.isolation import buffers_kept, own_stream

_DRAWS = {
    **dict.fromkeys(["rand", "rand_like"], 0.75),
    **dict.fromkeys(["randn", "randn_like", "normal_", "uniform_", "exponential_"], 0.5),
    **dict.fromkeys(["bernoulli", "bernoulli_"], 1.0),
}
"""What each gives in place of random numbers."""

_DROPOUT_PLACES = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}
"""Where the argument `dropout_p` is."""

_RECURRENT = "lstm", "gru", "rnn_tanh", "rnn_relu"


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Each run within this starts from the same random state and buffers, and leaves no trace."""
    with ExitStack() as stack:
        stack.enter_context(own_stream(0, {p.device for p in model.parameters()}))
        stack.enter_context(buffers_kept([model]))
        stack.enter_context(host_streams_seeded())
        yield


@contextmanager
def host_streams_seeded() -> Iterator[None]:
    """Those of Python and of NumPy, which are put back afterwards."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed(0)
        if (numpy := sys.modules.get("numpy.random")) is not None:
            stack.callback(numpy.set_state, numpy.get_state())
            numpy.seed(0)
        yield


class Steady(TorchFunctionMode):
    """Drops nothing, and draws constants. Unlike eval mode, it keeps to the training path."""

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
        if name == "normal" and args and isinstance(args[0], Tensor):
            return args[0] + 0.5 * (args[1] if len(args) > 1 else kwargs.get("std", 1))
        if name in _RECURRENT:
            args[5 if isinstance(args[3], bool) else 6] = 0.0
        elif len(args) > _DROPOUT_PLACES.get(name, len(args)):
            args[_DROPOUT_PLACES[name]] = 0.0
        elif name in _DROPOUT_PLACES:
            kwargs["dropout_p"] = 0.0
        result = func(*args, **kwargs)
        if name in _DRAWS or name == "normal":
            result.data.fill_(_DRAWS.get(name, 0.5))
        return result
