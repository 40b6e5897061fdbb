"""How the work is shaped for each kind of device."""

from typing import NamedTuple

import torch


class Traits(NamedTuple):
    queues: bool
    """Whether operations run behind the host, so that reading a value makes it wait."""
    chunk_elements: int
    """About the most numbers in a chunk of A and B. It is copied when memory is at its peak."""
    bucket_weight: int
    """Buckets of layers are so many times smaller than the bound on temporary memory allows."""
    example_elements: int
    """About the most numbers that DP-SGD makes at once, for the examples that it runs together."""
    tensor_cores: bool
    """Whether products are much quicker in TF32."""
    roots_by_products: bool
    """Whether matrix products give a factor's root sooner than its eigendecomposition does."""


CPU = Traits(
    queues=False,
    chunk_elements=2**18,
    bucket_weight=16,
    example_elements=2**26,
    tensor_cores=False,
    roots_by_products=False,
)
"""Small pieces stay in the cache, and cost little more to start."""

ACCELERATOR = Traits(
    queues=True,
    chunk_elements=2**24,
    bucket_weight=1,
    example_elements=2**31,
    tensor_cores=True,
    roots_by_products=True,
)
"""On H100s, DASH took 136 ms for roots by products and 2,850 by `eigh` (arXiv 2602.02016)."""


def traits(device: torch.device) -> Traits:
    return CPU if device.type == "cpu" else ACCELERATOR
