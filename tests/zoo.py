"""Models whose per-sample gradients are hard to get right. Each case gives a model and a batch."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

from tests.helpers import Tagger, mlp

N = 4


class Net(nn.Module):
    """A forward `run(self, x)` over named modules and parameters."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def noise(*shape):
    return torch.randn(N, *shape)


def ids(length=N, size=7):
    """As long as the batch by default, so that a wrong axis cannot show by its size."""
    return torch.randint(size, (N, length))


def integer_toy():
    """Two linear maps with integer weights, and two samples."""
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[0].weight.data = torch.tensor([[-5.0, 0], [-2, -6]])
    model[1].weight.data = torch.tensor([[-4.0, 2], [3, 6]])
    return model, torch.tensor([[-1.0, 3], [4, 0]])


def lenet(widths=(2, 3, 5)):
    first, second, hidden = widths
    return nn.Sequential(
        nn.Conv2d(1, first, 5), nn.ReLU(inplace=True), nn.MaxPool2d(2),
        nn.Conv2d(first, second, 5), nn.ReLU(inplace=True), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(16 * second, hidden), nn.Tanh(), nn.Linear(hidden, 3),
    )  # fmt: skip


def tied(width=3, **options):
    model = Net(
        lambda m, x: m.head((m.tokens(x) + m.positions(torch.arange(x.shape[1])[None])).tanh()),
        tokens=nn.Embedding(7, width, **options),
        positions=nn.Embedding(N, width),
        head=nn.Linear(width, 7),
    )
    model.head.weight = model.tokens.weight
    return model


def shared_weight():
    model = mlp(3, 3, 3)
    model[2].weight = model[0].weight
    return model


def encoder(batch_first):
    layer = nn.TransformerEncoderLayer(4, 2, 6, dropout=0, batch_first=batch_first)
    turn = (lambda x: x) if batch_first else (lambda x: x.transpose(0, 1))
    return Net(
        lambda m, x: m.head(turn(m.encoder(turn(m.tokens(x))))[:, 0]),
        tokens=nn.Embedding(7, 4),
        encoder=nn.TransformerEncoder(layer, 1, enable_nested_tensor=False),
        head=nn.Linear(4, 3),
    )


def randomized(model):
    for tensor in [*model.parameters(), *model.buffers()]:
        if tensor.is_floating_point():
            nn.init.uniform_(tensor, 0.5, 1.5)
    return model


def frozen(model, *names):
    for name in names:
        model.get_parameter(name).requires_grad_(False)
    return model


def hugging_face(name):
    from tests.integration import test_hugging_face_models as models

    inner = getattr(models, name)()
    for parameter in inner.parameters():  # LoRA starts at zero, and the norms at one
        parameter.data += 0.1 * torch.randn_like(parameter)
    return Net(lambda m, x: m.inner(x).logits[..., :3], inner=inner)


def run_packed(m, x):
    lengths = (x[:, :, 0] > 0).sum(1).clamp_min(1).cpu()
    packed = rnn.pack_padded_sequence(m.f(x), lengths, batch_first=True, enforce_sorted=False)
    return m.g(rnn.pad_packed_sequence(m.core(packed)[0], True, total_length=x.shape[1])[0])


def run_bags(m, ids):
    return m.f(ids[ids > 2], F.pad((ids > 2).sum(1).cumsum(0)[:-1], (1, 0)))


def stack(*modules):
    return nn.Sequential(*modules)


KNOWN = {
    "mlp": lambda: (mlp(3, 4, 2), noise(3)),
    "wide sequence": lambda: (
        stack(nn.Linear(9, 9), nn.ReLU(inplace=True), nn.Linear(9, 2)),
        noise(2, 9),
    ),
    "long sequence": lambda: (stack(nn.Linear(2, 2), nn.Flatten(), nn.Linear(24, 2)), noise(12, 2)),
    "lenet": lambda: (lenet(), noise(1, 28, 28)),
    "channels last": lambda: (lenet().to(memory_format=torch.channels_last), noise(1, 28, 28)),
    "grouped conv": lambda: (
        nn.Conv1d(4, 4, 3, 2, 1, groups=2, padding_mode="reflect"),
        noise(4, 5),
    ),
    "wide conv": lambda: (nn.Conv1d(6, 8, 3), noise(6, 4)),
    "conv3d": lambda: (nn.Conv3d(1, 2, 2, dilation=(1, 2, 1)), noise(1, 3, 4, 2)),
    "transposed conv": lambda: (nn.ConvTranspose2d(2, 2, 2, 2, 1, 1, groups=2), noise(2, 2, 2)),
    "norms": lambda: (
        randomized(
            stack(nn.GroupNorm(2, 4), nn.BatchNorm1d(4).eval(), nn.LayerNorm(3), nn.RMSNorm(3))
        ),
        noise(4, 3),
    ),
    "padding_idx": lambda: (nn.Embedding(3, 2, padding_idx=1), ids(size=3)),
    "tied": lambda: (tied(), ids()),
    "tied, wide": lambda: (tied(40, padding_idx=0), ids(2)),
    "called twice": lambda: (Net(lambda m, x: m.f(m.f(x).tanh()), f=nn.Linear(3, 3)), noise(3)),
    "unused and frozen": lambda: (
        frozen(
            Net(lambda m, x: m.f(x), f=mlp(3, 3, 2), idle=nn.Linear(1, 1)), "f.0.weight", "f.2.bias"
        ),
        noise(3),
    ),
    "encoder": lambda: (encoder(True), ids()),
    "sequence-first encoder": lambda: (encoder(False), ids()),
    "checkpointed": lambda: (
        Net(lambda m, x: checkpoint(m.f, x, use_reentrant=False), f=mlp(3, 4, 2)),
        noise(3),
    ),
}

REPLAYED = {
    "bare parameter": lambda: (Tagger(), ids(5)),
    "shared weight, own biases": lambda: (shared_weight(), noise(3)),
    "prelu and instance norm": lambda: (
        stack(
            nn.Conv1d(2, 2, 1),
            nn.PReLU(2),
            nn.InstanceNorm1d(2, affine=True),
            nn.ReLU(inplace=True),
        ),
        noise(2, N),
    ),
    "bilinear": lambda: (
        Net(lambda m, x: m.f(x, input2=x.sin()), f=nn.Bilinear(2, 2, 3)),
        noise(2),
    ),
    "lstm": lambda: (
        Net(lambda m, x: (y := m.f(x))[0][:, 0] + y[1][0][-1], f=nn.LSTM(2, 3, batch_first=True)),
        noise(N, 2),
    ),
    "weight norm": lambda: (nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)), noise(3)),
    "parameter list": lambda: (
        Net(
            lambda m, x: F.linear(x, m.w[0]).sin() * m.w[1],
            w=nn.ParameterList([torch.randn(2, 3), torch.tensor(2.0)]),
        ),
        noise(3),
    ),
    "embedding bag": lambda: (nn.EmbeddingBag(7, 2), ids()),
}

HUGGING_FACE = {
    "gpt2": lambda: (hugging_face("gpt2"), ids()),
    "llama": lambda: (hugging_face("llama"), ids()),
    "lora": lambda: (hugging_face("lora"), ids()),
    "vit": lambda: (hugging_face("vit"), noise(3, 8, 8)),
}

EXACT = KNOWN | REPLAYED | HUGGING_FACE

# Their layers' rows are not the samples, or no layer accounts for a use of a parameter.
UNFACTORED = {
    "flattened": lambda: (
        Net(lambda m, x: m.f(x.flatten(0, 1)).view(len(x), -1), f=nn.Linear(3, 2)),
        noise(2, 3),
    ),
    "time first, as long as the batch": lambda: (
        Net(lambda m, x: m.f(x.transpose(0, 1)).transpose(0, 1), f=nn.Linear(3, 2)),
        noise(N, 3),
    ),
    "positions as a factor": lambda: (
        Net(lambda m, x: x * m.f(torch.arange(N)), f=nn.Embedding(N, 3)),
        noise(N, 3),
    ),
    "functional head": lambda: (
        Net(lambda m, x: F.linear(m.f(x), m.f.weight), f=nn.Embedding(7, 3)),
        ids(),
    ),
    "forward called directly": lambda: (
        Net(lambda m, x: m.f.forward(m.g(x)), f=nn.Linear(3, 2, bias=False), g=nn.Linear(3, 3)),
        noise(3),
    ),
    "a value from the middle of an unknown module": lambda: (
        Net(
            lambda m, x: m.part(x) + m.part.inner.pop(),
            part=Net(
                lambda m, x: (m.inner.append(h := m.f(x + m.shift)), h.tanh())[1],
                f=nn.Linear(3, 2),
                shift=nn.Parameter(torch.ones(3)),
                inner=[],
            ),
        ),
        noise(3),
    ),
    "sparse embedding": lambda: (nn.Embedding(7, 3, sparse=True), ids()),
    "packed": lambda: (
        Net(run_packed, f=nn.Linear(2, 2), core=nn.LSTM(2, 3), g=nn.Linear(3, 2)),
        noise(5, 2),
    ),
    "bag with offsets": lambda: (Net(run_bags, f=nn.EmbeddingBag(7, 3)), ids(5)),
}

# Each is refused with a message that matches.
INEXACT = {
    "batch norm": (
        lambda: (stack(nn.Linear(3, 3), nn.BatchNorm1d(3)), noise(3)),
        "'1' .BatchNorm1d",
    ),
    "batch norm without parameters": (
        lambda: (stack(nn.BatchNorm1d(3, affine=False), nn.Linear(3, 3)), noise(3)),
        "'0' .BatchNorm1d",
    ),
    "centred by hand": (
        lambda: (
            Net(lambda m, x: m.g((h := m.f(x)) - h.mean(0)), f=nn.Linear(3, 3), g=nn.Linear(3, 2)),
            noise(3),
        ),
        "At 'f', one sample's gradient reaches another",
    ),
    "mixed with the batch reversed": (
        lambda: (Net(lambda m, x: (h := m.f(x)) + h.flip(0), f=nn.Linear(3, 2)), noise(3)),
        "At 'f', one sample's gradient reaches another",
    ),
    "reentrant checkpoint": (
        lambda: (
            Net(
                lambda m, x: checkpoint(m.g, m.f(x), use_reentrant=True),
                f=nn.Linear(3, 3),
                g=nn.Linear(3, 2),
            ),
            noise(3),
        ),
        "use_reentrant=False",
    ),
}


def losses_of(output):
    """One loss for each sample, whose gradient differs in every entry."""
    rows = output.flatten(1)
    return (rows + torch.arange(rows.shape[1], device=rows.device)).sin().sum(1)
