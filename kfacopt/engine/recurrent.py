"""The rules for recurrent layers. Each is one opaque call to torch, so it is unrolled here.

Time steps are positions that share a weight, taken as independent (Martens, Ba and Johnson, 2018).
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, islice, repeat
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kfacopt.devices import working_dtype
from kfacopt.engine.mode import ProductMode

HiddenState = Sequence[Tensor]
"""The hidden state h and, for an LSTM, the cell state c."""

Cell = Callable[[Tensor, Tensor, HiddenState], HiddenState]
"""A function from the input's projection, the state's, and the state to the next state."""


def lstm(from_input: Tensor, from_state: Tensor, state: HiddenState) -> HiddenState:
    i, f, g, o = (from_input + from_state).chunk(4, dim=-1)
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def gru(from_input: Tensor, from_state: Tensor, state: HiddenState) -> HiddenState:
    r, z, n = from_input.chunk(3, dim=-1)
    state_r, state_z, state_n = from_state.chunk(3, dim=-1)
    new = (n + (r + state_r).sigmoid() * state_n).tanh()
    return [new + (z + state_z).sigmoid() * (state[0] - new)]


def tanh(from_input: Tensor, from_state: Tensor, state: HiddenState) -> HiddenState:
    return [(from_input + from_state).tanh()]


def relu(from_input: Tensor, from_state: Tensor, state: HiddenState) -> HiddenState:
    return [(from_input + from_state).relu()]


def one_step(
    cell: Cell, mode: ProductMode, function: Callable[..., Any], /, *args: Any, **named: Any
) -> Any:
    """Run one step of an RNN, GRU or LSTM cell with its two products tapped."""
    if named or not mode.may_rewrite(*args[2:]):
        return function(*args, **named)
    x, given, *parameters = args
    state = [given] if isinstance(given, Tensor) else given
    if any(len(part) != len(x) for part in state):
        return function(*args)  # so that torch raises its own error
    pairs = zip((x, state[0]), parameters, (*parameters[2:], None, None), strict=False)
    from_input, from_state = (mode.product(x, F.linear(x, w, b), w) for x, w, b in pairs)
    new = cell(from_input, from_state, state)
    return new[0] if isinstance(given, Tensor) else tuple(new)


def sequence(
    cell: Cell, mode: ProductMode, function: Callable[..., Any], /, *args: Any, **named: Any
) -> Any:
    """Unroll an RNN, GRU or LSTM in full precision, as its gradients add up over many steps."""
    lists = (x for x in args[2:4] if isinstance(x, list | tuple))
    if named or not (mode.may_rewrite(*chain(*lists)) and args[0].numel()):
        return function(*args, **named)
    x = args[0]
    dtypes: Iterable[torch.dtype] = repeat(x.dtype)
    if torch.is_autocast_enabled(x.device.type):  # then they depend on the kernel that torch picks
        with torch.no_grad():
            dtypes = [y.dtype for y in function(*args)]
    with torch.autocast(x.device.type, enabled=False):
        return tuple(map(Tensor.to, _layers(cell, mode, *args), dtypes))


def _layers(cell: Cell, mode: ProductMode, *args: Any) -> Sequence[Tensor]:
    """Run all layers and directions. A padded batch runs as a packed one of equal sizes."""
    if is_packed := not isinstance(args[3], bool):
        x, batch_sizes, given, parameters, has_bias, depth, dropout, training, bidirectional = args
    else:
        x, given, parameters, has_bias, depth, dropout, training, bidirectional, batch_first = args
    x = x.to(working_dtype(parameters[0]))
    if is_packed:
        sizes = batch_sizes.tolist()
    else:
        x = x.transpose(0, 1) if batch_first else x
        x, sizes = x.flatten(0, 1), [x.shape[1]] * len(x)

    states = [given] if isinstance(given, Tensor) else given
    directions = [False, True][: 1 + bidirectional]
    firsts: Iterator[HiddenState] = zip(*(h.to(x.dtype) for h in states), strict=True)
    count, weights, lasts = len(parameters) // (depth * len(directions)), iter(parameters), []
    for level in range(depth):
        x, outputs = F.dropout(x, dropout, training) if level and dropout else x, []
        for reverse in directions:
            cell_weights = list(islice(weights, count))
            cell_weights[2:2] = [] if has_bias else [None, None]
            output, last = _unroll(cell, mode, x, sizes, next(firsts), reverse, *cell_weights)
            outputs.append(output)
            lasts.append(last)
        x = torch.cat(outputs, dim=1)
    if not is_packed:
        x = x.unflatten(0, (len(sizes), -1))
        x = x.transpose(0, 1) if batch_first else x
    return x, *map(torch.stack, zip(*lasts, strict=True))


def _unroll(
    cell: Cell,
    mode: ProductMode,
    x: Tensor,
    sizes: list[int],
    state: HiddenState,
    reverse: bool,
    w_input: Tensor,
    w_state: Tensor,
    b_input: Tensor | None,
    b_state: Tensor | None,
    w_output: Tensor | None = None,
) -> tuple[Tensor, HiddenState]:
    """Run one layer in one direction. x is `[rows, I]`, with `sizes[t]` rows for time t."""

    def tapped(tap: Callable[..., Tensor], x: Tensor, y: Tensor, w: Tensor) -> Sequence[Tensor]:
        if sizes[0] == sizes[-1]:  # as [N, T, ·], so that samples and their padding are known
            x, y = (z.unflatten(0, (len(sizes), -1)).transpose(0, 1) for z in (x, y))
            return tap(x, y, w).unbind(1)
        return tap(x, y, w).split(sizes)

    def widened(w: Tensor, b: Tensor | None) -> Callable[[Tensor], Tensor]:
        return partial(F.linear, weight=w.to(x.dtype), bias=None if b is None else b.to(x.dtype))

    def recurring(w: Tensor, b: Tensor | None) -> Callable[[int, Tensor], Tensor]:
        """Return a function for one time's product. Each adds zeros whose one tap sees every B."""
        rows, linear = x.new_zeros(len(x), w.shape[1]), widened(w, b)
        # The zeros depend on the weight, so that its gradient arrives after the tap has reported.
        zeros = w[:0].sum().to(x.dtype).expand(len(x), len(w))
        parts, starts = tapped(mode.later_product, rows, zeros, w), [0, *accumulate(sizes)]

        def product(time: int, h: Tensor) -> Tensor:
            rows[starts[time] : starts[time + 1]] = h.detach()
            return linear(h) + parts[time]

        return product

    from_input = tapped(mode.product, x, widened(w_input, b_input)(x), w_input)
    from_state = recurring(w_state, b_state)
    project = None if w_output is None else recurring(w_output, None)
    outputs = []
    for time in reversed(range(len(sizes))) if reverse else range(len(sizes)):
        size = sizes[time]
        running = [part[:size] for part in state] if size < sizes[0] else state
        h, *rest = cell(from_input[time], from_state(time, running[0]), running)
        new = [h if project is None else project(time, h), *rest]
        outputs.append(new[0])
        if size < sizes[0]:
            new = [torch.cat([part, old[size:]]) for part, old in zip(new, state, strict=True)]
        state = new
    return torch.cat(outputs[::-1] if reverse else outputs), state
