"""Copies a Stable-Baselines3 model into a policy, and checks that the two act alike.

What we have no form for is refused by name.
"""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np
import stable_baselines3 as sb3
import torch
from gymnasium import Space, spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.vec_env import VecNormalize, VecTransposeImage, unwrap_vec_wrapper
from torch import Tensor, nn

from actorlearner.algorithms.sac import Critics
from actorlearner.config.plain_data import plain
from actorlearner.config.schema import PolicyConfig, Reference, section
from actorlearner.data.moments import Moments, spread_of
from actorlearner.data.spaces import Spaces
from actorlearner.data.spaces.observations import MASK
from actorlearner.errors import UsageError
from actorlearner.policy.blueprint import Blueprint, decide
from actorlearner.policy.encoders import ACTIVATIONS
from actorlearner.policy.heads import LOG_STD_RANGE
from actorlearner.policy.inputs.base import InputSpec
from actorlearner.policy.inputs.categories import Categories
from actorlearner.policy.inputs.image import Image
from actorlearner.policy.inputs.table import Table
from actorlearner.policy.normalisers import Normalised
from actorlearner.policy.policy import Policy
from actorlearner.policy.record import Record

_HEADS = {"dqn": "epsilon_greedy", "sac": "squashed_gaussian"}
_TRIALS = 64
_ALGORITHMS = {"ppo": sb3.PPO, "a2c": sb3.A2C, "dqn": sb3.DQN, "sac": sb3.SAC}
Model = sb3.PPO | sb3.A2C | sb3.DQN | sb3.SAC
Statistics = dict[str, RunningMeanStd]


@dataclass
class Layers:
    """Holds a model's linear layers, first to last. A critic that shares the actor's CNN has only its last.

    Our critics are as deep as the actor, so those of another depth are left out.
    """

    algo: str
    extractor: nn.Module
    activation: str
    actor: list[nn.Linear]  # for SAC it ends in the means
    critics: list[list[nn.Linear]] = field(default_factory=list)

    @property
    def hidden(self) -> tuple[int, ...]:
        """Returns widths that hold the actor's hidden layers and the critics'."""
        columns = zip(self.actor, *self.critics, strict=True)
        return tuple(max(layer.out_features for layer in column) for column in columns)[:-1]


@torch.no_grad()
def convert(model: Model, vec_normalize: VecNormalize | None = None) -> Policy:
    """Returns a policy that acts as a PPO, A2C, DQN or SAC model does, on observations that are not normalised.

    `vec_normalize` is for a model whose env does not hold its `VecNormalize`.
    """
    layers = layers_of(model)
    normaliser = normaliser_of(model, vec_normalize, layers.algo)
    statistics = statistics_of(normaliser)
    known = Spaces(observation_space_of(model), model.action_space)
    returns, factor = _returns(normaliser)
    with torch.random.fork_rng(devices=[]):
        policy = Policy(_with_room_for_noise(_blueprint(layers, known, statistics), model)).eval()
        _copy_statistics(policy, statistics, normaliser.epsilon if normaliser else 0)
        _copy_hidden_layers(policy, layers)
        _copy_output_layer(policy, layers, model, factor)
        parts = _soft_critics(policy, layers, model, factor) if layers.algo == "sac" and layers.critics else {}
    options = {"algo": layers.algo, "gamma": float(model.gamma), "normalise_rewards": bool(returns.count)}
    options |= {"dqn": {"duelling": True}, "sac": {"critic_layer_norm": False}}.get(layers.algo, {})
    options |= plain(vars(policy.blueprint.config))
    has_values = layers.algo == "dqn" or (layers.algo != "sac" and bool(layers.critics))
    policy.record = Record(options, returns.state(), parts, has_values=has_values)
    _compare(policy, model, normaliser)
    return policy


def _blueprint(layers: Layers, known: Spaces, statistics: Statistics) -> Blueprint:
    """Returns a blueprint whose decisions are the model's."""
    head = _HEADS.get(layers.algo, "auto")
    options = {"activation": layers.activation, "distribution": head, "normalise_observations": bool(statistics)}
    config = section(PolicyConfig, options)
    specs: list[InputSpec]
    if isinstance(layers.extractor, NatureCNN):
        if statistics:
            refuse("its VecNormalize normalises an image")
        config = replace(config, encoder=Reference("nature"))
        specs = [replace(Image.decide(known.leaves[0], False), pools=False)]
    else:
        config = replace(config, hidden=layers.hidden, separate_critic=layers.algo in ("ppo", "a2c"))
        specs = [(Categories if leaf.sizes else Table)(leaf, leaf.key in statistics) for leaf in known.leaves]
    inputs = {spec.leaf.key: spec.describe() for spec in specs}
    return Blueprint(config, known, decisions=decide(config, known) | {"inputs": inputs})


def _with_room_for_noise(blueprint: Blueprint, model: Model) -> Blueprint:
    """Measures actions in a unit in which the model's deviations lie within our range, which theirs lack."""
    if (log_std := getattr(model.policy, "log_std", None)) is None:
        return blueprint
    scales, deviations = blueprint.decisions["actions"].copy(), log_std.exp().numpy(force=True)
    least, most = (deviations / np.exp(end) for end in (LOG_STD_RANGE[1] - 0.5, LOG_STD_RANGE[0] + 0.5))
    scales["half_range"] = np.clip(scales["half_range"], least, most).tolist()
    return replace(blueprint, decisions=blueprint.decisions | {"actions": scales})


def _returns(normaliser: VecNormalize | None) -> tuple[Moments, float]:
    """Returns the statistics of the discounted return, and what turns the model's values into values on our scale."""
    returns = Moments(1)
    if normaliser is None or not normaliser.norm_reward:
        return returns, 1.0
    _fill_moments(returns, normaliser.ret_rms, normaliser.epsilon)
    return returns, float(returns.variance[0]) ** 0.5 / spread_of(returns)


def _fill_moments(moments: Moments, theirs: RunningMeanStd, epsilon: float) -> None:
    moments.count = float(theirs.count)
    moments.mean = np.array(theirs.mean, float).ravel()
    moments.variance = np.array(theirs.var, float).ravel() + epsilon


def _copy_statistics(policy: Policy, statistics: Statistics, epsilon: float) -> None:
    for key, theirs in statistics.items():
        ours = policy.input_of[key]
        assert isinstance(ours, Normalised)
        if np.size(theirs.mean) != ours.mean.numel():
            refuse(
                "its VecNormalize has the statistics of another shape than its input, as under a VecFrameStack, "
                "whose first frames are zeros only once they are normalised"
            )
        _fill_moments(ours.moments, theirs, epsilon)
        ours.mean.copy_(torch.tensor(ours.moments.mean).view_as(ours.mean))
        ours.scale.copy_(torch.tensor(ours.moments.variance**-0.5).view_as(ours.scale))


def _fill(ours: nn.Linear, weight: Tensor, bias: Tensor, first_row: int = 0) -> None:
    """Writes some rows of a layer. The further units of a wider layer keep their random weights, and go unread."""
    rows = slice(first_row, first_row + len(weight))
    ours.weight[rows] = 0
    ours.weight[rows, : weight.shape[1]] = weight.cpu()
    ours.bias[rows] = bias.cpu()


def _in_our_order(policy: Policy, layers: Layers, weight: Tensor) -> Tensor:
    """Sorts a first layer's columns as our keys are. Columns after those of the observation stay where they are."""
    widths = {key: int(np.prod(each.shape)) for key, each in policy.input_of.items()}
    keys = list(getattr(layers.extractor, "extractors", widths))
    *columns, rest = weight.tensor_split(np.cumsum([widths[key] for key in keys]).tolist(), 1)
    return torch.cat([*(columns[keys.index(key)] for key in widths), rest], 1)


def _weights(policy: Policy, layers: Layers, stack: list[nn.Linear]) -> list[tuple[Tensor, Tensor]]:
    found = [(layer.weight.cpu(), layer.bias.cpu()) for layer in stack]
    if not isinstance(layers.extractor, NatureCNN):
        found[0] = _in_our_order(policy, layers, found[0][0]), found[0][1]
    return found


def _copy_hidden_layers(policy: Policy, layers: Layers) -> None:
    network: Any = policy.network
    encoders = [tower.branches[0].encoder for tower in network.towers]
    if isinstance(layers.extractor, NatureCNN):
        theirs = layers.extractor
        encoders[0].convolutions.load_state_dict(theirs.cnn.state_dict())
        dense = linear_layers(theirs.linear)[0]  # whose inputs have their channels first, and ours last
        _fill(encoders[0].dense[0], dense.weight.view(512, 64, -1).mT.flatten(1), dense.bias)
        return
    for encoder, stack in zip(encoders, [layers.actor, *layers.critics], strict=False):
        for ours, (weight, bias) in zip(list(encoder)[::2], _weights(policy, layers, stack)[:-1], strict=True):
            _fill(ours, weight, bias)


def _copy_output_layer(policy: Policy, layers: Layers, model: Any, factor: float) -> None:
    output = policy.network.output
    assert isinstance(output, nn.Linear)
    weight, bias = _weights(policy, layers, layers.actor)[-1]
    value = torch.zeros_like(weight[:1]), torch.zeros(1)
    if layers.algo == "dqn":  # with their mean as the state value, a duelling network gives the same action values
        weight, bias = weight * factor, bias * factor
        value = weight.mean(0, keepdim=True), bias.mean(0, keepdim=True)
        policy.duelling = True
        policy.epsilon.fill_(model.exploration_rate)
    elif layers.algo == "sac":
        spread = model.policy.actor.log_std
        _fill(output, spread.weight, spread.bias, len(weight))
    else:
        if layers.critics:
            value_weight, value_bias = _weights(policy, layers, layers.critics[0])[-1]
            value = value_weight * factor, value_bias * factor
        if policy.head.log_std is not None:  # their Gaussian is in the env's units
            centre, half = (torch.tensor(each).flatten().float() for each in policy.spaces.actions.affine[()])
            weight, bias = weight / half[:, None], (bias - centre) / half
            policy.head.log_std.copy_(model.policy.log_std.cpu() - half.log())
        elif isinstance(model.action_space, spaces.MultiBinary):  # one logit for each, where we have two
            weight, bias = (torch.stack([0 * each, each], 1).flatten(0, 1) for each in (weight, bias))
    _fill(output, weight, bias)
    _fill(output, *value, policy.head.outputs)


def _soft_critics(policy: Policy, layers: Layers, model: Any, factor: float) -> dict[str, object]:
    """Returns SAC's critics and temperature as our SAC saves them."""
    critics = Critics(policy, layer_norm=False)
    twins: list[Any] = list(critics.twins)
    for twin, stack in zip(twins, layers.critics, strict=True):
        *hidden, (weight, bias) = _weights(policy, layers, stack)
        for ours, theirs in zip(list(twin)[::2], [*hidden, (weight * factor, bias * factor)], strict=True):
            _fill(ours, *theirs)
    temperature = model.ent_coef_tensor if model.log_ent_coef is None else model.log_ent_coef.exp()
    log_temperature = (temperature.cpu().reshape(()) * factor).clamp(min=1e-8).log()
    return {"critics": critics.state_dict(), "target": critics.state_dict(), "log_temperature": log_temperature}


def _compare(policy: Policy, model: Model, normaliser: VecNormalize | None) -> None:
    """Refuses a model that acts otherwise on random observations. A near tie may fall either way."""
    rng = np.random.default_rng(0)
    statistics = statistics_of(normaliser)
    samples = {}
    for leaf in policy.spaces.leaves:
        values = leaf.sample(_TRIALS, rng)
        if seen := statistics.get(leaf.key):
            values = (seen.mean + seen.var**0.5 * rng.standard_normal((_TRIALS, *leaf.shape))).clip(leaf.low, leaf.high)
        samples[leaf.key] = np.asarray(values, leaf.dtype)
    obs = samples if isinstance(policy.observation_space, spaces.Dict) else samples["observation"]
    theirs = model.predict(normaliser.normalize_obs(obs) if normaliser else obs, deterministic=True)[0]
    ours = policy.predict(obs)[0]
    tolerance = 1e-3 * np.abs(ours).max(initial=1) if ours.dtype.kind == "f" else 0
    if (np.abs(ours - theirs.reshape(ours.shape)) > tolerance).reshape(_TRIALS, -1).any(1).sum() > 1:
        refuse("the copy acts otherwise, so the model has something that convert does not know")


def refuse(reason: str) -> NoReturn:
    raise UsageError(f"cannot convert the model: {reason}. To clone its behaviour instead, see docs/teachers.md.")


def layers_of(model: Any) -> Layers:
    if not (algo := next((name for name, kind in _ALGORITHMS.items() if isinstance(model, kind)), None)):
        refuse(f"it is a {type(model).__name__}, and not Stable-Baselines3's PPO, A2C, DQN or SAC")
    policy = model.policy
    if type(policy) not in model.policy_aliases.values():
        refuse(f"its policy is a custom class, {type(policy).__name__}")
    if model.use_sde:
        refuse("it explores with use_sde")
    names = {type(make()): name for name, make in ACTIVATIONS.items()}
    if not (activation := names.get(policy.activation_fn)):
        theirs = getattr(policy.activation_fn, "__name__", policy.activation_fn)
        refuse(f"its activation_fn is {theirs}, and ours are {', '.join(ACTIVATIONS)}")
    if algo == "dqn":
        found = Layers(algo, policy.q_net.features_extractor, activation, linear_layers(policy.q_net.q_net))
    elif algo == "sac":
        actor, critics = policy.actor, [linear_layers(critic) for critic in policy.critic.q_networks]
        found = Layers(algo, actor.features_extractor, activation, [*linear_layers(actor.latent_pi), actor.mu], critics)
        if len(critics) != 2 or not actor.latent_pi:
            refuse("SAC needs n_critics=2, and a net_arch with a hidden layer")
    else:
        hidden = policy.mlp_extractor
        found = Layers(
            algo, policy.pi_features_extractor, activation, [*linear_layers(hidden.policy_net), policy.action_net]
        )
        found.critics = [[*linear_layers(hidden.value_net), policy.value_net]]
    _check_extractor(found, model)
    if any(len(critic) != len(found.actor) for critic in found.critics):
        found.critics = []
    return found


def linear_layers(layers: nn.Sequential) -> list[nn.Linear]:
    return [layer for layer in layers if isinstance(layer, nn.Linear)]


def _check_extractor(found: Layers, model: Model) -> None:
    kind, space = type(found.extractor), model.observation_space
    if kind not in (FlattenExtractor, CombinedExtractor, NatureCNN):
        refuse(f"its features_extractor_class is a custom one, {kind.__name__}")
    if kind is NatureCNN:
        shares = found.algo == "dqn" or (found.algo != "sac" and model.policy.share_features_extractor)
        dense = any(len(stack) > 1 for stack in (found.actor, *found.critics))
        if dense or found.extractor.features_dim != 512 or not shares or not model.policy.normalize_images:
            refuse("a CnnPolicy must be PPO's, A2C's or DQN's, with the default net_arch and features extractor")
        found.activation = "relu"
        return
    for key, part in space.items() if isinstance(space, spaces.Dict) else [("observation", space)]:
        if key == MASK:
            refuse(f"it takes the key {MASK!r} for an input, and here that key masks the actions")
        if is_image_space(part):
            refuse(f"{key} is an image, which only a CnnPolicy can bring")


def normaliser_of(model: Model, given: object, algo: str) -> VecNormalize | None:
    if given is not None and not isinstance(given, VecNormalize):
        raise UsageError(f"convert takes a VecNormalize, as from VecNormalize.load(path, env), not {given!r}.")
    found = given or model.get_vec_normalize_env()
    if found is None:
        _require_no_normaliser(model, algo)
    if found is not None and found.norm_obs and found.clip_obs != 10:
        refuse(f"its VecNormalize has clip_obs={found.clip_obs}, and our normaliser clips at 10")
    return found


def _require_no_normaliser(model: Model, algo: str) -> None:
    """Goes by the last observations that the model keeps, since nothing public says that it had a VecNormalize."""
    last, original = (getattr(model, name, None) for name in ("_last_obs", "_last_original_obs"))
    # An on-policy model keeps the original ones only under a VecNormalize, and the others always do.
    on_policy, space = algo in ("ppo", "a2c"), model.observation_space
    if original is None or (not on_policy and model.get_env() is not None):
        return
    if on_policy or (last is not None and _is_outside(last, space) and not _is_outside(original, space)):
        raise UsageError("the model was trained under a VecNormalize. Pass it too: convert(model, vec_normalize).")
    warnings.warn(
        f"a saved {algo.upper()} model does not show whether it was trained under a VecNormalize. If it was, the "
        "policy will act wrongly unless you pass that too: convert(model, vec_normalize). If not, load the model "
        "with its env to say so.",
        stacklevel=5,
    )


def _is_outside(obs: Any, space: Space) -> bool:
    if isinstance(space, spaces.Dict):
        return any(_is_outside(obs[key], part) for key, part in space.items())
    return isinstance(space, spaces.Box) and bool(((obs < space.low) | (obs > space.high)).any())


def statistics_of(normaliser: VecNormalize | None) -> Statistics:
    """Returns the running statistics of each key that is normalised."""
    if normaliser is None or not normaliser.norm_obs:
        return {}
    return normaliser.obs_rms if isinstance(normaliser.obs_rms, dict) else {"observation": normaliser.obs_rms}


def observation_space_of(model: Model) -> Space:
    """Returns the env's own space if the model has an env, since the model's has its images transposed."""
    transposer = (env := model.get_env()) and unwrap_vec_wrapper(env, VecTransposeImage)
    return transposer.venv.observation_space if isinstance(transposer, VecTransposeImage) else model.observation_space
