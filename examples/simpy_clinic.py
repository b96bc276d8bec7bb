"""A SimPy model keeps its own loop, and asks which patient a free doctor should see next.

pip install simpy
python examples/simpy_clinic.py
"""

import numpy as np
import simpy
from gymnasium import spaces

import actorlearner

MINUTES, DOCTORS = 480, 2
ARRIVAL_MINUTES, VISIT_MINUTES, COST = np.array([(14, 40, 24), (6, 35, 16), (1, 3, 1)])  # for each kind of patient


def clinic(decide, seed):
    """Simulates one day. Each hour that a patient waits costs what their kind does."""
    world = simpy.Environment()
    waiting, arrived = np.zeros(3), simpy.Container(world)
    cost = counted_to = decided_at = 0.0

    def count_cost():
        nonlocal cost, counted_to
        cost += COST @ waiting * (world.now - counted_to) / 60
        counted_to = world.now

    def ask(**ending):
        nonlocal cost, decided_at
        count_cost()
        reward, minutes, cost, decided_at = -cost, world.now - decided_at, 0.0, world.now
        observation = {"waiting": np.float32(waiting), "action_mask": np.int8(waiting > 0)}
        return decide(observation, reward, duration=minutes, **ending)

    def patients(kind, rng):
        while True:
            yield world.timeout(rng.exponential(ARRIVAL_MINUTES[kind]))
            count_cost()
            waiting[kind] += 1
            arrived.put(1)

    def doctor():
        while True:
            yield arrived.get(1)
            kind = ask()
            waiting[kind] -= 1
            yield world.timeout(VISIT_MINUTES[kind])

    for kind in range(3):
        world.process(patients(kind, np.random.default_rng([seed, kind])))
    for _ in range(DOCTORS):
        world.process(doctor())
    world.run(MINUTES)
    ask(truncated=True)


def longest_queue(observation):
    return observation["waiting"].argmax()


observation_space = spaces.Dict(waiting=spaces.Box(0, np.inf, (3,)), action_mask=spaces.MultiBinary(3))
env = actorlearner.envs.from_loop(clinic, observation_space, spaces.Discrete(3))


def main(steps=100_000):
    # The discount is for a minute. A choice matters for about 100 of them, and beyond that there is only noise.
    run = actorlearner.train(env=env, steps=steps, gamma=0.99)
    comparison = actorlearner.compare({"longest queue": longest_queue, "policy": run}, env=env)
    print(comparison)
    return comparison


if __name__ == "__main__":
    main()
