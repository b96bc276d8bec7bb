"""Tensor envs whose right answers are known."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch.utils._pytree import tree_map

from tests.toys import box


class Clocks:
    """Shows (episode, step), and pays the step's number. Slot i's episodes last `length` + i steps.

    Odd slots end at a time limit. Every tensor that it returns is one that it reuses.
    """

    single_observation_space, single_action_space = box(2), spaces.Discrete(2)
    made = []

    def __init__(self, num_envs, device, length=2, final="final_obs", rank=0):
        self.num_envs, self.final, self.rank, self.closed = num_envs, final, rank, False
        self.lengths = length + torch.arange(num_envs, device=device)
        self.odd = torch.arange(num_envs, device=device) % 2 == 1
        self.obs, self.last = torch.zeros(2, num_envs, 2, device=device)
        self.reward, self.depth = torch.zeros(2, num_envs, device=device)
        self.terminated, self.truncated = torch.zeros(2, num_envs, dtype=torch.bool, device=device)
        self.made.append(self)

    def reset(self, *, seed=None):
        self.seed = seed
        return self.obs.zero_(), {}

    def step(self, actions):
        assert actions.shape == (self.num_envs,) and actions.dtype == torch.int64 and actions.device == self.obs.device
        actions.fill_(-7)
        self.obs[:, 1] += 1
        ended = self.obs[:, 1] >= self.lengths
        self.terminated.copy_(ended & ~self.odd)
        self.truncated.copy_(ended & self.odd)
        self.reward.copy_(self.obs[:, 1])
        info = {"depth": self.depth.copy_(self.obs[:, 1]), "log": {"half": 0.5, "envs": self.odd.sum()}, "name": "text"}
        info |= {self.final: self.last.copy_(self.obs)} if self.final else {}
        self.obs[:, 0] += ended
        self.obs[:, 1] *= ~ended
        return self.obs, self.reward, self.terminated, self.truncated, info

    def set_length(self, length):
        self.lengths.fill_(length)

    def close(self):
        self.closed = True


class ClocksForRslRl:
    """Has the interface of a VecEnv of rsl_rl, and leaves old time-outs standing, as legged_gym's do."""

    num_actions = 3

    def __init__(self, num_envs, device, version=3):
        self.num_envs, self.version = num_envs, version
        self.clocks = Clocks(num_envs, device)
        self.extras = {"time_outs": self.clocks.truncated.clone(), "log": {"/Curriculum/level": torch.tensor(4.0)}}

    def get_observations(self):
        groups = {"policy": self.clocks.obs, "critic": 2 * self.clocks.obs[:, 1:]}
        return groups if self.version > 2 else (groups["policy"], {"observations": groups})

    def step(self, actions):
        assert actions.shape == (self.num_envs, 3) and actions.dtype == torch.float32
        _, reward, terminated, truncated, _ = self.clocks.step(actions[:, 0].long())
        self.extras["time_outs"] |= truncated
        obs, more = (self.get_observations(), {}) if self.version > 2 else self.get_observations()
        return obs, reward, (terminated | truncated).long(), self.extras | more


class InTensors:
    """Turns a batch of plain envs into a tensor env. Its final observations are a list, as Gymnasium's are."""

    def __init__(self, make, num_envs, device):
        self.envs = gym.vector.SyncVectorEnv([make] * num_envs, autoreset_mode="SameStep")
        self.single_observation_space = self.envs.single_observation_space
        self.single_action_space = self.envs.single_action_space
        self.device = device
        if hasattr(self.envs.envs[0], "action_masks"):
            self.action_masks = lambda: self._tensors(np.stack(self.envs.call("action_masks")))

    def reset(self, *, seed=None):
        return self._tensors(self.envs.reset(seed=seed))

    def step(self, actions):
        return self._tensors(self.envs.step(tree_map(lambda each: each.cpu().numpy(), actions)))

    def _tensors(self, nested):
        def convert(each):
            if isinstance(each, np.ndarray) and each.dtype.hasobject:
                return [self._tensors(row) for row in each]
            return torch.as_tensor(each, device=self.device) if isinstance(each, np.ndarray | np.generic) else each

        return tree_map(convert, nested)


def in_tensors(make):
    return lambda num_envs, device: InTensors(make, num_envs, device)


class Constant:
    """Gives zeros of any spaces on any device, `meta` too, with a mask and a final observation."""

    def __init__(self, observations, actions, num_envs, device):
        self.single_observation_space, self.single_action_space = observations, actions
        observations.seed(0)
        sample = gym.vector.utils.batch_space(observations, num_envs).sample()
        self.obs = tree_map(lambda each: torch.from_numpy(each).to(device), sample)
        self.reward = torch.zeros(num_envs, device=device)

    def reset(self, *, seed=None):
        return self.obs, {}

    def step(self, actions):
        info = {"final_obs": self.obs, "is_success": self.reward > 0, "level": self.reward.sum()}
        return self.obs, self.reward, self.reward > 0, self.reward == 0, info


def spoiled(change, **settings):
    """Returns a factory of clocks that passes each step's results, as a list, to `change`, with the step's number."""

    class Spoiled(Clocks):
        steps = 0

        def step(self, actions):
            self.steps += 1
            result = list(tree_map(lambda x: x.clone() if torch.is_tensor(x) else x, super().step(actions)))
            change(result, self.steps)
            return tuple(result)

    return type("Spoiled", (Spoiled,), settings)
