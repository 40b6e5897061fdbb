"""The manual's routes through Trainer, Lightning and accelerate, against a plain loop.

Each trains for 6 steps of two parts, in an epoch of 8. It is then run again from its third step.
"""

import re
from unittest.mock import patch

import lightning
import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers as hf
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.core.optimizer import LightningOptimizer

from kfacopt.privacy import PrivateOptimizer
from kfacopt.privacy.examples import Examples
from tests.helpers import assert_same_weights, mlp
from tests.privacy.mechanism import private, spent
from tests.test_docs import PAGES

PAGE = PAGES["privacy.md"].read_text("utf-8")

pytestmark = [pytest.mark.float32, pytest.mark.filterwarnings("ignore:optimizer.loader did not")]


@pytest.fixture(autouse=True)
def _with_fixed_noise():
    AcceleratorState._reset_state(reset_partial_state=True)
    with patch("kfacopt.privacy.noise.secret_generator", lambda _: torch.Generator()):
        yield


class Setup:
    """It records the parts of each step that the framework takes."""

    def __init__(self):
        torch.manual_seed(0)
        self.model, self.steps = mlp(3, 4, 2), [[]]
        self.dataset = torch.utils.data.TensorDataset(torch.randn(48, 3), torch.randint(2, (48,)))
        inner = torch.optim.SGD(self.model.parameters(), 0.5, momentum=0.9)
        sizes = {"expected_batch_size": 6, "dataset_size": 48}
        self.optimizer = private(self.model, inner, noise_multiplier=2, **sizes)
        inner.register_step_post_hook(lambda *_: self.steps.append([]))
        add = self.optimizer._mechanism.add
        self.optimizer._mechanism.add = lambda f, x: self.steps[-1].append(x) or add(f, x)

    def loss_of(self, one):
        return F.cross_entropy(self.model(one[0]), one[1])

    def manual(self, name):
        """The class of this name, as the manual defines it."""
        code = re.search(rf"^class {name}\b.*?(?=^\S|\Z)", PAGE, re.M | re.S)
        names = {"transformers": hf, "lightning": lightning, "collate": None}
        exec(code[0], names := names | vars(self) | {"loss_of": self.loss_of})
        return names[name]


def with_trainer(setup, folder, resume):
    arguments = hf.TrainingArguments(
        folder,
        max_steps=6,
        save_steps=3,
        gradient_accumulation_steps=2,
        lr_scheduler_type="constant",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    given = {"train_dataset": setup.dataset, "optimizers": (setup.optimizer, None)}
    trainer = setup.manual("PrivateTrainer")(setup.model, arguments, **given)
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-3") if resume else None)


def with_lightning(setup, folder, resume):
    saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=3, save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_steps=6, accelerator="cpu", callbacks=[saving], **quiet)
    module = setup.manual("PrivateModule")()
    trainer.fit(module, ckpt_path=folder / "step=3.ckpt" if resume else None)


def with_accelerate(setup, folder, resume):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, prepared = accelerator.prepare(setup.model, setup.optimizer)
    if resume:
        accelerator.load_state(folder)
    loader = setup.optimizer.loader(setup.dataset, 6, alone=True, accumulation_steps=2)
    for index, batch in enumerate(accelerator.skip_first_batches(loader, 6 * resume)):
        with accelerator.accumulate(model):
            setup.optimizer.backward(setup.loss_of, batch)
            prepared.step()
            prepared.zero_grad()
        if index == 5 and not resume:
            accelerator.save_state(folder)


@pytest.mark.parametrize("route", [with_trainer, with_lightning, with_accelerate])
def test_a_route_gives_the_weights_and_epsilon_of_a_plain_loop(route, tmp_path):
    route(first := Setup(), tmp_path, resume=False)
    route(second := Setup(), tmp_path, resume=True)
    for setup, steps in (first, first.steps[:-1]), (second, first.steps[:3] + second.steps[:-1]):
        assert list(map(len, steps)) == [2] * 6
        plain = Setup()
        for parts in steps:
            for part in parts:
                plain.optimizer.backward(plain.loss_of, part)
            plain.optimizer.step()
        assert_same_weights(setup.model, plain.model, atol=1e-6)
        assert setup.optimizer.epsilon(1e-5) == pytest.approx(spent((1 / 8, 2, 6)))


@pytest.mark.parametrize("is_empty", [False, True])
def test_lightnings_automatic_optimization_is_refused(is_empty):
    setup = Setup()

    class Automatic(setup.manual("PrivateModule")):
        automatic_optimization = property(lambda self: True, lambda self, value: None)

        def training_step(self, batch, index):
            self.optimizers().backward(setup.loss_of, Examples([]) if is_empty else batch)

    trainer = lightning.Trainer(max_steps=6, logger=False, enable_checkpointing=False)
    with pytest.raises(RuntimeError, match="automatic_optimization = False"):
        trainer.fit(Automatic())


def test_wrapping_what_accelerate_prepared_says_what_to_do():
    model = mlp(3, 2)
    prepared = Accelerator(cpu=True).prepare(torch.optim.SGD(model.parameters()))
    with pytest.raises(TypeError, match=r"give the PrivateOptimizer to accelerator\.prepare"):
        PrivateOptimizer(prepared, model, max_norm=1, noise_multiplier=0, expected_batch_size=1)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda optimizer: Accelerator(cpu=True).prepare(optimizer),
        LightningOptimizer,
        lambda optimizer: lightning.Fabric(accelerator="cpu").setup_optimizers(optimizer),
    ],
    ids=["accelerate", "lightning", "fabric"],
)
def test_noise_and_bound_can_be_assigned_on_a_frameworks_wrapper(wrap):
    optimizer = Setup().optimizer
    wrapper = wrap(optimizer)
    wrapper.noise_multiplier, wrapper.max_norm = 5, 0.25
    wrapper.max_grad_norm *= 2
    assert (optimizer.noise_multiplier, optimizer.max_norm) == (5, 0.5)


def test_the_manuals_hugging_face_example(tmp_path, monkeypatch, capsys):
    """A folder of the model's name holds a tiny one, so nothing is downloaded."""
    monkeypatch.chdir(tmp_path)
    words, folder = {"end": 0, "a": 1, "b": 2}, "distilbert/distilgpt2"
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "end"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=splitter, eos_token="end").save_pretrained(folder)
    config = hf.GPT2Config(vocab_size=3, n_embd=8, n_layer=1, n_head=2, n_positions=16)
    hf.GPT2LMHeadModel(config).save_pretrained(folder)
    lines = ("a b " * (n % 7) + "a" for n in range(320))
    (tmp_path / "private.txt").write_text("\n".join(lines))
    exec(re.search(r"```py\n(.*?)```", PAGE, re.S)[1], names := {})
    assert capsys.readouterr().out.endswith("epsilon 3.00\n")
    assert all(p.any() for p in names["model"].parameters() if p.requires_grad)
    assert (tmp_path / "adapter" / "adapter_config.json").exists()
