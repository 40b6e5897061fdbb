"""Stochastic rounding (Gupta et al., 2015), so that 16-bit weights keep their small steps."""

import math

import torch
from torch import Tensor


def round_into(parameter: Tensor, exact: Tensor, seed: int) -> None:
    """Round the float32 `exact` up or down, so that the parameter equals it on average.

    The same seed gives the same result, so nothing has to be saved or sent. `exact` is overwritten.
    """
    bits = exact.view(torch.int32)
    spacing = 2 ** round(math.log2(torch.finfo(parameter.dtype).eps / torch.finfo(exact.dtype).eps))
    generator = torch.Generator("cpu" if bits.is_meta else bits.device).manual_seed(seed)
    noise = torch.randint(
        spacing, bits.shape, generator=generator, dtype=bits.dtype, device=bits.device
    )
    is_nan = exact.isnan()  # a GPU's has all bits set, and would carry into the sign
    bits.add_(noise.masked_fill_(is_nan, 0)).bitwise_and_(-spacing)
    parameter.copy_(exact)
