"""Finds the layers and the observations of a Stable-Baselines3 model, and refuses by name what we have no form for."""

import warnings
from dataclasses import dataclass, field
from typing import Any, NoReturn

import stable_baselines3 as sb3
from gymnasium import Space, spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.vec_env import VecNormalize, VecTransposeImage, unwrap_vec_wrapper
from torch import nn

from actorlearner.data.spaces.observations import MASK
from actorlearner.errors import UsageError
from actorlearner.policy.encoders import ACTIVATIONS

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


def refuse(reason: str) -> NoReturn:
    raise UsageError(f"cannot convert the model: {reason}. To clone its behaviour instead, see docs/python.md.")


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
