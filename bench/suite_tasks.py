"""Lists the public tasks of the learning suite, and scores a policy on one in a plain loop."""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

# Takes an observation, its info, the env and whether an episode starts with it, and returns an action.
Player = Callable[[Any, dict, gym.Env, bool], Any]
FIRST_SEED = 1_000_000


class Task(NamedTuple):
    env: str | Callable[[], gym.Env]
    steps: int
    reference: float  # the return that scores 1
    source: str  # of the reference
    episodes: int = 100
    cap: int = 1000  # on the steps of a scored episode
    idle: float | None = None  # scores 0 in place of random play, where doing nothing is better than that
    memory: bool = False
    picks: tuple[str, ...] = ()


class Bsuite(gym.Env):
    """Offers one of bsuite's envs through Gymnasium's interface. `make` takes a seed."""

    def __init__(self, make: Callable[[int | None], Any]) -> None:
        self._make, self._env = make, make(0)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (np.prod(self._env.observation_spec().shape),))
        self.action_space = gym.spaces.Discrete(self._env.action_spec().num_values)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self._env = self._make(seed)
        return self._env.reset().observation.ravel(), {}

    def step(self, action):
        step = self._env.step(int(action))
        return step.observation.ravel(), float(step.reward), step.last(), False, {}


def noisy_catch() -> gym.Env:
    from bsuite.environments.catch import Catch
    from bsuite.utils.wrappers import RewardNoise

    return Bsuite(lambda seed: RewardNoise(Catch(seed=seed), 1.0, seed))


def deep_sea() -> gym.Env:
    from bsuite.environments.deep_sea import DeepSea

    return Bsuite(lambda seed: DeepSea(10, seed=seed, mapping_seed=42))


def umbrella() -> gym.Env:
    from bsuite.environments.umbrella_chain import UmbrellaChain

    return Bsuite(lambda seed: UmbrellaChain(10, 20, seed))


def classic(name: str) -> gym.Env:
    import gym_classics

    if name not in gym.registry:
        gym_classics.register("gymnasium")
    return gym.make(name, disable_env_checker=True)


def windy() -> gym.Env:
    return classic("WindyGridworld-v0")


def dyna_maze() -> gym.Env:
    return classic("DynaMaze-v0")


def invalid_actions() -> gym.Env:
    from sb3_contrib.common.envs import InvalidActionEnvDiscrete

    return InvalidActionEnvDiscrete(dim=80, n_invalid_actions=60)


def dispatch() -> gym.Env:
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / "dispatch.py"))["Dispatch"]()


class NextHop(gym.Env):
    """Shows a random tree with a packet at one node, and pays for naming the next node on the way to its address."""

    observation_space = gym.spaces.Graph(gym.spaces.Box(0, 1, (2,)), None)
    action_space = gym.spaces.Discrete(10)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random
        names = rng.permutation(rng.integers(6, 11))
        hops = rng.integers(1, 4)  # the first nodes are the way
        parents = [node - 1 if node <= hops else rng.integers(node) for node in range(1, len(names))]
        links = np.stack([names[parents], names[1:]], 1)
        nodes = np.zeros((len(names), 2), np.float32)
        nodes[names[0], 0] = nodes[names[hops], 1] = 1
        self.right = names[1]
        self.graph = gym.spaces.GraphInstance(nodes, None, np.concatenate([links, links[:, ::-1]]))
        return self.graph, {}

    def step(self, action):
        return self.graph, float(action == self.right), True, False, {}


OPTIMUM, ZOO, THRESHOLD = "the optimum", "RL Zoo's tuned PPO", "Gymnasium's threshold"
TUNED = {
    "Taxi": Task("Taxi-v4", 200_000, 7.9, OPTIMUM, 200),
    "CliffWalking": Task("CliffWalking-v1", 100_000, -13, OPTIMUM, 10, cap=100, idle=-100),
    "FrozenLake": Task("FrozenLake-v1", 100_000, 0.744, OPTIMUM, 400),
    "Blackjack": Task("Blackjack-v1", 50_000, -0.043, OPTIMUM, 5000),
    "CartPole": Task("CartPole-v1", 50_000, 500, OPTIMUM, 10),
    "MountainCar": Task("MountainCar-v0", 1_000_000, -110, ZOO, 50),
    "MountainCarContinuous": Task("MountainCarContinuous-v0", 100_000, 88, ZOO, 10, idle=0),
    "Pendulum": Task("Pendulum-v1", 100_000, -172, ZOO, 40),
    "LunarLander": Task("LunarLander-v3", 200_000, 242, ZOO, 20),
    "Swimmer": Task("Swimmer-v5", 200_000, 282, ZOO, 5),
    "InvertedDoublePendulum": Task("InvertedDoublePendulum-v5", 100_000, 9100, THRESHOLD, 10),
    "Hopper": Task("Hopper-v5", 300_000, 2410, ZOO, 10),
    "DoorKey-5x5": Task("minigrid:MiniGrid-DoorKey-5x5-v0", 100_000, 0.96, ZOO, 30),
    "RepeatPrevious": Task("popgym:popgym-RepeatPreviousEasy-v0", 100_000, 1, OPTIMUM, 20, memory=True),
    "NoisyCatch": Task(noisy_catch, 50_000, 1, OPTIMUM, 1000),
    "DeepSea-10": Task(deep_sea, 100_000, 0.99, OPTIMUM, 20),
    "WindyGridworld": Task(windy, 50_000, -14, OPTIMUM, 10, cap=100),
    "InvalidActions": Task(invalid_actions, 50_000, 100, OPTIMUM, 10),
}
# The defaults were not tuned on these, with the one exception that docs/benchmarks.md names.
SET_ASIDE = {
    "Acrobot": Task("Acrobot-v1", 100_000, -73.5, ZOO, 50),
    "FrozenLake8x8": Task("FrozenLake8x8-v1", 200_000, 0.913, OPTIMUM, 200),
    "LunarLanderContinuous": Task("LunarLanderContinuous-v3", 200_000, 271, ZOO, 20),
    "Reacher": Task("Reacher-v5", 100_000, -3.75, THRESHOLD, 50),
    "LavaGap-5": Task("minigrid:MiniGrid-LavaGapS5-v0", 50_000, 0.946, OPTIMUM, 50),
    "Breakout": Task("MinAtar/Breakout-v1", 200_000, 9, "MinAtar's DQN", 50),
    "PositionOnlyCartPole": Task("popgym:popgym-PositionOnlyCartPoleEasy-v0", 100_000, 1, OPTIMUM, 20, memory=True),
    "Umbrella": Task(umbrella, 50_000, 1, OPTIMUM, 2000),
    "DynaMaze": Task(dyna_maze, 50_000, 1, OPTIMUM, 10, cap=20),
}
# Stable-Baselines3 takes none of these.
STRUCTURED = {
    "Fetch-5x5": Task("minigrid:MiniGrid-Fetch-5x5-N2-v0", 1_000_000, 0.97, OPTIMUM, 200),
    "Dispatch": Task(dispatch, 200_000, -2.32, "the rule of apparent tardiness cost", 200, picks=("observation",)),
    "NextHop": Task(NextHop, 30_000, 1, OPTIMUM, 300, picks=("observation",)),
}
TASKS = TUNED | SET_ASIDE | STRUCTURED


def make(task: Task) -> gym.Env:
    if callable(task.env):
        return task.env()
    if task.env.startswith("MinAtar/") and task.env not in gym.registry:
        import minatar.gym

        minatar.gym.register_envs()
    return gym.make(task.env)


def mean_return(task: Task, env: gym.Env, player: Player) -> float:
    """Plays the task's episodes, which are the same for every player."""
    total = 0.0
    for episode in range(task.episodes):
        observation, info = env.reset(seed=FIRST_SEED + episode)
        for step in range(task.cap):
            observation, reward, terminated, truncated, info = env.step(player(observation, info, env, step == 0))
            total += float(reward)
            if terminated or truncated:
                break
    return total / task.episodes


def legal_actions(info: dict, env: gym.Env) -> Any:
    return env.get_wrapper_attr("action_masks")() if env.has_wrapper_attr("action_masks") else info.get("action_mask")


def random_return(task: Task) -> float:
    """Returns the return that scores 0."""
    if task.idle is not None:
        return task.idle
    env = make(task)
    env.action_space.seed(0)

    def player(observation: Any, info: dict, env: gym.Env, first: bool) -> Any:
        mask = legal_actions(info, env)
        if task.picks:
            mask = np.arange(env.action_space.n) < len(getattr(observation, "nodes", observation))
        return env.action_space.sample() if mask is None else env.action_space.sample(np.asarray(mask, np.int8))

    return mean_return(task, env, player)
