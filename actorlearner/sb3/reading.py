"""Finds the layers and the observations of a Stable-Baselines3 model, and refuses by name what we have no form for."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

import stable_baselines3 as sb3
from gymnasium import Space, spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.vec_env import VecNormalize, VecTransposeImage, unwrap_vec_wrapper
from torch import nn

from actorlearner.errors import UsageError
from actorlearner.policy.encoders import ACTIVATIONS
from actorlearner.spaces.observations import MASK

_ALGORITHMS = {"ppo": sb3.PPO, "a2c": sb3.A2C, "dqn": sb3.DQN, "sac": sb3.SAC}


@dataclass
class Layers:
    """Holds a model's linear layers, first to last. A critic that shares the actor's CNN has only its last."""

    algo: str
    extractor: Any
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
        refuse(f"its activation_fn is {policy.activation_fn.__name__}, and ours are {', '.join(ACTIVATIONS)}")
    if algo == "dqn":
        found = Layers(algo, policy.q_net.features_extractor, activation, _linear(policy.q_net.q_net))
    elif algo == "sac":
        actor, critics = policy.actor, [_linear(critic) for critic in policy.critic.q_networks]
        found = Layers(algo, actor.features_extractor, activation, [*_linear(actor.latent_pi), actor.mu], critics)
        if len(critics) != 2 or not actor.latent_pi:
            refuse("SAC needs n_critics=2, and a net_arch with a hidden layer")
    else:
        hidden = policy.mlp_extractor
        found = Layers(algo, policy.pi_features_extractor, activation, [*_linear(hidden.policy_net), policy.action_net])
        found.critics = [[*_linear(hidden.value_net), policy.value_net]]
    if any(len(critic) != len(found.actor) for critic in found.critics):
        refuse("its net_arch gives the actor and the critic different numbers of layers")
    _check_extractor(found, model)
    return found


def _linear(layers: nn.Sequential) -> list[nn.Linear]:
    return [layer for layer in layers if isinstance(layer, nn.Linear)]


def _check_extractor(found: Layers, model: Any) -> None:
    kind, space = type(found.extractor), model.observation_space
    if kind not in (FlattenExtractor, CombinedExtractor, NatureCNN):
        refuse(f"its features_extractor_class is a custom one, {kind.__name__}")
    if kind is NatureCNN:
        shares = found.algo == "dqn" or (found.algo != "sac" and model.policy.share_features_extractor)
        if found.hidden or found.extractor.features_dim != 512 or not shares or not model.policy.normalize_images:
            refuse("a CnnPolicy must be PPO's, A2C's or DQN's, with the default net_arch and features extractor")
        found.activation = "relu"
        return
    for key, part in space.items() if isinstance(space, spaces.Dict) else [("observation", space)]:
        if key == MASK:
            refuse(f"it takes the key {MASK!r} for an input, and here that key masks the actions")
        if is_image_space(part):
            refuse(f"{key} is an image, which only a CnnPolicy can bring")


def normaliser_of(model: Any, given: Any, algo: str) -> VecNormalize | None:
    if given is not None and not isinstance(given, VecNormalize):
        raise UsageError(f"convert takes a VecNormalize, as from VecNormalize.load(path, env), not {given!r}.")
    found = given or model.get_vec_normalize_env()
    # An on-policy model keeps these observations only under a VecNormalize. Nothing public says that it had one.
    if found is None and algo in ("ppo", "a2c") and getattr(model, "_last_original_obs", None) is not None:
        raise UsageError("the model was trained under a VecNormalize. Pass it too: convert(model, vec_normalize).")
    if found is not None and found.norm_obs and found.clip_obs != 10:
        refuse(f"its VecNormalize has clip_obs={found.clip_obs}, and our normaliser clips at 10")
    return found


def statistics_of(normaliser: Any) -> dict[str, Any]:
    """Returns the running statistics of each key that is normalised."""
    if normaliser is None or not normaliser.norm_obs:
        return {}
    return normaliser.obs_rms if isinstance(normaliser.obs_rms, dict) else {"observation": normaliser.obs_rms}


def observation_space_of(model: Any) -> Space:
    """Returns the env's own space if the model has an env, since the model's has its images transposed."""
    transposer = model.get_env() and unwrap_vec_wrapper(model.get_env(), VecTransposeImage)
    return transposer.venv.observation_space if transposer else model.observation_space
