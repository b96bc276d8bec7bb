import subprocess
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

from actorlearner.runs.fingerprints import fingerprints
from tests import toys
from tests.commands import ROOT
from tests.faults.test_folder import SHORT
from tests.tools.test_report import gathered, make

SCRIPT = """
import gymnasium as gym
from actorlearner.runs.fingerprints import fingerprints
LENGTH = {}
class Mine(gym.Env):
    action_space = gym.spaces.Discrete(2)
    def step(self, action):
        return super().step(action) if action in {{"left", "right", "up"}} else [LENGTH for _ in range(2)]
print(fingerprints(dict(env=lambda: Mine())))
"""


def closing_over(value):
    return lambda: gym.make("Pendulum-v1", g=value)


def test_each_difference_in_code_or_values_changes_the_fingerprint():
    def variants():
        middles = [np.arange(5000) == index for index in (2000, 2001)]
        closures = [closing_over(value) for value in (1, 2, toys.Toy, toys.Sampled, *middles)]
        partials = [partial(gym.make, name) for name in "ab"]
        return [lambda: gym.make("a"), lambda: gym.make("b"), lambda g=1: g, lambda g=2: g, *closures, *partials]

    first, second = ([fingerprints({"env": env})["env"] for env in variants()] for _ in range(2))
    assert first == second and len(set(first)) == len(first)
    assert fingerprints({"env": toys.Toy, "wrappers": (abs, lambda env: env), "lr": 1.0}).keys() == {"wrappers"}


def test_a_scripts_fingerprint_is_the_same_in_each_process():
    scripts = [SCRIPT.format(1), "\n\n" + SCRIPT.format(1), SCRIPT.format(2)]
    same, moved, other = (subprocess.check_output([sys.executable, "-c", each], cwd=ROOT) for each in scripts)
    assert same == moved != other


def test_report_pools_the_seeds_of_one_lambda_and_no_others(train, tmp_path):
    pytest.importorskip("matplotlib")
    for length, seed in [(3, 0), (3, 1), (5, 2)]:
        train(**SHORT | {"env": lambda length=length: toys.Toy(length=length)}, seed=seed, steps=16)
    for seed in range(2):
        make(tmp_path / f"unknown-{seed}", env="<object> <lambda>", seed=seed)
    names = [[run.name for run in group.runs] for group in gathered(tmp_path)]
    assert names == [["run-0", "run-1"], ["run-2"], ["unknown-0"], ["unknown-1"]]
