import gc
import gzip
import struct
from itertools import product

import pytest
import torch

from kfacopt import EKFAC, KFAC, DiagGGN
from kfacopt.engine import compiled
from tests.pairwise import covering

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded_and_in_float64(request):
    """Float64 makes "equal up to rounding" a tight claim. `@pytest.mark.float32` opts out."""
    torch.manual_seed(0)
    single = request.node.get_closest_marker("float32")
    torch.set_default_dtype(torch.float32 if single else torch.float64)
    if (device := request.config.getoption("--device")) != "cpu":
        torch.set_default_device(device)
    yield
    if device != "cpu":
        torch.set_default_device(None)
    torch.set_default_dtype(torch.float32)
    # An optimizer that a traceback still holds would keep the next test's code from compiling.
    for holder in list(compiled._eager_holders):
        compiled.release_eager(holder)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where tests put their models and data")
    parser.addoption("--all-cases", action="store_true", help="run whole grids of parameters")


def pytest_collection_modifyitems(config, items):
    if not (config.getoption("--all-cases") or config.getoption("-k")):
        kept = covering(items)
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]
    gc.freeze()  # or every full collection would go through all the imported libraries


def pytest_configure(config):
    config.addinivalue_line("markers", "float32: run with torch's usual default dtype")


@pytest.fixture(scope="session")
def all_cases(request):
    return request.config.getoption("--all-cases")


@pytest.fixture(params=[KFAC, EKFAC, DiagGGN], ids=lambda kind: kind.__name__)
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def stripes(tmp_path_factory):
    """A folder like Fashion-MNIST's, in which an image's class is the height of a bright stripe."""
    folder, labels = tmp_path_factory.mktemp("stripes"), [index % 10 for index in range(600)]
    images = bytes(255 * (pixel // 56 == label) for label in labels for pixel in range(784))
    files = {
        "images-idx3": struct.pack(">4I", 0x803, 600, 28, 28) + images,
        "labels-idx1": struct.pack(">2I", 0x801, 600) + bytes(labels),
    }
    for split, (kind, content) in product(["train", "t10k"], files.items()):
        (folder / f"{split}-{kind}-ubyte.gz").write_bytes(gzip.compress(content))
    return folder
