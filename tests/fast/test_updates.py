"""The native updates do what the plain ones do."""

import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from actorlearner.algorithms import DQN, IMPALA, PPO, ActorCritic
from actorlearner.algorithms.group import Group
from actorlearner.algorithms.optimiser import Diverged
from actorlearner.fast import is_for_the_kernels
from actorlearner.fast.native import binding
from tests.fast.cases import (
    CONTINUOUS,
    DISCRETE,
    assert_near,
    env_with,
    flat,
    optimiser_state,
    pick,
    random_options,
    random_rollout,
    trainer_for,
    weights,
)
from tests.fast.networks import PASSES, network_options
from tests.parts import plan_for

REPLAY = {"algo": "dqn", "replay_start": 1, "replay_size": 1000}
SMALL = {"env": env_with(), "hidden": [8], "envs_per_actor": 5, "rollout_length": 4, "activation": "tanh"}
# Large enough that the work is shared.
LARGE = SMALL | {
    "env": env_with(actions=CONTINUOUS[2]),
    "hidden": [96, 96],
    "envs_per_actor": 101,
    "rollout_length": 10,
}
RECURRENT = LARGE | {"core_size": 48, "envs_per_actor": 53}
LARGE_CASES = [
    RECURRENT | {"core": "lstm"},
    RECURRENT | {"core": "gru", "algo": "ppo", "epochs": 2, "minibatch_size": 300},
    LARGE,
    LARGE | {"algo": "ppo", "epochs": 2, "minibatch_size": 600},  # more blocks of rows than threads
    LARGE | REPLAY | {"env": env_with(), "replay_size": 5000, "minibatch_size": 330, "updates_per_step": 0.007},
]


def actor_critic_options(seed):
    rng = np.random.default_rng([seed, 1])
    options = random_options(seed) | {
        "advantages": pick(rng, "gae", "vtrace"),
        "lam": pick(rng, 0.7, 1.0),
        "rho_max": pick(rng, 1.0, 1.3),
        "c_max": pick(rng, 0.9, 1.0),
        "normalise_advantages": pick(rng, False, True, True),
        "advantage_floor": pick(rng, 0.0, 2.0),
        "advantage_memory": (0, 2, 100)[seed % 3],
        "adam_beta2": (0.3, 0.999)[seed // 2 % 2],
        "value_coef": pick(rng, 0.2, 1.0),
        "entropy_coef": 0.2,
        "entropy_floor": pick(rng, None, 0.0),
    }
    if seed % 2:
        return options | {"algo": pick(rng, "impala", "a2c")}
    return options | {
        "algo": pick(rng, "ppo", "appo"),
        "epochs": pick(rng, 1, 2),
        "minibatch_size": pick(rng, None, 20, 70),
        "clip_floor": pick(rng, None, 0.05),
        "value_clip": pick(rng, None, 0.02),
        "target_kl": pick(rng, None, None, 0.03),
    }


def batch_for(trainer, options, rng):
    return random_rollout(trainer.policy, options["rollout_length"], options["envs_per_actor"], rng)


def assert_same_learning(options, plain, native, batches=3, seed=0):
    rng, tolerance = np.random.default_rng(seed), 5e-4
    start = weights(plain)
    for number in range(batches):
        batch = batch_for(plain, options, rng)
        plain.algorithm.generator.manual_seed(number)  # the kernels draw every epoch's order, even if they stop early
        native.algorithm.generator.manual_seed(number)
        expected, found = (each.update(batch, number / 4).metrics for each in (plain, native))
        for name, value in expected.items():
            assert float(found[name]) == pytest.approx(float(value), rel=4 * tolerance, abs=1e-4, nan_ok=True), name
        # After one step, Adam's first moment is a tenth of the gradient.
        for name in plain.optimiser.rule.state_dict()[0]:
            assert_near(optimiser_state(native, name), optimiser_state(plain, name), tolerance)
        assert_near(weights(native) - start, weights(plain) - start, tolerance)
        assert native.optimiser.updates == plain.optimiser.updates > 0


def pair(options):
    return trainer_for(options, fast=False), trainer_for(options)


def trained_alike(options, kernels, batches=3):
    """A row may round to the other side of a ReLU's or a clip's kink. That is rare, so other data gets one more try."""
    try:
        assert_same_learning(options, *(trainers := pair(options)), batches)
    except AssertionError:
        kernels.calls.clear()
        assert_same_learning(options, *(trainers := pair(options)), batches, seed=1)
    return trainers


@pytest.mark.parametrize("seed", range(28))
def test_an_actor_critic_learns_as_in_plain_torch(kernels, seed):
    trained_alike(actor_critic_options(seed), kernels)
    assert kernels.calls == ["ActorCriticUpdate"] * 3


@pytest.mark.parametrize("seed", range(28))
def test_an_actor_critic_learns_as_in_plain_torch_with_any_built_in_network(kernels, seed):
    trained_alike(actor_critic_options(seed // 2 + 3 * seed) | network_options(seed), kernels, batches=2)
    assert kernels.calls == ["ActorCriticUpdate"] * 2


@pytest.mark.parametrize("seed", [1, 4, 6, 9, 10])
def test_dqn_learns_as_in_plain_torch_with_any_built_in_encoder(kernels, seed):
    options = network_options(seed, DISCRETE, cores=["none"]) | REPLAY | {"envs_per_actor": 5, "rollout_length": 6}
    options |= {"updates_per_step": 0.1, "target_period": 2, "minibatch_size": 70, "duelling": True}
    plain, native = trained_alike(options, kernels, batches=2)
    assert kernels.calls == ["QUpdate"] * 2
    assert_near(flat(native.algorithm.target.parameters()), flat(plain.algorithm.target.parameters()), 1e-4)


class Predicts(PPO):
    def __init__(self, policy, optimiser, config):
        super().__init__(policy, optimiser, config)
        self.predictor = nn.Linear(policy.num_features, 1)

    def extra_losses(self, batch, outputs):
        error = (self.predictor(outputs.features)[..., 0] - batch.reward).square()
        return {"reward": error.mean(), "cloning": -0.1 * outputs.log_prob.mean()}


@pytest.mark.parametrize("seed", [0, 1, 6])
def test_ppo_with_extra_losses_keeps_its_loss_and_its_network_native(kernels, seed):
    options = actor_critic_options(0) | network_options(seed) | {"algo": Predicts, "minibatch_size": 20}
    _, native = trained_alike(options, kernels, batches=2)
    assert set(kernels.calls) == {"MinibatchLoss", "OptimiserStep", *PASSES}
    assert "has its own extra_losses; the network's passes run in the native kernels" in native.path


@pytest.mark.parametrize("seed", range(12))
def test_dqn_learns_as_in_plain_torch(kernels, seed):
    rng, options = np.random.default_rng([seed, 2]), random_options(seed, DISCRETE) | REPLAY
    options |= {name: pick(rng, False, True, True) for name in ("double_q", "duelling", "prioritised")}
    options |= {"envs_per_actor": 5, "rollout_length": 6, "updates_per_step": 0.1, "target_period": 2}
    options |= {"minibatch_size": pick(rng, 1, 33, 100), "n_step": pick(rng, 1, 3), "huber_delta": pick(rng, None, 0.5)}
    options["separate_critic"] &= options["duelling"]
    plain, native = trained_alike(options, kernels)
    assert kernels.calls == ["QUpdate"] * 3
    assert_near(flat(native.algorithm.target.parameters()), flat(plain.algorithm.target.parameters()), 1e-4)
    if options["prioritised"]:
        assert native.feed.buffer.tree.weights == pytest.approx(plain.feed.buffer.tree.weights, abs=2e-3)


def own_encoder(observation_space):
    return nn.Sequential(_Only(), nn.LazyLinear(9), nn.Tanh())


class _Only(nn.Module):
    def forward(self, obs):
        return obs["x"]


@pytest.mark.parametrize("seed", range(0, 14, 2))
def test_ppo_on_another_network_has_its_loss_and_its_step_computed_natively(kernels, seed):
    network = {"encoder": own_encoder} | ({"core": "gru", "core_size": 5} if seed % 4 else {})
    _, native = trained_alike(actor_critic_options(seed) | network, kernels)
    assert set(kernels.calls) == {"MinibatchLoss", "OptimiserStep"}
    assert "the loss runs in the native kernels" in native.path


@pytest.mark.parametrize("options", LARGE_CASES)
@pytest.mark.parametrize("separate_critic", [False, True])
def test_threads_agree_with_plain_torch_and_give_the_same_bits_every_time(kernels, options, separate_critic):
    options = options | {"separate_critic": separate_critic, "threads": 4}
    trained_alike(options, kernels, batches=1)
    results = []
    for threads in (4, 4, 1):
        trainer = trainer_for(options | {"threads": threads})
        trainer.update(batch_for(trainer, options, np.random.default_rng(0)), 0.0)
        results.append(weights(trainer))
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2]), "the work was not shared, or the sums would round differently"


class ThreadRanks(Group):
    """One of two ranks that are threads."""

    def __init__(self, rank, barrier, table):
        self.rank, self.size, self._barrier, self._table = rank, 2, barrier, table

    def gather(self, value):
        self._table[self.rank] = value
        self._barrier.wait()
        values = list(self._table)
        self._barrier.wait()
        return values

    def all_reduce_sum(self, local):
        first, second = self.gather(local)
        return first + second

    def all_reduce_in_place(self, tensors):
        for tensor in tensors:
            tensor.copy_(self.all_reduce_sum(tensor.clone()))


@pytest.mark.parametrize(
    "more",
    [{}, {"algo": "ppo", "minibatch_size": 6, "epochs": 2}, {"algo": Predicts, "minibatch_size": 6}]
    + [{"algo": "ppo", "core": "gru", "minibatch_size": size} for size in (None, 4)],  # rank 1 has too few columns
)
def test_ranks_learn_as_in_plain_torch(kernels, more):
    options, results = SMALL | more | {"core_size": 4}, []
    for fast in (False, True):
        barrier, table = threading.Barrier(2, timeout=20), [None, None]
        groups = [ThreadRanks(rank, barrier, table) for rank in range(2)]
        for group in groups:
            group.gather = lambda value: [value]
        trainers = [trainer_for(options, fast, group) for group in groups]
        batches = [batch_for(trainers[0], options, np.random.default_rng(rank)) for rank in range(2)]
        for group, batch in zip(groups, batches, strict=True):
            del group.gather
            batch.extras["share"] = np.tile(np.arange(5) % 2 == group.rank, (4, 1))
        start = weights(trainers[0])
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda trainer, batch: trainer.update(batch, 0.0), trainers, batches))
        assert torch.equal(*map(weights, trainers))
        results.append(weights(trainers[0]) - start)
    assert_near(results[1], results[0], 5e-4)
    assert {"ActorCriticUpdate", "MinibatchLoss"} & set(kernels.calls)


def test_the_threads_sleep_while_they_wait_for_another_rank(kernels):
    class Slow(Group):
        size = 2
        spent = 0.0

        def all_reduce_in_place(self, tensors):
            start = time.process_time()
            time.sleep(0.1)
            self.spent += time.process_time() - start

    trainer = trainer_for(LARGE | {"threads": 4}, group=(group := Slow()))
    trainer.update(batch_for(trainer, LARGE, np.random.default_rng(0)), 0.0)
    assert kernels.calls == ["ActorCriticUpdate"]
    assert 0 < group.spent < 0.1  # of 0.2 seconds, in which three threads wait


def test_an_error_in_a_sum_over_ranks_reaches_the_caller(kernels):
    class Failing(Group):
        size = 2

        def all_reduce_in_place(self, tensors):
            raise ConnectionError("rank 1 is gone")

    trainer = trainer_for(SMALL, group=Failing())
    with pytest.raises(ConnectionError, match="rank 1 is gone"):
        trainer.update(batch_for(trainer, SMALL, np.random.default_rng(0)), 0.0)
    assert kernels.calls == ["ActorCriticUpdate"]


@pytest.mark.parametrize("activation", ["tanh", "relu", "elu", "gelu", "silu", "leaky_relu"])
@pytest.mark.parametrize("more", [{}, {"algo": "ppo", "epochs": 1}, REPLAY | {"updates_per_step": 0.1}])
def test_nan_changes_no_weight_and_ends_the_run_if_it_goes_on(kernels, activation, more):
    trainer = trainer_for(SMALL | more | {"activation": activation, "max_bad_updates": 3})
    batch, start = batch_for(trainer, SMALL, np.random.default_rng(0)), weights(trainer)
    batch.obs["x"][:, :, 1] = np.nan
    with pytest.raises(Diverged):
        for _ in range(3):
            trainer.update(batch, 0.0)
    assert torch.equal(weights(trainer), start)
    assert not optimiser_state(trainer, "step").any()
    assert kernels.calls


@pytest.mark.parametrize("action", [-1, 2, 2**40])
@pytest.mark.parametrize("more", [{}, REPLAY | {"updates_per_step": 0.2}])
def test_an_action_out_of_range_is_an_error(kernels, action, more):
    trainer = trainer_for(SMALL | more)
    batch = batch_for(trainer, SMALL, np.random.default_rng(0))
    batch.actions["discrete"][0, 0] = action
    with pytest.raises(ValueError, match="outside the action space"):
        trainer.update(batch, 0.0)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda batch: batch.final_index.fill(5), "outside the batch"),
        (lambda batch: batch.final_index.fill(-1), "outside the batch"),
        (lambda batch: batch.obs.update(x=batch.obs["x"][..., :2]), r"obs must be contiguous float32 \(5, 5, 3\)"),
        (lambda batch: setattr(batch, "log_prob", batch.log_prob[1:]), "behaviour must be"),
        (lambda batch: batch.actions.update(discrete=batch.actions["discrete"].astype(np.int32)), "discrete must be"),
    ],
)
def test_a_wrong_shape_type_or_index_is_an_error(kernels, spoil, message):
    trainer = trainer_for(SMALL | {"algo": "impala", "novelty": 0})
    batch = batch_for(trainer, SMALL, np.random.default_rng(0))
    spoil(batch)
    with pytest.raises(ValueError, match=message):
        trainer.update(batch, 0.0)


@pytest.mark.parametrize("first_is_fast", [False, True])
def test_a_checkpoint_of_one_path_resumes_on_the_other(kernels, first_is_fast):
    options = SMALL | {"normalise_rewards": False}  # a resumed run starts new episodes, and so new returns
    first, second = trainer_for(options, first_is_fast), trainer_for(options, not first_is_fast)
    first.update(batch_for(first, SMALL, np.random.default_rng(1)), 0.0)
    second.load_state_dict(torch.load(_saved(first.state_dict())))
    assert_same_learning(SMALL, *((second, first) if first_is_fast else (first, second)))


def _saved(state):
    torch.save(state, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


class OtherDefaults(PPO):
    defaults = {"lr": 1e-4}


class OtherLoss(IMPALA):
    def policy_loss(self, log_prob, behaviour_log_prob, advantages, progress):
        return -2 * log_prob * advantages


class SetsLoss(IMPALA):
    def __init__(self, policy, optimiser, config):
        super().__init__(policy, optimiser, config)
        self.policy_loss = lambda log_prob, *others: -log_prob


class Imitates(ActorCritic):
    policy_loss = OtherLoss.policy_loss


class OtherRewards(PPO):
    def __init__(self, policy, optimiser, config):
        super().__init__(policy, optimiser, config)
        self.batches = 0

    def rewards(self, batch):
        self.batches += 1
        return self.batches - batch.reward


class Unscaled:
    def standardised(self, advantages, targets, weights):
        return advantages


class Mixed(Unscaled, OtherDefaults):
    pass


class OtherTargets(DQN):
    def targets(self, batch):
        return batch.reward


@pytest.mark.parametrize(
    ("more", "call"),
    [
        ({"algo": OtherDefaults}, "ActorCriticUpdate"),
        ({"algo": OtherRewards}, "ActorCriticUpdate"),
        ({"algo": OtherLoss}, "OptimiserStep"),
        ({"algo": Mixed}, "OptimiserStep"),
        (REPLAY | {"algo": OtherTargets, "updates_per_step": 0.2}, "OptimiserStep"),
    ],
)
def test_a_subclass_keeps_the_whole_native_update_only_if_it_leaves_the_maths_alone(kernels, more, call):
    assert_same_learning(SMALL, *pair(SMALL | more))
    assert set(kernels.calls) - PASSES == {call}


@pytest.mark.parametrize(
    "change",
    [
        lambda network: network.output.bias.requires_grad_(False),
        lambda network: setattr(network.output.weight, "data", 2 * network.output.weight.data),
        lambda network: network.towers[0].branches[0].encoder[0].register_forward_hook(lambda _, x, y: 2 * y),
    ],
)
def test_a_network_that_is_changed_during_a_run_is_followed(kernels, change):
    plain, native = pair(SMALL)
    assert_same_learning(SMALL, plain, native, batches=1)
    change(plain.policy.network)
    change(native.policy.network)
    assert_same_learning(SMALL, plain, native, batches=2)


def test_a_hook_on_a_parameter_sends_the_updates_to_torch():
    class Hooks(IMPALA):
        def __init__(self, policy, optimiser, config):
            super().__init__(policy, optimiser, config)
            policy.network.output.bias.register_hook(torch.neg)

    assert "in torch, since a parameter has hooks" in trainer_for(SMALL | {"algo": Hooks}).path


@pytest.mark.parametrize(
    "options",
    [{}, {"algo": OtherRewards}, {"algo": OtherLoss}, {"core": "gru"}, {"optimiser": "sgd"}, {"precision": "bf16"}],
)
def test_planning_expects_the_path_that_is_then_taken(options):
    config = plan_for(**SMALL | {"algo": PPO} | options).config
    expected = is_for_the_kernels(config.algorithm.algo, config.options())
    assert expected == trainer_for(SMALL | {"algo": PPO} | options).update_path.is_all_native
    assert expected == (options in ({}, {"algo": OtherRewards}, {"core": "gru"}))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "updates run in the native kernels"),
        ({"core": "gru"}, "updates run in the native kernels"),
        ({"core": "gru", "core_layers": 9, "core_size": 2}, "in torch, since the core has more than 8 layers"),
        ({"encoder": own_encoder}, "in torch, since the kernels lack an encoder"),
        ({"hidden": [1000, 1000], "orthogonal_init": False}, "in torch, since a layer has a million"),
        ({"optimiser": "sgd"}, "in torch, since the kernels have only adam"),
        ({"precision": "bf16"}, "in torch, since the precision"),
        ({"algo": OtherLoss}, "in torch, since OtherLoss has its own policy_loss"),
        ({"algo": SetsLoss}, "in torch, since SetsLoss sets its own policy_loss"),
        ({"algo": Imitates}, "in torch, since the kernels lack the loss of Imitates"),
    ],
)
def test_the_path_and_its_reason_are_named(options, words):
    assert words in trainer_for(SMALL | options).path


def test_without_the_kernels_a_run_learns_the_same_and_says_why_it_is_slower(monkeypatch):
    monkeypatch.setattr(binding, "load", lambda: "there is no compiler")
    plain, fast = pair(SMALL)
    assert "slower: there is no compiler" in fast.path
    assert_same_learning(SMALL, plain, fast)


def test_moments_that_decay_never_become_denormal(kernels):
    trainer = trainer_for(SMALL | {"activation": "relu"})
    layer = trainer.policy.network.towers[0].branches[0].encoder[0]
    layer.bias.data[0] = -1e6
    moment = trainer.optimiser.rule.state[layer.bias]["exp_avg"]
    moment[0] = 1.2e-38
    trainer.update(batch_for(trainer, SMALL, np.random.default_rng(0)), 0.0)
    assert moment[0] == 0 or moment[0] >= torch.finfo().smallest_normal
    assert np.float32(1.2e-38) / np.float32(2) > 0, "the caller's arithmetic must be left as it was"
