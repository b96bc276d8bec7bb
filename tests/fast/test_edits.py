"""An edit to the Python of a built-in update takes effect, though the kernels have their own copy."""

import importlib
import inspect
import textwrap
from functools import partial, reduce
from itertools import islice

import numpy as np
import pytest
import torch
from gymnasium import spaces

from actorlearner import algorithms, returns
from actorlearner.config.schema import ComputeConfig
from actorlearner.fast import trial
from actorlearner.fast.acting import runner_for
from actorlearner.policy.inputs import entities
from tests import parts
from tests.fast.cases import env_with, trainer_for, weights
from tests.fast.networks import OBSERVATIONS
from tests.fast.test_updates import SMALL, assert_same_learning, batch_for, pair

REPLAY = {"replay_start": 1, "replay_size": 1000, "updates_per_step": 0.2, "minibatch_size": 8}
PPO = {"algo": "ppo", "epochs": 2}
IMPALA = {"algo": "impala"}
DQN = REPLAY | {"algo": "dqn"}
SAC = REPLAY | {"algo": "sac", "env": env_with(actions=spaces.Box(-1, 1, (2,))), "policy_delay": 2}


@pytest.fixture
def edit(monkeypatch):
    """Changes the source of one of the package's functions, and runs it as its module would."""

    def change(name, old, new):
        module, _, path = name.partition(":")
        module = importlib.import_module(f"actorlearner.{module}")
        *owners, function = path.split(".")
        owner = reduce(getattr, owners, module)
        source = textwrap.dedent(inspect.getsource(getattr(owner, function)))
        assert source.count(old) == 1, f"{name} no longer has {old!r}"
        exec(source.replace(old, new), vars(module), made := {})
        monkeypatch.setattr(owner, function, made[function])

    return change


EDITS = {
    "PPO's sign": (PPO, "algorithms.ppo:clipped_surrogate", "-torch.minimum", "torch.minimum"),
    "the sign with a core": (PPO | {"core": "gru"}, "algorithms.ppo:clipped_surrogate", "-torch.min", "torch.min"),
    "the upper clip": (PPO, "algorithms.ppo:clipped_surrogate", "1 + clip", "1.08 + clip"),
    "the value clip": (PPO | {"value_clip": 10}, "algorithms.ppo:value_loss", "(-clip, clip)", "(-9, 9)"),
    "a late weight": (PPO, "algorithms.ppo:PPO.policy_loss", "return ", "return (1 + (progress > 0.4)) * "),
    "a new figure": (PPO, "algorithms.ppo:PPO.update", "| figures", '| figures | {"mine": 1.0}'),
    "GAE": (PPO, "returns:gae", "gamma * lam *", "gamma *"),
    "time limits": (PPO, "returns:_goes_on", "terminated, truncated)", "terminated, terminated)"),
    "V-trace": (IMPALA, "returns:vtrace", "rhos.clamp(max=c_max)", "rhos"),
    "the entropy's gradient": (IMPALA, "policy.heads:Head.score", "-(log_probs.exp() *", "-(log_probs.exp().data *"),
    "the floor": (IMPALA, "algorithms.actor_critic:ActorCritic.standardised", "/ divisor\n", "/ deviation\n"),
    "DQN's loss": (DQN, "algorithms.dqn:q_loss", ".square() / 2", ".abs()"),
    "DQN's target copy": (DQN, "algorithms.dqn:DQN.update", "target_period == 0", "target_period < 0"),
    "DQN's priorities": (DQN, "algorithms.dqn:DQN._learn", "targets).abs()", "targets).square()"),
    "SAC's loss": (SAC, "algorithms.sac:SAC._train_policy", "* log_prob - values", "* -log_prob - values"),
    "SAC's target": (SAC, "algorithms.sac:SAC.update", "self.config.tau", "0.9 * self.config.tau"),
    "SAC's pessimism": (SAC, "algorithms.sac:cautious_value", "- pessimism", "+ pessimism"),
    "the gradient's clip": (PPO, "algorithms.optimiser:Optimiser.apply", ".clamp(min=1)", ""),
    "the optimiser's step": (IMPALA, "algorithms.optimiser:Optimiser.step", "else loss)", "else -loss)"),
    "Adam": (IMPALA, "fast.optimiser:FunctionalRule.apply", '"maximize": False', '"maximize": True'),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_noticed_and_runs(edit, name):
    options, *change = EDITS[name]
    options = SMALL | options
    edit(*change)
    plain, edited = pair(options)
    assert not edited.update_path.is_all_native
    assert "the Python update has been changed" in edited.path
    if name != "Adam":  # --no-fast has torch's own
        assert_same_learning(options, plain, edited)


SET = {"env": env_with(OBSERVATIONS["set"]), "max_entities": 4}
NETWORK_EDITS = {
    "the resets": ({"core": "gru"}, "policy.cores:Core._in_stretches", "if resets is not None:", "if False:"),
    "the core's gradient": (
        {"core": "gru"},
        "policy.cores:Core.forward",
        "x.float().view",
        "(x / 2 + x.data / 2).view",
    ),
    "the pooling": (SET, "policy.inputs.entities:EntityEncoder.forward", "pool(encoded,", "pool(encoded + 1,"),
    "the normaliser": ({}, "policy.normalisers:Normalised.forward", "-CLIP, CLIP", "-1, 1"),
    "the output layer": ({}, "policy.network:Network.forward", "return outputs,", "return 2 * outputs,"),
}


@pytest.mark.parametrize("name", NETWORK_EDITS)
def test_an_edit_to_the_network_runs_in_the_learner_and_in_the_actors(edit, name):
    options, *change = NETWORK_EDITS[name]
    options = SMALL | PPO | options
    edit(*change)
    plain, edited = pair(options)
    assert not edited.update_path.is_all_native
    assert "network's passes" not in edited.path
    assert_same_learning(options, plain, edited, batches=1)
    runner = runner_for(edited.policy, ComputeConfig(), np.zeros(1), 0, False)
    runner.refresh()
    assert runner.network is None


def test_an_edit_to_later_epochs_is_noticed(monkeypatch):
    draw = algorithms.PPO.minibatches
    monkeypatch.setattr(algorithms.PPO, "minibatches", lambda self, batch, n: islice(draw(self, batch, n), n))
    assert not trainer_for(SMALL | PPO).update_path.is_all_native


@pytest.mark.parametrize("options", [PPO, DQN])
def test_an_edit_to_what_durations_do_is_noticed(monkeypatch, options):
    for name in ("gae", "n_step_targets"):
        monkeypatch.setattr(returns, name, partial(without_durations, getattr(returns, name)))
    assert "has been changed" in trainer_for(SMALL | options).path


def without_durations(function, *arguments, **named):
    given = inspect.signature(function).bind(*arguments, **named).arguments
    return function(**given | {"gamma": float(torch.as_tensor(given["gamma"], dtype=torch.float64).max())})


def test_an_edit_to_how_text_is_read_is_noticed(monkeypatch):
    options = SMALL | PPO | {"env": env_with({"text": spaces.Text(9, charset="ab ")})}
    assert trainer_for(options).update_path.is_all_native
    each = entities.for_each_entity
    monkeypatch.setattr(entities, "for_each_entity", lambda *given: 5 * each(*given))
    assert not trainer_for(options).update_path.is_all_native


def test_a_hook_around_the_update_keeps_the_kernels():
    class Watching(algorithms.PPO):
        def after_update(self, *given):
            super().after_update(*given)

    assert trainer_for(SMALL | {"algo": Watching}).update_path.is_all_native


def test_an_edit_to_the_optimiser_alone_is_told_of(edit, messages, caplog):
    caplog.set_level("INFO", "actorlearner")
    edit(*EDITS["the gradient's clip"][1:])
    assert_same_learning(SMALL, *pair(SMALL | PPO | {"core": "gru"}), batches=1)
    assert sum("the optimiser's steps run in torch" in line for line in messages) == 1


def test_a_fault_in_an_edit_shows_where_it_is(edit):
    edit("algorithms.ppo:clipped_surrogate", "log_ratio.clamp", "logratio.clamp")
    trainer = trainer_for(SMALL | PPO)
    with pytest.raises(NameError, match="logratio"):
        trainer.update(batch_for(trainer, SMALL, np.random.default_rng(0)), 0.0)


def test_an_edit_that_changes_no_result_keeps_the_kernels(edit):
    edit("algorithms.ppo:value_loss", "(values - targets).square()", "(targets - values) ** 2")
    assert trainer_for(SMALL | PPO).update_path.is_all_native


@pytest.mark.parametrize("options", [PPO, PPO | {"core": "gru"}, DQN, SAC])
def test_the_trial_leaves_no_trace(monkeypatch, options):
    def learned():
        trainer = trainer_for(SMALL | options)
        assert "native kernels" in trainer.path
        trainer.update(batch_for(trainer, SMALL, np.random.default_rng(0)), 0.0)
        return weights(trainer), torch.get_rng_state()

    tried = learned()
    monkeypatch.setattr(trial, "disagreement", lambda native, algorithm: None)
    assert all(map(torch.equal, tried, learned()))


def test_the_trial_passes_for_a_policy_with_several_agents():
    trainer = parts.trainer_for(parts.plan_for(env="mpe2.simple_spread.simple_spread:parallel_env", algo="ppo"))
    assert trainer.policy.spaces.seats == 3
    assert "updates run in the native kernels" in trainer.path
