"""The recipes of docs/frameworks.md run as they are written, and KFAC trains their models."""

import re

import pytest
import torch
from accelerate.state import AcceleratorState

from kfacopt import KFAC
from tests.test_docs import PAGES

PAGE = PAGES["frameworks.md"].read_text("utf-8")
RECIPES = dict(re.findall(r"^## ([^\n]+).*?```py(?:thon)?\n(.*?)```", PAGE, re.M | re.S))
TRAINER = RECIPES["Hugging Face Trainer"]

pytestmark = [pytest.mark.float32, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture(autouse=True)
def _in_isolation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # TRL sends telemetry
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def run(code, **names):
    exec(code, names := {"torch": torch, "KFAC": KFAC, **names})
    return names


def assert_trained(optimizer, steps, kind="whitened"):
    assert isinstance(optimizer, KFAC)
    assert optimizer.param_groups[0]["step"] == steps
    assert optimizer.summary().shares[kind] > 0.9
    optimizer.close()


def assert_trainer_learned(trainer, kind="whitened"):
    optimizer = trainer.optimizer.optimizer
    assert optimizer.param_groups[0]["initial_lr"] == trainer.args.learning_rate
    assert trainer.state.log_history[-1]["train_loss"] < 3.45  # chance is log 32, or 3.47
    assert_trained(optimizer, 8, kind)


def test_trainer():
    assert_trainer_learned(run(TRAINER)["trainer"])


@pytest.mark.parametrize("has_lora", [False, True], ids=["all weights", "LoRA"])
def test_trl(has_lora):
    pytest.importorskip("trl")
    peft, code = pytest.importorskip("peft"), RECIPES["TRL"]
    if has_lora:
        code = code.replace("**options", "**options, peft_config=lora")
    names = run(TRAINER + code, lora=peft.LoraConfig(task_type="CAUSAL_LM"))
    assert_trainer_learned(names["trainer"], "only orthogonalised" if has_lora else "whitened")


def test_lightning():
    code = RECIPES["Lightning"].replace("lightning.Trainer(max_epochs=1)", "trainer")
    trainer = pytest.importorskip("lightning").Trainer(max_epochs=1, enable_progress_bar=False)
    run(code, trainer=trainer)
    assert_trained(trainer.optimizers[0], 8)


@pytest.mark.parametrize("options", ["", ', loss="mse"'])
def test_diffusers(options):
    pytest.importorskip("diffusers")
    names = run(RECIPES["diffusers"].replace("lr=3e-3", f"lr=3e-3{options}"))
    assert names["loss"] < 0.8  # predicting no noise gives 1
    assert_trained(names["optimizer"], 20)


def test_stable_baselines3_trains_and_resumes():
    sb3 = pytest.importorskip("stable_baselines3")
    agent = run(RECIPES["stable-baselines3"])["agent"]
    agent.save("agent")
    assert_trained(agent.policy.optimizer, 40)
    assert_trained(sb3.PPO.load("agent", agent.get_env()).learn(128).policy.optimizer, 60)


@pytest.mark.parametrize(
    ("name", "environment", "steps"), [("DQN", "CartPole-v1", 5), ("SAC", "Pendulum-v1", 20)]
)
def test_stable_baselines3_off_policy(name, environment, steps):
    algorithm = getattr(pytest.importorskip("stable_baselines3"), name)
    options = {"optimizer_class": KFAC, "net_arch": [16]}
    agent = algorithm("MlpPolicy", environment, buffer_size=200, policy_kwargs=options).learn(120)
    for part in [agent.actor, agent.critic] if name == "SAC" else [agent.policy]:
        assert_trained(part.optimizer, steps)
