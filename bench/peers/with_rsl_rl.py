"""rsl_rl's PPO on the example tensor env, for tensor_envs.py. It has no log folder, so it logs nowhere."""

import json
import sys
import time
from contextlib import redirect_stdout
from typing import Any

import hovering
import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict


class Drones(VecEnv):
    num_actions = 2
    cfg: dict[str, Any] = {}

    def __init__(self, num_envs: int, device: str, seed: int) -> None:
        self.num_envs = num_envs
        self.device = device
        self.env = hovering.Drones(num_envs, device)
        self.obs = self.env.reset(seed=seed)[0]

    def get_observations(self) -> TensorDict:
        return TensorDict(self.obs, [self.num_envs])

    def step(self, actions: torch.Tensor) -> tuple[Any, ...]:
        self.obs, rewards, terminated, truncated, _ = self.env.step(actions.clamp(-1, 1))
        return self.get_observations(), rewards, (terminated | truncated).long(), {"time_outs": truncated}


def settings(ours: dict[str, Any]) -> dict[str, Any]:
    """Returns our network, batch and epochs, with rsl_rl's own loss and its adaptive learning rate."""
    model = {"class_name": "MLPModel", "hidden_dims": ours["hidden"], "activation": ours["activation"]}
    model |= {"obs_normalization": True}
    batch = ours["envs_per_actor"] * ours["rollout_length"]
    return {
        "num_steps_per_env": ours["rollout_length"],
        "obs_groups": {"actor": ["policy"], "critic": ["policy", "critic"]},
        "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": model,
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": ours["epochs"],
            "num_mini_batches": batch // ours["minibatch_size"],
            **ours.get("rsl_rl", {}),
        },
        "check_for_nan": False,  # which would wait for a GPU at each step
    }


def main() -> dict[str, float]:
    ours = json.loads(sys.argv[1])
    device, batch = ours["device"], ours["envs_per_actor"] * ours["rollout_length"]
    torch.manual_seed(ours["seed"])
    torch.backends.cuda.matmul.allow_tf32 = True  # as ours does, and Isaac Lab's and mjlab's scripts
    runner = OnPolicyRunner(Drones(ours["envs_per_actor"], device, ours["seed"]), settings(ours), device=device)
    runner.learn(1)
    start, rest = time.perf_counter(), -(-ours["steps"] // batch) - 1
    runner.learn(rest)  # each update ends by reading its losses, so none is still running
    speed = rest * batch / (time.perf_counter() - start)
    policy = runner.get_inference_policy("cpu")
    return {"speed": speed, "return": hovering.score(lambda obs: policy(TensorDict(obs, [len(obs["policy"])])))}


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        result = main()
    print(json.dumps(result))
