"""Algorithms, optimisers and distributions of the user's own, written with public names only."""

import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from actorlearner import UsageError, load_policy
from actorlearner.algorithms import DQN, IMPALA, PPO, option
from actorlearner.cli import main
from actorlearner.launch.request import complete, gather
from tests import toys
from tests.commands import ROOT, checkpoint, metrics, weights
from tests.docs.test_docs import steps
from tests.envs.test_spaces import BRIEF, REPLAY
from tests.fast.test_updates import ThreadRanks
from tests.parts import plan_for, rollouts_of, trainer_for, update

EXAMPLES = ROOT / "examples"


class Predicts:
    """Predicts the step's number from the features, and records how well the minibatches line up."""

    def __init__(self, policy, optimiser, config):
        super().__init__(policy, optimiser, config)
        self.heads = {"clock": [nn.Linear(policy.num_features, 1)]}
        self.offset = torch.zeros((), requires_grad=True)
        self.copy = deepcopy(policy.network)
        self.unused = nn.Linear(2, 2)

    def extra_losses(self, batch, outputs):
        self.seen = batch, outputs
        return {
            "clock": (self.heads["clock"][0](outputs.features)[..., 0] + self.offset - batch.reward).square().mean()
        }


@pytest.mark.parametrize(
    ("parent", "options"),
    [(IMPALA, {}), (PPO, {"minibatch_size": 8}), (PPO, {"minibatch_size": 16, "core": "gru"}), (DQN, REPLAY)],
)
def test_modules_are_trained_by_extra_losses_and_only_by_them(parent, options):
    kind = type("Mine", (Predicts, parent), {})
    plan = plan_for(env=partial(toys.Counting, 3, True), algo=kind, optimiser="adamw", **options)
    trainer = trainer_for(plan)
    mine, before = trainer.algorithm, deepcopy([trainer.algorithm.heads["clock"][0], trainer.algorithm.unused])
    found = [update(trainer, rollout) for rollout in rollouts_of(plan, count=4)][-1]
    assert found["loss/clock"] > 0
    assert mine.offset != 0
    assert "offset" in trainer.state_dict()["parts"]
    assert not {*mine.copy.parameters()} & {*trainer.optimiser.parameters}
    assert not torch.equal(mine.heads["clock"][0].weight, before[0].weight)
    assert torch.equal(mine.unused.weight, before[1].weight)
    if parent is not DQN:
        batch, outputs = mine.seen
        assert outputs.features.shape[:2] == outputs.log_prob.shape == batch.reward.shape
        moved = batch.next_obs["observation"] - batch.obs["observation"][:-1]
        assert moved.flatten(0, 1).unique(dim=0).tolist() == [[0, 1]]
        assert torch.equal(batch.truncated, batch.next_obs["observation"][..., 1] == 3)


def test_modules_move_to_the_learners_device():
    class Moved(IMPALA):
        def __init__(self, policy, optimiser, config):
            super().__init__(policy, optimiser, config)
            self.encoders = [policy.new_encoder()]

        def extra_losses(self, batch, outputs):
            return {"size": self.encoders[0](batch.next_obs).square().mean()}

    plan = plan_for(env=toys.Toy, algo=Moved)
    assert update(trainer_for(plan, "meta"), rollouts_of(plan)[0])["loss/size"].is_meta


class Several(IMPALA):
    def __init__(self, policy, optimiser, config):
        super().__init__(policy, optimiser, config)
        self.shared, self.apart, self.plain = (nn.Linear(1, 1) for _ in range(3))
        self.second = self.add_optimiser(self.apart, lr=0.1)
        self.third = torch.optim.Adam(self.plain.parameters(), 0.1)

    def extra_losses(self, batch, outputs):
        return {"all": sum(each(outputs.values[..., None]).square().mean() for each in (self.shared, self.apart))}

    def update(self, batch, progress):
        x = batch.obs["observation"][..., :1]
        self.third.zero_grad()
        self.plain(x).square().mean().backward()
        self.third.step()
        own = self.gradient_step({"apart": self.apart(x).square().mean()}, optimiser=self.second)
        return super().update(batch, progress) | own


@pytest.mark.parametrize("fast", [True, False])
def test_modules_and_optimisers_resume_exactly_on_either_path(fast):
    plan = plan_for(env=toys.Counting, algo=Several, normalise_rewards=False)
    original, rollouts = trainer_for(plan), rollouts_of(plan, count=3)
    assert not {*original.algorithm.apart.parameters(), *original.algorithm.plain.parameters()} & {
        *original.optimiser.parameters
    }
    for rollout in rollouts[:2]:
        original.update(rollout, 0)
    copy = trainer_for(plan_for(env=toys.Counting, algo=Several, normalise_rewards=False, seed=1, fast=fast))
    copy.load_state_dict(deepcopy(original.state_dict()))
    for trainer in (original, copy):
        trainer.update(rollouts[2], 0)
    for name in ("shared", "apart", "plain", "policy"):
        torch.testing.assert_close(*([*getattr(each.algorithm, name).parameters()] for each in (original, copy)))


def unseeded(space):
    layer = nn.Linear(space.shape[0], 4)
    layer.weight.data = torch.tensor(np.random.default_rng().normal(size=layer.weight.shape), dtype=torch.float32)
    return layer


class Compared(Several):
    def __init__(self, policy, optimiser, config):
        super().__init__(policy, optimiser, config)
        self.fixed = unseeded(toys.box(2)).requires_grad_(False)

    def update(self, batch, progress):
        found = super().update(batch, progress)
        modules = self.policy, self.shared, self.apart, self.plain, self.fixed
        mine = torch.cat([each.flatten() for module in modules for each in module.parameters()])
        return found | {"gap": (self.optimiser.all_reduce_sum(mine) - 2 * mine).abs().max()}


def test_ranks_start_from_the_same_weights_and_keep_them(train):
    result = train(env="CartPole-v1", algo=Compared, encoder=unseeded, learners=2, **BRIEF)
    assert metrics(result.run_dir)[-1]["gap"] == 0
    assert {"shared", "apart", "second", "third", "fixed"} <= checkpoint(result.run_dir)["policies"]["main"][
        "parts"
    ].keys()


def test_a_module_that_is_made_too_late_gets_a_warning(train, messages):
    class Late(IMPALA):
        def update(self, batch, progress):
            self.extra = nn.Linear(1, 1)
            return super().update(batch, progress)

    train(env=toys.Toy, algo=Late, **BRIEF)
    assert "self.extra was made after __init__, so it is not trained. Make it there." in messages


@pytest.mark.parametrize(("parent", "options"), [(IMPALA, {}), (DQN, REPLAY | {"updates_per_step": 0.25})])
def test_own_rewards_are_learned_and_the_envs_are_reported(train, parent, options):
    kind = type("Contrary", (parent,), {"rewards": lambda self, batch: batch.reward.neg_()})
    env = partial(toys.Sampled, score=lambda action: action, length=1)
    result = train(env=env, algo=kind, envs_per_actor=8, rollout_length=8, steps=1500, lr=0.02, **options)
    assert 0 <= result.mean_return_100 < 0.15
    assert metrics(result.run_dir)[0]["reward/mean"] > 0


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ({"rewards": lambda self, batch: batch.reward[0]}, r"shape \[T, B\]"),
        ({"extra_losses": lambda self, batch, outputs: {"x": outputs.values}}, "mean"),
        ({"extra_losses": lambda self, batch, outputs: {"value": outputs.values.mean()}}, "Rename"),
        ({"defaults": {"lrr": 1}}, "Mine's defaults: unknown option lrr. Did you mean lr"),
    ],
)
def test_mistakes_are_named(train, body, problem):
    with pytest.raises(UsageError, match=problem):
        train(env=toys.Toy, algo=type("Mine", (IMPALA,), body), **BRIEF)


class Optional(PPO):
    defaults = {"clip": 0.3}

    class Options(PPO.Options):
        sizes: tuple[int, ...] = option((1,), "Sizes.", least=1)
        loud: bool = option(True, "Loud.", fixed=True)


def test_own_options_are_flags_that_are_checked_saved_and_resumed(tmp_path, capsys):
    line = (
        f"train --loud cartpole --no-loud --algo {__name__}:Optional --actors 0 --steps 64 --run-dir {tmp_path}".split()
    )
    assert main([*line, "--sizes", "0"]) == 2
    assert "--sizes must be at least 1" in capsys.readouterr().err
    assert main([*line, "--sizes", "2", "3", "--envs-per-actor", "2"]) == 0
    assert main(["resume", str(tmp_path), "--loud"]) == 2
    assert main(["resume", str(tmp_path), "--steps", "200", "--epochs=2"]) == 0
    saved = checkpoint(tmp_path)["options"]
    assert [saved[name] for name in ("sizes", "loud", "clip", "epochs", "lag")] == [[2, 3], False, 0.3, 2, 0]
    with pytest.raises(SystemExit):
        main([*line, "--help"])
    assert "--sizes" in capsys.readouterr().out


@pytest.mark.parametrize("optimiser", ["SGD", "torch.optim.SGD", "torch.optim:SGD", torch.optim.SGD])
def test_any_torch_optimiser_is_used_with_its_keywords(optimiser):
    plan = plan_for(env=toys.Toy, optimiser=optimiser, optimiser_kwargs={"momentum": 0.5}, weight_decay=0.25)
    made = trainer_for(plan).optimiser.rule.optimiser
    assert (type(made), made.defaults["momentum"], made.defaults["weight_decay"]) == (torch.optim.SGD, 0.5, 0.25)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"optimiser": "adamm"}, "Did you mean adam"),
        ({"optimiser": "lbfgs"}, "Choose another"),
        ({"optimiser_kwargs": {"momentum": 1}}, "momentum.*--optimiser-kwargs"),
    ],
)
def test_a_bad_optimiser_is_refused_before_the_run(train, tmp_path, options, problem):
    with pytest.raises(UsageError, match=problem):
        train(env=toys.Toy, **options)
    assert not list(tmp_path.iterdir())


class Beta(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.num_outputs = 2 * space.shape[0]

    def forward(self, outputs):
        beta = torch.distributions.Beta(*(nn.functional.softplus(outputs) + 1).chunk(2, -1))
        return torch.distributions.TransformedDistribution(beta, torch.distributions.AffineTransform(-1.001, 2.002))

    def mode(self, outputs):
        a, b = (nn.functional.softplus(outputs) + 1).chunk(2, -1)
        return 2 * a / (a + b) - 1


def test_an_own_distribution_learns_in_an_actor_and_exports(train, tmp_path):
    env = partial(toys.Sampled, None, toys.box(2, low=0, high=10), lambda action: -abs(action - [2, 7]).sum(), 1)
    options = {"envs_per_actor": 16, "rollout_length": 8, "steps": 8000, "lr": 0.01, "algo": "a2c", "actors": 1}
    run = train(env=env, distribution=Beta, normalise_observations=False, report_seconds=1e-6, **options).run_dir
    assert max(row["learner/behaviour_kl"] for row in metrics(run)) < 1e-6
    assert load_policy(run).predict([0.0])[0] == pytest.approx([2, 7], abs=1.2)
    assert main(["export", str(run), "--out", str(tmp_path / "policy.pt2")]) == 0


def test_the_auxiliary_loss_falls(train):
    algo = f"{EXAMPLES}/auxiliary_loss.py:PredictsRewards"
    rows = metrics(
        train(
            env=toys.Toy, algo=algo, **BRIEF | {"steps": 640}, lr=0.01, normalise_rewards=False, report_seconds=1e-6
        ).run_dir
    )
    assert rows[-1]["loss/reward"] < rows[0]["loss/reward"] / 3


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"algo": f"{EXAMPLES}/curiosity.py:RND"}, "return"), ({"algo": "ppo", "novelty": 0}, "steps")],
    ids=["rnd", "ppo"],
)
def test_curiosity_solves_what_plain_ppo_does_not(train, options, reason):
    result = train(env=f"{EXAMPLES}/curiosity.py:Tunnel", **options, steps=100_000, stop_at_return=0.9)
    assert checkpoint(result.run_dir)["options"]["novelty"] == 0
    assert result.stop_reason == reason
    assert reason == "return" or result.mean_return_100 == 0


def test_pqn_learns_cartpole_and_loads(train):
    result = train(env="CartPole-v1", algo=f"{EXAMPLES}/pqn.py:PQN", stop_at_return=200)
    assert result.stop_reason == "return"
    assert checkpoint(result.run_dir)["options"]["encoder"] == f"{EXAMPLES}/pqn.py:encoder"
    assert load_policy(result).state_dict().keys() >= weights(result.run_dir).keys()


@pytest.mark.slow
def test_the_manuals_ddpg_learns_resumes_and_exports(train, tmp_path):
    code = "\n".join(step for language, step in steps(ROOT / "docs" / "own-algorithm.md") if language == "python")
    (tmp_path / "manual.py").write_text(code.replace("actorlearner.train(", "str.format('', "))
    env = partial(toys.Sampled, None, toys.box(1, low=0, high=10), lambda action: -abs(action[0] - 7), 1)
    options = {"env": env, "algo": f"{tmp_path}/manual.py:DDPG", "replay_start": 200, "minibatch_size": 32, "lr": 1e-4}
    result = train(**options, steps=2000)
    assert result.mean_return_100 > -1.8  # from -2.9
    assert train(**options, steps=2100, run_dir=result.run_dir, resume_if_exists=True).env_steps >= 2100
    assert main(["export", str(result.run_dir), "--out", str(tmp_path / "policy.pt2")]) == 0


@pytest.mark.parametrize("parent", [IMPALA, PPO])
@pytest.mark.parametrize("module", [__name__, "actorlearner.algorithms.mine"])
def test_an_algorithm_has_the_same_powers_wherever_its_file_lies(parent, module):
    kind = type("Mine", (Predicts, parent), {"__module__": module, "defaults": {"lr": 0.123}})
    plan = plan_for(env=toys.Counting, algo=kind)
    trainer = trainer_for(plan)
    assert update(trainer, rollouts_of(plan)[0])["loss/clock"] > 0  # which is made of the features
    assert trainer.optimiser.lr == 0.123
    same = type("Mine", (parent,), {"__module__": module})
    assert trainer_for(plan_for(env=toys.Counting, algo=same)).update_path.is_all_native


def test_a_flag_beats_a_variable_that_negates_an_algorithms_switch(monkeypatch, tmp_path):
    (tmp_path / "run.toml").write_text("double_q = true")
    monkeypatch.setenv("ACTORLEARNER_NO_DOUBLE_Q", "1")
    assert not complete(gather(tmp_path / "run.toml", {}))["double_q"]
    assert complete(gather(tmp_path / "run.toml", {"double_q": True}))["double_q"]


def test_ranks_agree_when_a_loss_reaches_a_parameter_on_only_one_of_them():
    barrier, table = threading.Barrier(2, timeout=20), [None, None]

    def step(rank):
        group = ThreadRanks(rank, barrier, table)
        algorithm = trainer_for(plan, group=group).algorithm
        algorithm.third.step()  # with no gradient on any rank
        if rank:
            algorithm.plain.bias.grad = torch.ones(1)
        algorithm.third.step()
        return algorithm.plain.bias.grad.item(), algorithm.plain.weight.grad

    plan = plan_for(env=toys.Toy, algo=Several)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(step, range(2))) == [(0.5, None)] * 2
