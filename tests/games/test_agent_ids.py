"""Agents that share a policy can tell themselves apart, in training and in use."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo.utils import parallel_to_aec
from torch import nn

from actorlearner import UsageError, evaluate, export, load_policy
from actorlearner.runs import checkpoints
from actorlearner.tools.export import formats
from tests.games import toy_games as toys
from tests.games.test_rollouts import collecting, received
from tests.parts import plan_for, stir, tensors

PPO = {"algo": "ppo", "lr": 1e-2, "epochs": 4, "minibatch_size": 128, "envs_per_actor": 16, "rollout_length": 8}
SINGERS = ["alto", "bass", "tenor"]


class Chord(toys.Together):
    """Pays each singer for the note that lies as far above the one that all hear as its place in the list says."""

    possible_agents = SINGERS
    render_mode = None

    def observation_space(self, agent):
        return spaces.Discrete(3)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.heard = list(self.possible_agents), int(self.rng.integers(3))
        return dict.fromkeys(self.agents, self.heard), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.agents = []
        rewards = {
            agent: float(note == (self.heard + place) % 3) for place, (agent, note) in enumerate(actions.items())
        }
        return dict.fromkeys(actions, 0), rewards, dict.fromkeys(actions, True), {}, {}


class Quartet(Chord):
    possible_agents = [*SINGERS, "soprano"]


class Own(nn.Linear):
    def __init__(self, observation_space, num_outputs):
        super().__init__(*observation_space.shape, num_outputs + 1)

    def forward(self, x):
        return super().forward(x).tensor_split([-1], 1)


def test_agents_that_see_the_same_learn_parts_of_their_own(train, tmp_path, messages):
    result = train(env=Chord, steps=12_000, **PPO)
    policy, heard = load_policy(result), np.repeat([0, 1, 2], 3)
    right = [0, 1, 2, 1, 2, 0, 2, 0, 1]
    assert policy.predict(heard, agent=SINGERS * 3)[0].tolist() == right
    assert policy.predict(1, agent="tenor")[0] == policy.action_probabilities(1, agent="tenor").argmax() == 0
    assert policy.log_prob(1, 0, agent="tenor") > -0.2 > -2 > policy.log_prob(1, 0, agent="bass")
    assert evaluate(result, episodes=4).returns == [1] * 4

    with pytest.raises(UsageError, match=r"act differently.* predict\(obs, agent='alto'\)"):
        policy.predict(1)
    with pytest.raises(UsageError, match=r"no agent 'tenr'\. Did you mean tenor"):
        policy.predict(1, agent="tenr")
    assert min(evaluate(result, Quartet, episodes=2).returns) >= 0.75
    assert any("new agents" in line for line in messages)

    onnxruntime = pytest.importorskip("onnxruntime")
    path = export(policy, tmp_path / "choir.onnx")
    assert json.loads(onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map["agents"]) == SINGERS
    run = formats.read_onnx(path.read_bytes())
    assert run([heard, np.tile([0, 1, 2], 3)])[0].tolist() == right
    assert run([heard[:3], np.array([-1, 1, 3])])[0].tolist() == [-(2**63), 1, -(2**63)]


def test_agents_that_act_alike_need_no_name(train, messages):
    policy = load_policy(train(env=toys.Hunt, steps=4000, **PPO), "hunter")
    assert [policy.predict(cue)[0] for cue in (4, 5, 6)] == [0, 1, 2]
    assert sum("acts as their average" in line for line in messages) == 1


def test_a_run_from_before_agent_ids_resumes_without_them(train):
    first = train(env=Chord, agent_ids="off", steps=1, **PPO)
    path, saved = checkpoints.newest(first.run_dir)
    del saved["options"]["agent_ids"]
    checkpoints.write(path, saved)
    resumed = train(env=Chord, run_dir=first.run_dir, resume_if_exists=True, steps=first.env_steps + 1)
    assert resumed.env_steps > first.env_steps
    policy = load_policy(resumed)
    assert (policy.action_probabilities(0, agent="alto") == policy.action_probabilities(0, agent="bass")).all()


@pytest.mark.parametrize(
    ("options", "told_apart"),
    [
        ({"env": lambda: parallel_to_aec(Chord())}, SINGERS),
        ({"env": Chord, "self_play": True}, SINGERS),
        ({"env": toys.Nim, "self_play": True}, []),
        ({"env": toys.Nim, "self_play": True, "agent_ids": "on"}, ["first", "second"]),
        ({"env": Chord, "agent_ids": "off"}, []),
        ({"env": partial(toys.Crowd, {})}, []),
        ({"env": Chord, "policy_map": "separate"}, []),
    ],
)
def test_who_is_told_apart(options, told_apart):
    assert list(plan_for(**options).spaces.agent_ids) == told_apart


@pytest.mark.parametrize(
    "options",
    [
        {"transforms": ["stack=2"], "core": "gru"},
        {"central_critic": True},
        {"encoder": lambda space: nn.Linear(*space.shape, 8)},
        {"policy": Own},
    ],
    ids=["memory", "central critic", "own encoder", "own network"],
)
def test_every_network_acts_learns_and_predicts_for_the_same_agent(options):
    with collecting(partial(stir, size=0.3), env=Chord, envs_per_actor=1, **options) as (collector, built):
        batch, policy = tensors(received(collector)[0]["main"]), built["main"]
    torch.testing.assert_close(policy.unroll(batch).log_prob, batch.log_prob, atol=1e-5, rtol=1e-5)
    heard, notes = batch.obs["observation"][0].reshape(3, -1)[:, -1], batch.actions["discrete"][0, :, 0]
    chances = policy.action_probabilities(heard, agent=SINGERS)
    assert np.log(chances[range(3), notes]) == pytest.approx(batch.log_prob[0].numpy(), abs=1e-5)
    assert np.ptp(chances, 0).max() > 0.01
