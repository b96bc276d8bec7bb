"""Runs and policies are scored, exported, saved and trained further from Python."""

import json
import random

import numpy as np
import pytest
import torch
from torch import nn

import actorlearner
from actorlearner import UsageError, cli
from actorlearner.runs import checkpoints
from tests.parts import stir

SMALL = {"env": "CartPole-v1", "envs_per_actor": 4, "rollout_length": 8, "steps": 64}
OBS = np.random.default_rng(0).standard_normal((5, 4))


def test_evaluate_plays_what_the_command_does_and_leaves_the_generators_alone(train, capsys):
    result = train(**SMALL)
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    score = actorlearner.evaluate(result, episodes=5)
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert actorlearner.evaluate(actorlearner.load_policy(result), episodes=5).returns == score.returns
    capsys.readouterr()
    assert cli.main(["eval", str(result.run_dir), "--json", "--episodes", "5"]) == 0
    assert json.loads(capsys.readouterr().out)["returns"] == score.returns
    assert actorlearner.evaluate(result, episodes=2, max_episode_steps=3).lengths == [3, 3]
    with pytest.raises(UsageError, match="unknown option episode"):
        actorlearner.evaluate(result, episode=3)


def test_evaluate_takes_the_env_of_evaluations_or_another(train):
    options = {"env": "tests.toys:Opposed", "eval_env_kwargs": {"wanted": 0}, "steps": 1600, "lr": 0.02}
    result = train(**SMALL | options)
    assert actorlearner.evaluate(result).mean_return == 0
    assert actorlearner.evaluate(result, env="tests.toys:Opposed").mean_return == 0
    assert actorlearner.evaluate(result, env_kwargs={"wanted": 1}).mean_return == 1


def test_a_saved_policy_is_loaded_scored_and_exported(tmp_path):
    policy = stir(actorlearner.make_policy(env="CartPole-v1", algo="dqn", hidden=[8]))
    actorlearner.save_policy(policy, path := tmp_path / "new" / "policy.pt")
    assert actorlearner.load_policy(path).value(OBS) == pytest.approx(policy.value(OBS))
    assert cli.main(["eval", str(path), "--episodes", "2"]) == 0
    module = torch.export.load(actorlearner.export(policy, tmp_path / "policy.pt2")).module()
    assert module(torch.tensor(OBS).float()).tolist() == policy.predict(OBS)[0].tolist()


@pytest.mark.parametrize("as_policy", [False, True])
def test_a_warm_start_brings_the_network_and_the_statistics(train, as_policy):
    network = {"hidden": [5], "core": "gru", "core_size": 3, "transforms": ["stack=2"], "reward_scale": 3.0}
    first = train(**SMALL | network | {"steps": 3200, "envs_per_actor": 100}, algo="ppo")
    before = actorlearner.load_policy(first)
    start = {"warm_start": before} if as_policy else {"warm_start": first, "algo": "ppo"}
    second = train(**SMALL | start | {"steps": 32}, lr=0)
    after = actorlearner.load_policy(second)
    assert (after.blueprint.config, after.record.options["algo"]) == (before.blueprint.config, "ppo")
    assert after.value(OBS / 10) == pytest.approx(before.value(OBS / 10), rel=0.05)
    assert train(**SMALL | start, lr=0, run_dir=second.run_dir, resume_if_exists=True).env_steps == 64


def test_a_warm_start_brings_a_class_that_cannot_be_imported(train):
    def encoder(space):
        return nn.Linear(space.shape[0], 7)

    policy = actorlearner.make_policy(env="CartPole-v1", encoder=encoder)
    after = actorlearner.load_policy(train(**SMALL, warm_start=policy, lr=0), encoder=encoder)
    assert torch.equal(after.network.output.weight, policy.network.output.weight)


def test_a_warm_start_brings_the_critics_of_sac(train):
    options = SMALL | {"env": "Pendulum-v1", "algo": "sac"}
    first = train(**options, hidden=[8], critic_layer_norm=False, replay_start=8, minibatch_size=8)
    runs = first, train(**options, warm_start=first, seed=1)
    old, new = (checkpoints.newest(run.run_dir)[1]["policies"]["main"]["parts"] for run in runs)
    torch.testing.assert_close(new["critics"], old["critics"])


def test_the_short_help_has_the_common_options_and_leads_to_the_rest(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    texts = []
    for word in ("--help", "--help-all"):
        with pytest.raises(SystemExit):
            cli.main(["train", word])
        texts.append(capsys.readouterr().out)
    assert texts[0].count("\n") <= 50 and "--help-all" in texts[0] and "--env-kwargs" in texts[0]
    assert "--rank-timeout" in texts[1] and "--rank-timeout" not in texts[0]


@pytest.mark.parametrize(("earlier", "chosen"), [("dqn", "dqn"), ("a2c", "ppo")])
def test_a_warm_start_says_which_algorithm_goes_on_unless_one_is_named(train, messages, earlier, chosen):
    first = train(**SMALL, algo=earlier)
    train(**SMALL, algo="a2c", warm_start=first)
    assert not any("auto chose" in line for line in messages)
    second = train(**SMALL, warm_start=first)
    assert any(line.startswith(f"auto chose {chosen}, since") for line in messages)
    assert checkpoints.newest(second.run_dir)[1]["options"]["algo"] == chosen
