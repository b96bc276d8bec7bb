"""Random built-in networks of every kind: cores, grids, sets, wide one-hot inputs, and Dicts that join them."""

import numpy as np
from gymnasium import spaces

from tests.fast.cases import ACTIVATIONS, CONTINUOUS, DISCRETE, env_with, pick

PASSES = {"TowersForward", "TowersBackward"}  # the calls of the autograd function
ENTITY = spaces.Dict({"place": spaces.Box(-9, 9, (3,)), "kind": spaces.Discrete(3)})
VECTOR = {"x": spaces.Box(-50, 50, (3,))}
OBSERVATIONS = {
    "vector": VECTOR,
    "flags": {"board": spaces.Box(0, 1, (6, 5, 3), bool)},
    "flags in a strip": {"board": spaces.Box(0, 1, (2, 7, 2), bool)},  # which is padded
    "large flags": {"board": spaces.Box(0, 1, (15, 14, 2), np.uint8)},  # which has a second, strided layer
    "grid": {"board": spaces.Box(0, 10, (5, 5, 3), np.uint8), "facing": spaces.Discrete(4)},
    "large grid": {"board": spaces.Box(0, 1, (16, 13, 1))},
    "set": {"things": spaces.Sequence(ENTITY)},
    "fine set": {"things": spaces.Sequence(spaces.Box(-9, 9, (9,), np.float64))},
    "one-hot": {"x": spaces.Discrete(40, start=-3)},
    "one-hots": {"a": spaces.Discrete(3), "b": spaces.MultiDiscrete([20, 2, 33]), "c": spaces.Box(-9, 9, (11,))},
    "picks": VECTOR | {"things": spaces.Sequence(ENTITY)},
    "table": VECTOR | {"rows": spaces.Box(-9, 9, (2, 3))},
    "text": VECTOR | {"order": spaces.Text(9, charset="ab ")},
    "all": VECTOR
    | {"board": spaces.Box(0, 1, (4, 4, 2), bool), "n": spaces.Discrete(30), "things": spaces.Sequence(ENTITY)},
}
KINDS = list(OBSERVATIONS)


def network_options(seed, heads=DISCRETE + CONTINUOUS, cores=("none", "gru", "lstm")):
    """Any 14 seeds in a row go through every kind of observation, and any 42 through each with every core."""
    rng = np.random.default_rng([seed, 3])
    observations = OBSERVATIONS[KINDS[seed % len(KINDS)]]
    options = {
        "env": env_with(observations, heads[seed % len(heads)]),
        "activation": pick(rng, *ACTIVATIONS),
        "hidden": [pick(rng, 3, 16, 23) for _ in range(pick(rng, 0, 1, 2, 2))],
        "separate_critic": pick(rng, False, True),
        "normalise_observations": pick(rng, False, True, True),
        "core": cores[seed % len(cores)],
        "core_size": pick(rng, 1, 5, 16, 37),
        "core_layers": pick(rng, 1, 1, 2, 3),
        "envs_per_actor": pick(rng, 1, 5, 14, 27),
        "rollout_length": pick(rng, 2, 7, 9),
    }
    if "board" in observations:
        options["observation_kinds"] = {"board": "image"}
    elif options["core"] == "none":  # or the towers might have no weights
        options["hidden"] = options["hidden"] or [4]
    if "things" in observations:
        options["max_entities"] = pick(rng, 1, 6, 11)
    if "rows" in observations:
        options["observation_kinds"] = {"rows": "set"}
    if observations is OBSERVATIONS["picks"] and isinstance(heads[seed % len(heads)], spaces.Discrete):
        options |= {
            "picks": ["things"],
            "max_entities": min(options["max_entities"], heads[seed % len(heads)].n.item()),
        }
    if len(observations) > 2 and pick(rng, False, True):
        options["critic_only"] = [list(observations)[-1]]
    return options
