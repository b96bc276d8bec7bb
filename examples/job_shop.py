"""The simulator of docs/tutorial.md."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MACHINES, KINDS, JOBS, SETUP = 4, 4, 60, 1.0


class JobShop(gym.Env):
    """Jobs arrive one by one, and each joins the queue of a machine. A change of kind costs that machine a setup."""

    observation_space = spaces.Dict(
        backlog=spaces.Box(0, np.inf, (MACHINES,)),  # hours of work that each machine has left
        setup=spaces.Box(0, SETUP, (MACHINES,)),  # hours that each would need to get ready for this job
        action_mask=spaces.MultiBinary(MACHINES),  # the machines that can do this job
    )
    action_space = spaces.Discrete(MACHINES)

    def __init__(self, load=0.5):
        self.load = load  # the share of the machines' time that the jobs need, without setups

    def set_load(self, load):
        self.load = load

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.backlog = np.zeros(MACHINES)
        self.last_kind = np.arange(MACHINES) % KINDS
        self.waits = []
        return self.next_job(), {}

    def next_job(self):
        rng = self.np_random
        self.backlog = np.maximum(self.backlog - rng.exponential(1 / (MACHINES * self.load)), 0)
        self.kind = rng.integers(KINDS)
        self.setup = SETUP * (self.last_kind != self.kind)
        mask = np.int8(np.arange(MACHINES) != rng.integers(2 * MACHINES))  # half of the jobs rule out one machine
        return {"backlog": np.float32(self.backlog), "setup": np.float32(self.setup), "action_mask": mask}

    def step(self, machine):
        wait = self.backlog[machine] + self.setup[machine]
        self.backlog[machine] = wait + self.np_random.uniform(0.5, 1.5)
        self.last_kind[machine] = self.kind
        self.waits.append(wait)
        done = len(self.waits) == JOBS
        info = {"setups": self.setup[machine] / SETUP} | ({"is_success": np.mean(self.waits) < 2} if done else {})
        return self.next_job(), -wait / JOBS, done, False, info
