"""Whole runs work on a device that fails as a card does."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

import actorlearner
from actorlearner.algorithms import PPO
from actorlearner.algorithms.registry import BUILT_IN
from actorlearner.envs import from_loop
from actorlearner.policy.cores import Core
from tests import toys
from tests.algorithms.test_devices import Predicting, options_for
from tests.commands import ROOT
from tests.envs.test_loops import SPACES, jobs
from tests.envs.test_spaces import BRIEF, REPLAY
from tests.feeds.test_hindsight import Walk
from tests.games.toy_games import Nim
from tests.policy import structured
from tests.stand_in import CardError, stand_in
from tests.studies.shop import Shop, choosy

slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(2),
        lambda x: torch.ones(2)[x.long()],
        lambda x: x[:1].numpy(),
        lambda x: np.asarray(x),
        lambda x: x.double(),
        lambda x: torch.special.ndtri(x),
        lambda x: torch.nn.Linear(2, 1).to("mps")(x.cpu()),
    ],
)
def test_it_fails_as_a_card_does(fault):
    with stand_in():
        x = torch.ones(2, device="mps")
        assert (x * torch.tensor(2)).cpu().numpy().tolist() == [2, 2]
        with pytest.raises(CardError):
            fault(x)


class Peeking(PPO):
    def extra_losses(self, batch, outputs):
        return {"nothing": outputs.values.mean() * float(batch.reward.sum())}


def test_a_read_in_an_update_is_caught(train):
    with stand_in(), pytest.raises(CardError, match="hot loop"):
        train(env=toys.Toy, algo=Peeking, device="mps", **BRIEF)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
@pytest.mark.parametrize("chance", [0, 0.3, 1])
def test_a_core_on_a_card_is_one_call_with_the_cpus_results(kind, chance):
    torch.manual_seed(0)
    core, calls = Core(kind, 3, 4, 2).eval(), []
    x, state, resets = (
        torch.randn(35, 3, requires_grad=True),
        torch.randn(5, core.state_size),
        torch.rand(7, 5) < chance,
    )

    def results(device):
        outputs, after = (each.cpu() for each in core.to(device)(x.to(device), state.to(device), resets))
        return outputs, after, torch.autograd.grad(outputs.square().sum() + after.sum(), x)[0].cpu()

    wanted = results("cpu")
    core.rnn.register_forward_hook(lambda *_: calls.append(core.rnn.training))
    with stand_in():
        found = results("mps")
    torch.testing.assert_close(found, wanted)
    assert calls == [True]  # cuDNN has a backward pass only in training mode


def replayed(algo, **options):
    return {"algo": algo, **REPLAY, "replay_start": 8, "updates_per_step": 1 / 8, **options}


PENDULUM = {"env": "Pendulum-v1", "core": "gru", "core_size": 8}
DRONES = {"env": f"{ROOT}/examples/tensor_env.py:Drones", "env_backend": "tensor"}
QUICK = {
    **{algo: options_for(algo) for algo in ("ppo", "dqn")},
    "tensor env": {**DRONES, "core": "gru", "core_size": 8},
    "limit and teacher": {"env": Shop, "limit": {"sold": 3}, "teacher": choosy, "core": "gru", "core_size": 8},
    "recurrent sac": replayed("sac", **PENDULUM, core_sees=["action", "reward"]),
    "central": {"env": "Pendulum-v1", "algo": "impala", "actors": 1, "inference": "central"},
}
MORE = {
    **{algo: options_for(algo) for algo in BUILT_IN},
    **structured.CASES,
    **{f"dqn, {name}": replayed("dqn", **case) for name, case in structured.CASES.items()},
    "recurrent dqn": replayed("dqn", env=partial(toys.Masked, (3, 4)), core="lstm", core_size=8),
    "priorities": replayed("dqn", env=toys.Toy, prioritised=True),
    "hindsight": replayed("dqn", env=Walk, hindsight=True),
    "dqn with a teacher": replayed("dqn", env=Shop, teacher=choosy),
    "durations": {"env": from_loop(jobs, *SPACES), "algo": "impala"},
    "durations in replay": replayed("dqn", env=from_loop(jobs, *SPACES)),
    "own loss": {"env": toys.Sampled, "algo": Predicting},
    "target kl": {"env": toys.Sampled, "target_kl": 0.01},
    "self-play": {"env": Nim, "self_play": True},
    "sac on a tensor env": replayed("sac", **DRONES),
    "screens": {"env": partial(toys.Sampled, toys.image(40, 40, 3)), "transforms": ["grey", "resize=36x36", "stack=2"]},
    "critic only": {"env": partial(toys.Sampled, spaces.Dict(a=toys.box(2), b=toys.box(1))), "critic_only": ["b"]},
    "actors": {"env": toys.Sampled, "algo": "appo", "actors": 1, "precision": "bf16"},
}


@pytest.mark.parametrize("name", [*QUICK, *(slow(name) for name in MORE if name not in QUICK)])
def test_a_run_trains_resumes_and_gives_its_policy(train, tmp_path, monkeypatch, name):
    monkeypatch.setattr("actorlearner.learner.guide._CLONING_STEPS", (2, 2))
    options = {**BRIEF, **(MORE | QUICK)[name], "device": "mps", "run_dir": tmp_path / "run", "test_episodes": 0}
    copies = []
    with stand_in(may_read=name in ("priorities", "target kl")) as users:
        first = train(**options, callbacks=lambda report, run: copies.append(run.policy))
        second = train(**options | {"steps": 2 * first.env_steps}, resume_if_exists=True, callbacks=[])
        assert second.updates > first.updates > 0
        assert users == {"MainThread"}
        assert all(
            each.is_cpu for each in torch.utils._pytree.tree_leaves(copies[-1].record.parts) if torch.is_tensor(each)
        )
        score = actorlearner.evaluate(second, env=options["env"], episodes=2, max_episode_steps=20)
        assert np.isfinite(score.mean_return)
    if name not in QUICK or name == "dqn":  # a trace takes seconds
        assert actorlearner.export(second, tmp_path / "policy.pt2").exists()
