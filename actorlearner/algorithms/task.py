"""Describes a run's task and budget, and the defaults that follow from them for every algorithm."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

SMALL_BUDGET = 100_000
LARGE_BUDGET = 5_000_000
_SHORTEST_ROLLOUT = 16  # that more envs than usual shorten a rollout to
_MOST_MINIBATCHES = 32
_HELD_NOISE_STEPS = (20_000, 300_000)
NO_EXPLORATION = {"held_noise_steps": 0, "entropy_target": None, "novelty": 0.0}
_IMAGES = {"activation": "relu", "separate_critic": False, "advantage_floor": 0.0}


@dataclass(frozen=True)
class Task:
    """Describes what the policy sees and does, and for how long, for defaults and checks that depend on it."""

    images: bool = False
    screens: bool = False  # large images or a frozen encoder's features, whose rollouts take long
    discrete: bool = False
    continuous: bool = False
    atari: bool = False
    unbounded: bool = False  # a continuous action has an infinite bound
    steps: int = 1_000_000  # the budget
    memory: bool = False  # the policy has a recurrent core
    guided: bool = False  # the run starts from a teacher, demonstrations or an earlier policy
    game: bool = False  # the env has several agents
    self_play: bool = False
    tensor: bool = False  # the env steps thousands of copies at once, in torch
    choices: tuple[int, ...] = ()  # the size of each discrete part of an action, if a built-in network chooses it
    rollouts: int = 1  # in a batch, over all ranks
    envs: int | None = None  # in a rollout, if the user has said

    def select(self, **tables: Mapping[str, object]) -> dict[str, object]:
        """Merges, in the order given, those of the tables that apply: always, grids, or the name of a true field."""
        applies = vars(self) | {"always": True, "grids": self.images and not self.screens}
        return {name: value for kind, table in tables.items() if applies[kind] for name, value in table.items()}

    @property
    def largeness(self) -> float:
        """Returns where the budget lies on a log scale, from 0 for a small one to 1 for a large one."""
        if self.screens or self.tensor:  # their batches are sized for the hardware
            return 1.0
        return min(max(math.log(self.steps / SMALL_BUDGET) / math.log(LARGE_BUDGET / SMALL_BUDGET), 0.0), 1.0)

    @property
    def held_noise_steps(self) -> int:
        """Returns a tenth of the budget, and more of a small one. Held noise slows the learning of fine control."""
        fewest, most = _HELD_NOISE_STEPS
        return min(max(self.steps // 10, fewest), most, self.steps * 3 // 10)

    @property
    def advantage_floor(self) -> float:
        """Returns the default of --advantage-floor, which grows with the budget."""
        return round(0.2 * self.largeness, 2)

    def rate(self, small: float, large: float) -> float:
        """Returns a value between those for a small and a large budget, to two digits."""
        return float(f"{small * (large / small) ** self.largeness:.2g}")

    def count(self, small: int, large: int) -> int:
        """Returns a whole number between those for a small and a large budget."""
        return round(small * (large / small) ** self.largeness)

    def size(self, small: int, large: int) -> int:
        """Returns a power of two between those for a small and a large budget."""
        return 2 ** round(math.log2(small * (large / small) ** self.largeness))

    def batch(self, envs: tuple[int, int], length: tuple[int, int]) -> dict[str, int]:
        """Returns the envs of an actor and the length of a rollout, given each for a small and a large budget.

        Short of a large budget, the batch keeps its size: more actors share its envs, and more envs take fewer steps.
        """
        total = self.size(*envs)
        steps = self.size(*length)
        if self.largeness == 1:
            return {"envs_per_actor": total, "rollout_length": steps}
        each = self.envs or math.ceil(total / self.rollouts)
        shortest = steps if self.memory else min(steps, _SHORTEST_ROLLOUT)
        fitted = 2 ** round(math.log2(total * steps / (each * self.rollouts)))
        return {"envs_per_actor": each, "rollout_length": min(max(fitted, shortest), steps)}

    def minibatch(self, batch: Mapping[str, int], small: int, large: int) -> int:
        """Returns the size of a minibatch, which is larger than usual if the user's envs make the `batch` huge."""
        steps = (self.envs or batch["envs_per_actor"]) * batch["rollout_length"] * self.rollouts
        return max(self.size(small, large), steps // _MOST_MINIBATCHES)


def for_reuse(task: Task, envs: int, length: int) -> dict[str, object]:
    """Returns the defaults of an algorithm that passes over a batch several times, short of a large budget.

    At a large one an actor has `envs`, and a rollout this `length`.
    """
    if task.largeness == 1:
        return {}
    table: dict[str, object] = {} if task.continuous else {"activation": "relu"}
    if task.memory:  # a minibatch takes about as long as its sequences are, however few of them it holds
        batch = task.batch((8, 16), (64, 64))
        table |= {**batch, "epochs": task.count(6, 4), "minibatch_size": task.minibatch(batch, 256, 1024), "lam": 0.9}
    elif task.continuous:  # each step changes little, so a short batch would be mostly noise
        table |= task.batch((8, envs), (128, length))
    return table


def for_few_updates(task: Task) -> dict[str, object]:
    """Returns bolder defaults for a budget that allows only some thousands of gradient steps."""
    if task.largeness == 1 or task.images:
        return {}
    lr = task.rate(3e-3, 1e-3 if task.continuous else 2e-3)
    return {"activation": "relu", "adam_beta2": 0.99, "lr": lr, "advantage_floor": task.advantage_floor}


def shared_defaults(task: Task, flat: Mapping[str, object], **tables: Mapping[str, object]) -> dict[str, Any]:
    """Returns an algorithm's defaults for flat observations, under what a kind of task changes for all, and for it."""
    # Held noise makes the outcome of a discrete choice look better or worse than it is, to an on-policy learner.
    held = task.held_noise_steps if task.continuous and not task.discrete else 0
    always = {"gamma": None, "stagger": True, "novelty": 2.0, "held_noise_steps": held}
    shared: dict[str, dict[str, object]] = {
        "grids": {**_IMAGES, "steps": 5_000_000, "entropy_coef": 0.03, "novelty": 0.0},
        # Plain self-play goes round in circles. Under a strong entropy bonus it settles near an equilibrium, and
        # that of the game itself only if the policy mostly meets itself.
        "self_play": {"entropy_coef": 0.15, "entropy_target": None, "league_share": 0.2},
        # A screen's rollouts take long, so a second credit would add lag and no speed.
        "screens": {**_IMAGES, "steps": 10_000_000, "entropy_coef": 0.01, "lr": 4e-4, "max_grad_norm": 0.5}
        | {"envs_per_actor": 16, "rollout_length": 16, "credits": 1}
        | {"gamma": 0.99, **NO_EXPLORATION},
        # With no bonus the noise shrinks for as long as a run lasts, until the policy cannot mend what it forgets.
        "continuous": {"entropy_coef": 0.003, "log_std_init": -0.5, "entropy_target": None},
        # A core is unrolled step by step, which is most of an update's time: one small core serves the critic too.
        "memory": {} if task.largeness == 1 else {"separate_critic": False, "core_size": task.size(64, 128)},
        "atari": {"reward_min": -1.0, "reward_max": 1.0, "normalise_rewards": False},
        "game": {"stagger": False, "held_noise_steps": 0, "novelty": 0.0},
        "tensor": {"stagger": False, "gamma": 0.99, **NO_EXPLORATION},
    }
    tables = {kind: {**table, **tables.get(kind, {})} for kind, table in shared.items()}
    return task.select(always=always | dict(flat), **tables)
