"""What each algorithm's defaults change in the schema's, for each kind of task."""

from typing import Any

_ALGORITHMS: dict[str, dict[str, Any]] = {
    "impala": {},
    "appo": {"epochs": 2, "minibatch_size": 512, "lr": 1e-3, "rollout_length": 32, "envs_per_actor": 32},
    "ppo": {
        "lag": 0,
        "advantages": "gae",
        "advantage_floor": 0.0,
        "envs_per_actor": 16,
        "rollout_length": 64,
        "epochs": 4,
        "minibatch_size": 256,
        "lr": 1e-3,
        "max_grad_norm": 0.5,
        "separate_critic": True,
    },
    "a2c": {
        "lag": 0,
        "advantages": "gae",
        "lam": 1.0,
        "envs_per_actor": 32,
        "rollout_length": 8,
        "max_grad_norm": 0.5,
        "separate_critic": True,
    },
    "dqn": {
        "steps": 400_000,
        "envs_per_actor": 8,
        "rollout_length": 16,
        "n_step": 5,
        "target_period": 200,
        "hidden": (128, 128),
        "activation": "relu",
        "minibatch_size": 128,
        "lr": 1e-3,
        "max_grad_norm": 10.0,
    },
}

# Boards and other small images.
_GRIDS: dict[str, dict[str, Any]] = {
    "all": {
        "activation": "relu",
        "separate_critic": False,
        "entropy_coef": 0.03,
        "advantage_floor": 0.0,
        "steps": 5_000_000,
    },
    "impala": {"envs_per_actor": 32},
    "dqn": {"steps": 1_000_000, "lr": 5e-4, "minibatch_size": 64, "replay_start": 5_000, "target_period": 250},
}

# Screens. Their rollouts take long, so a second credit would add lag and no speed.
_SCREENS: dict[str, dict[str, Any]] = {
    "all": {
        "activation": "relu",
        "separate_critic": False,
        "steps": 10_000_000,
        "envs_per_actor": 16,
        "rollout_length": 16,
        "credits": 1,
        "advantage_floor": 0.0,
        "lr": 4e-4,
        "entropy_coef": 0.01,
        "max_grad_norm": 0.5,
    },
    "appo": {"rollout_length": 32, "epochs": 1, "minibatch_size": 256},
    "ppo": {"rollout_length": 64, "lr": 2.5e-4, "clip": 0.1},
    "dqn": {
        "lr": 1e-4,
        "n_step": 3,
        "optimiser_eps": 1.5e-4,
        "max_grad_norm": 10.0,
        "minibatch_size": 64,
        "replay_size": 500_000,
        "replay_start": 20_000,
        "target_period": 500,
        "epsilon_end": 0.01,
    },
}

_CONTINUOUS: dict[str, dict[str, Any]] = {
    "all": {"entropy_coef": 0.0, "log_std_init": -0.5},
    "impala": {"lr": 1e-3},
    "a2c": {"lr": 1e-3},
    "ppo": {"epochs": 10, "lr": 5e-4},
}

_ATARI: dict[str, Any] = {"reward_min": -1.0, "reward_max": 1.0, "normalise_rewards": False}


def defaults_for(
    algo: str, grids: bool = False, screens: bool = False, continuous: bool = False, atari: bool = False
) -> dict[str, Any]:
    found = dict(_ALGORITHMS.get(algo, {}))
    for applies, table in ((grids and not screens, _GRIDS), (screens, _SCREENS), (continuous, _CONTINUOUS)):
        if applies:
            found |= table["all"] | table.get(algo, {})
    return found | (_ATARI if atari else {})
