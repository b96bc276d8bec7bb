"""Learns which waiting job a free machine should take, and compares that with three well-known rules.

Run `python examples/dispatch.py`. It trains on a shop of two machines, and then also plays in one of six.
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import actorlearner

JOBS_PER_MACHINE, KINDS, SETUP = 15, 3, 1.0
HOURS, SETUP_HOURS, SLACK, WEIGHT = range(4)  # the columns of a job


class Dispatch(gym.Env):
    """Jobs arrive at random. Each hour that one is late costs its weight, and a change of kind takes a setup."""

    def __init__(self, machines=2):
        self.machines = machines
        self.jobs = JOBS_PER_MACHINE * machines
        self.observation_space = spaces.Sequence(spaces.Box(-np.inf, np.inf, (4,)), stack=True)
        self.action_space = spaces.Discrete(self.jobs)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random
        self.arrival = rng.uniform(-4, 12, self.jobs).clip(0)
        self.hours = rng.uniform(0.3, 1.7, self.jobs)
        self.due = self.arrival + self.hours + rng.uniform(0, 6, self.jobs)
        self.weight = rng.uniform(0.5, 3, self.jobs)
        self.kind = rng.integers(KINDS, size=self.jobs)
        self.finish = np.full(self.jobs, np.inf)
        self.free_at = np.zeros(self.machines)
        self.set_for = np.arange(self.machines) % KINDS
        self.cost = 0.0
        return self.next_decision(), {}

    def next_decision(self):
        """Moves the clock on until a machine is free and a job waits, and returns the jobs that wait."""
        left = np.isinf(self.finish)
        self.machine = self.free_at.argmin()
        self.now = max(self.free_at[self.machine], self.arrival[left].min(initial=np.inf))
        self.queue = queue = np.flatnonzero(left & (self.arrival <= self.now))
        self.setup = SETUP * (self.kind[queue] != self.set_for[self.machine])
        slack = self.due[queue] - self.hours[queue] - self.now
        return np.stack([self.hours[queue], self.setup, slack, self.weight[queue]], 1, dtype=np.float32)

    def step(self, action):
        job = self.queue[action]
        self.finish[job] = self.free_at[self.machine] = self.now + self.setup[action] + self.hours[job]
        self.set_for[self.machine] = self.kind[job]
        waiting = self.next_decision()
        # A job that still waits is charged for how late it would be if it began now.
        finish = np.where(np.isinf(self.finish), self.now + self.hours, self.finish)
        before, self.cost = self.cost, self.weight @ (finish - self.due).clip(0) / self.jobs
        return waiting, before - self.cost, not len(waiting), False, {}


def earliest_due_date(jobs):
    return np.argmin(jobs[:, SLACK] + jobs[:, HOURS])


def smiths_rule(jobs):
    return np.argmax(jobs[:, WEIGHT] / (jobs[:, HOURS] + jobs[:, SETUP_HOURS]))


def apparent_tardiness_cost(jobs):
    """Is Smith's rule, with less priority for a job that has slack (Vepsalainen and Morton 1987)."""
    urgency = np.exp(-jobs[:, SLACK].clip(0) / (2 * jobs[:, HOURS].mean()))
    return np.argmax(urgency * jobs[:, WEIGHT] / (jobs[:, HOURS] + jobs[:, SETUP_HOURS]))


def mean_cost(choose, machines, episodes):
    env = Dispatch(machines)
    costs = []
    for seed in range(episodes):
        jobs, _ = env.reset(seed=seed)
        while len(jobs):
            jobs, *_ = env.step(choose(jobs))
        costs.append(env.cost)
    return np.mean(costs)


def main(steps=1_000_000, episodes=200):
    policy = actorlearner.load_policy(actorlearner.train(env=Dispatch, picks=["observation"], steps=steps))
    players = {rule.__name__: rule for rule in (earliest_due_date, smiths_rule, apparent_tardiness_cost)}
    players["policy"] = lambda jobs: policy.predict(jobs)[0]
    print(f"{'cost of a job':24} 2 machines 6 machines")
    for name, choose in players.items():
        print(f"{name:24} {mean_cost(choose, 2, episodes):10.2f} {mean_cost(choose, 6, episodes):10.2f}")


if __name__ == "__main__":
    main()
