"""DQN, SAC and an algorithm of the user's learn from replay with a recurrent core."""

from functools import partial

import numpy as np
import pytest
import torch

from actorlearner import UsageError, export, load_policy
from actorlearner.algorithms import DQN, Algorithm, ReplayFeed
from actorlearner.cli import main
from tests import toys
from tests.commands import checkpoint, metrics
from tests.integration.test_inproc import with_threads
from tests.parts import plan_for, rollouts_of, trainer_for, update

SMALL = {"core": "gru", "core_size": 16, "hidden": [16], "envs_per_actor": 8, "rollout_length": 4, "burn_in": 2}
SMALL |= {"minibatch_size": 64, "replay_start": 128, "threads": 1, "test_episodes": 0}
BRIEF = SMALL | {"steps": 256, "updates_per_step": 1 / 16}


class Cue(toys.Toy):
    """Shows a sign, nothing, and then a question. It pays 1 for an answer with that sign, and half without memory."""

    observation_space = toys.box(2)

    def __init__(self, continuous=False):
        super().__init__(length=3)
        self.action_space = toys.Steered.action_space if continuous else self.action_space

    def observe(self):
        self.sign = self.sign if self.t else self.np_random.choice([-1, 1])
        return np.array([self.sign * (self.t == 0), self.t == 2], np.float32)

    def reward(self, action):
        return float(self.t == 2) * (1 + self.sign * signed(action)) / 2


def signed(action):
    return float(action[0]) if np.ndim(action) else 2 * int(action) - 1


ENVS = {"dqn": Cue, "sac": partial(Cue, continuous=True)}


@pytest.mark.parametrize("algo", ENVS)
def test_a_cue_is_remembered_by_actions_and_by_values(train, algo):
    own = {"target_period": 10} if algo == "dqn" else {"tau": 0.1, "policy_delay": 1}
    result = train(env=ENVS[algo], algo=algo, steps=2400, updates_per_step=1 / 8, lr=0.01, gamma=0.5, **SMALL, **own)
    policy = load_policy(result)
    for sign in (-1, 1):
        state, values = None, []
        for obs in ([sign, 0], [0, 0], [0, 1]):
            values.append(policy.value(obs, state))
            action, state = policy.predict(obs, state, deterministic=True)
        assert signed(action) * sign > 0.7
        assert values == pytest.approx([0.25, 0.5, 1], abs=0.1)


def test_the_critics_loss_trains_the_core_that_they_read():
    plan = plan_for(env=ENVS["sac"], algo="sac", policy_delay=1, **BRIEF | {"replay_start": 1})
    trainer = trainer_for(plan)
    trainer.policy.network.output.weight.detach().zero_()  # so that no other loss reaches the core
    core = trainer.policy.network.towers[0].core.rnn.weight_hh_l0
    before = core.clone()
    update(trainer, rollouts_of(plan)[0])
    assert trainer.optimiser.updates == 1
    assert not torch.equal(core, before)


def test_a_target_takes_only_a_legal_next_action():
    plan = plan_for(env=partial(toys.Masked, (9,)), algo="dqn", gamma=1, n_step=1, **BRIEF | {"replay_start": 1})
    trainer = trainer_for(plan)
    for network in (trainer.policy.network, trainer.algorithm.target):
        network.output.weight.detach().zero_()
        network.output.bias.detach().copy_(torch.tensor([*range(9), 4]))  # each action is worth its number
    sample = next(trainer.feed.batch(rollouts_of(plan)[0], 0))
    best = (sample.next_obs["action_mask"] * torch.arange(9)).amax(1)
    assert len(best.unique()) > 2
    torch.testing.assert_close(trainer.algorithm.targets(sample), sample.reward + best)


@pytest.mark.parametrize("algo", ENVS)
def test_central_inference_sends_the_states_that_replay_stores(tmp_path, algo):
    options = {"env": f"{__name__}:Cue", "env_kwargs": {"continuous": algo == "sac"}, "algo": algo, "lag": 0}
    assert with_threads(tmp_path, 1, inference="central", save_replay=True, **options, **BRIEF)["updates"] == 8
    states = checkpoint(tmp_path)["policies"]["main"]["feed"]["buffer"]["streams.states"]
    assert states.any(1).tolist().count(False) == 3 * 8  # every third rollout begins an episode
    assert states.shape == (8 * 8, 16)


def test_a_saved_buffer_is_resumed_with_other_sequences(train):
    run = train(env=Cue, algo="dqn", save_replay=True, prioritised=True, **BRIEF).run_dir
    assert main(["resume", str(run), "--steps", "384", "--rollout-length", "2", "--burn-in", "5"]) == 0
    assert (metrics(run)[-1]["updates"], metrics(run)[-1]["replay/transitions"]) == (16, 384)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ENVS)
def test_an_export_acts_as_predict_does(train, tmp_path, algo):
    from tests.tools.test_export import assert_agrees

    policy = load_policy(train(env=ENVS[algo], algo=algo, **BRIEF))
    export(policy, tmp_path / "policy.pt2")
    assert_agrees(policy, tmp_path / "policy.pt2")


class Checking(DQN):
    """Fails on a sequence that strays from its env."""

    def extra_losses(self, batch, outputs):
        obs = batch.sequences.obs["observation"].view(*batch.sequences.resets.shape, 2)
        rows = batch.sequences.rows
        later = rows[rows >= obs.shape[1]]
        moved = (obs.flatten(0, 1)[later] - obs.flatten(0, 1)[later - obs.shape[1]]).unique(dim=0)
        assert moved.tolist() == [[0, 1]]
        return {"checked": outputs.values.sum() * 0}


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"rank_data": "split"}, {"rank_data": "shared"}])
def test_sequences_of_several_ranks_stay_apart(train, layout):
    options = {"env": f"{__name__}:Endless", "algo": f"{__name__}:Checking", "learners": 2, "prioritised": True}
    assert train(**options, **layout, **BRIEF).updates == 8


class Endless(toys.Counting):
    """Shows a random mark of its env, and the step."""

    def __init__(self):
        super().__init__(length=1000)

    def observe(self):
        self.mark = self.mark if self.t else self.np_random.random()
        return np.array([self.mark, self.t], np.float32)


@pytest.mark.parametrize("remembers", [True, False])
def test_an_own_algorithm_evaluates_its_sample_or_is_told_to(train, remembers):
    class QLearning(Algorithm):
        feed, head = ReplayFeed, "epsilon_greedy"

        def update(self, batch, progress):
            for sample in batch:
                outputs = sample.evaluate(self.policy) if remembers else self.policy.evaluate(sample.obs)
                targets = sample.targets(sample.evaluate_next(self.policy).outputs.detach().amax(-1), 0.5)
                self.gradient_step({"q": (outputs.outputs.gather(1, sample.actions)[:, 0] - targets).square().mean()})
            return {}

    if remembers:
        assert train(env=Cue, algo=QLearning, **BRIEF).updates == 8
    else:
        with pytest.raises(UsageError, match=r"sample.evaluate\(policy\)"):
            train(env=Cue, algo=QLearning, **BRIEF)
