"""Small envs whose observations or actions have structure."""

import numpy as np
from gymnasium import spaces

from tests.toys import Toy, box

WORDS = ["bread", "milk", "tea"]


class Quiz(Toy):
    """Asks four questions. `observe` draws one, and sets the `right` answer."""

    def __init__(self):
        super().__init__(length=4)

    def reward(self, action):
        return float(action == self.right)


class Largest(Quiz):
    observation_space = spaces.Dict(jobs=spaces.Sequence(box(2), stack=True), hour=box(1))

    def __init__(self, most=5):
        super().__init__()
        self.most, self.action_space = most, spaces.Discrete(most)

    def observe(self):
        self.jobs = self.np_random.uniform(1, 2, (self.np_random.integers(2, self.most + 1), 2)).astype(np.float32)
        self.right = self.jobs[:, 0].argmax()
        return {"jobs": self.jobs, "hour": np.float32([self.t])}


class LargestRow(Largest):
    def __init__(self, most=5):
        super().__init__(most)
        self.observation_space = spaces.Dict(jobs=box(most, 2), hour=box(1))

    def observe(self):
        seen = super().observe()
        return seen | {"jobs": np.pad(self.jobs, ((0, self.most - len(self.jobs)), (0, 0)))}


class Order(Largest):
    """Any job may be picked, and the amount must then suit that one."""

    def __init__(self, most=5):
        super().__init__(most)
        self.action_space = spaces.Dict(amount=spaces.Discrete(2), job=spaces.Discrete(most))

    def reward(self, action):
        return float(action["amount"] == (self.jobs[action["job"], 1] > 1.5))


class Matching(Quiz):
    """The machine must be of the kind of the job that was picked."""

    observation_space = spaces.Dict({key: spaces.Sequence(spaces.Discrete(3), stack=True) for key in ("a", "b")})
    action_space = spaces.Tuple([spaces.Discrete(3), spaces.Discrete(3)])

    def observe(self):
        self.seen = {key: self.np_random.permutation(3) for key in "ab"}
        return self.seen

    def reward(self, action):
        return float(self.seen["a"][action[0]] == self.seen["b"][action[1]])


class Neighbour(Quiz):
    """The answer is the node that the marked one links to."""

    observation_space = spaces.Graph(box(1, low=0, high=1), box(1, low=0, high=1))
    action_space = spaces.Discrete(6)

    def observe(self):
        ring = self.np_random.permutation(self.np_random.integers(3, 7))
        self.right = ring[1]
        nodes = np.float32(np.arange(len(ring)) == ring[0])[:, None]
        return spaces.GraphInstance(nodes, np.ones_like(nodes), np.stack([ring, np.roll(ring, -1)], 1))


class Request(Quiz):
    observation_space = spaces.Dict(order=spaces.Text(40, charset="abcdefghijklmnopqrstuvwxyz "), hour=box(1))
    action_space = spaces.Discrete(3)

    def observe(self):
        self.right, other = self.np_random.permutation(3)[:2]
        return {"order": f"{WORDS[self.right]} before {WORDS[other]}", "hour": np.float32([self.t])}


class Either(Quiz):
    observation_space = spaces.OneOf([spaces.Discrete(2), box(1)])

    def observe(self):
        self.right = int(self.np_random.integers(2))
        gauge = np.float32([100 - self.right])
        return (0, self.right) if self.np_random.random() < 0.5 else (1, gauge)


CASES = {
    "guessed pick": {"env": Largest},
    "pick": {"env": Largest, "picks": ["jobs"]},
    "table": {"env": LargestRow, "picks": ["jobs"], "observation_kinds": {"jobs": "set"}},
    "pick, then decide": {"env": Order, "picks": ["job=jobs"]},
    "two picks": {"env": Matching, "picks": ["0=a", "1=b"]},
    "graph": {"env": Neighbour, "picks": ["observation"]},
    "text": {"env": Request},
    "one of": {"env": Either},
}


def mean_reward(policy, env, episodes=25):
    """Plays in a plain loop."""
    total = 0
    for seed in range(episodes):
        obs, state = env.reset(seed=seed)[0], None
        for t in range(env.length):
            action, state = policy.predict(obs, state, episode_start=t == 0, deterministic=True)
            obs, reward, *_ = env.step(action)
            total += reward
    return total / episodes / env.length
