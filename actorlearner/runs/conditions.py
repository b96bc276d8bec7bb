"""Says what a score was measured on. A score is compared only with one that had the same conditions."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from actorlearner.config import secrets
from actorlearner.config.plain_data import plain
from actorlearner.config.schema import Config, names_where

Source = Literal["training", "league", "evaluation"]


@dataclass(frozen=True)
class Conditions:
    """Holds plain data, with no secrets. What follows `stage` is known only of an evaluation."""

    source: Source
    env: str | None = None
    env_kwargs: dict[str, object] = field(default_factory=dict)
    setup: dict[str, object] = field(default_factory=dict)  # the other options that make the task what it is
    stage: int | None = None  # of a curriculum, for the training return
    max_episode_steps: int | None = None
    episodes: int | None = None
    envs: int | None = None
    seed: int | None = None
    stochastic: bool | None = None
    scenarios: str | None = None  # their digest

    @classmethod
    def of_training(cls, options: Mapping[str, object]) -> Self:
        """Returns the conditions of the scores that training itself gives, for a run's options as they are saved."""
        source: Source = "league" if options.get("self_play") or options.get("opponents") else "training"
        return cls(source, *_task(options))

    @classmethod
    def of_evaluation(cls, config: Config, seed: int) -> Self:
        """Returns the conditions of episodes on `config.env`, whose first env gets this `seed`."""
        settings = config.evaluation
        scenarios = json.dumps(settings.eval_scenarios, sort_keys=True).encode() if settings.eval_scenarios else None
        return cls(
            "evaluation",
            *_task(plain(config.options())),
            max_episode_steps=settings.eval_max_episode_steps,
            episodes=len(settings.eval_scenarios) or settings.eval_episodes,
            envs=1 if scenarios else min(settings.eval_envs, settings.eval_episodes),
            scenarios=hashlib.sha256(scenarios).hexdigest()[:16] if scenarios else None,
            seed=seed,
            stochastic=settings.eval_stochastic,
        )

    def has_the_task_of(self, other: "Conditions") -> bool:
        return Conditions(other.source, self.env, self.env_kwargs, self.setup).is_like(other)

    def is_like(self, other: "Conditions") -> bool:
        # As text, a NaN equals a NaN. It is made only where values differ, since this is asked for every batch.
        return self == other or json.dumps(vars(self), sort_keys=True) == json.dumps(vars(other), sort_keys=True)


def is_another_task(saved: Mapping[str, object], config: Config) -> bool:
    """Says whether a run that had the `saved` options now trains on something else, so that its scores are void."""
    return not Conditions.of_training(saved).is_like(Conditions.of_training(plain(config.options())))


def _task(options: Mapping[str, Any]) -> tuple[str | None, dict[str, object], dict[str, object]]:
    setup = {name: options[name] for name in names_where(lambda each: each.task) if options.get(name)}
    return options.get("env"), secrets.comparable(dict(options.get("env_kwargs", {}))), secrets.comparable(setup)
