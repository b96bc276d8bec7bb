"""Names the part that holds a run back, from the time that each side waits, and the setting that helps."""

from collections.abc import Mapping
from typing import NamedTuple

from actorlearner.config.schema import Config

PARTS = ("env", "inference", "network", "learner", "restarts")
# Work that is over sooner than this is mostly the cost of its calls, which a larger batch spreads.
_QUICK_STEP = 5e-4
_QUICK_UPDATE = 0.01
_SMALL = 50_000  # parameters, below which neither a GPU nor more threads help
_MANY_ACTORS = 8  # from which a large network gains by central inference even on a CPU
_SATURATED = 0.7  # the fraction of its time from which the inference server counts as always busy


def fractions(spent: Mapping[str, float], busy: float) -> dict[str, float]:
    """Returns the parts' fractions of the blame, which add up to 1. The learner worked the fraction `busy` of the time.

    `spent` has the actors' seconds: in the env, in inference, `away` from the learner in all, `held` by it, and
    lost to `restarts`.
    """
    acting = {"env": spent.get("env", 0.0), "inference": spent.get("inference", 0.0)}
    if not (worked := sum(acting.values())):
        return {}
    away = max(worked, spent.get("away", 0.0))
    held = spent.get("held")
    # Actors are also held while others finish a batch, which is not the learner's doing.
    blocking = busy if held is None else min(busy, held / (held + away))
    learner = blocking / max(blocking + 1 - busy, 1e-9)
    waits = acting | {"network": away - worked, "restarts": spent.get("restarts", 0.0)}
    waits = {part: (1 - learner) * time / (away + waits["restarts"]) for part, time in waits.items()}
    return {f"bottleneck/{part}": fraction for part, fraction in (waits | {"learner": learner}).items()}


class Setup(NamedTuple):
    """Holds what advice depends on, beside the options."""

    cpus: int
    parameters: int
    on_gpu: bool = False
    starts_actors: bool = True
    update_advice: str | None = None  # of the algorithm or its feed


class Bottleneck:
    """Weighs the reports of a run, or of a stretch of it."""

    def __init__(self, config: Config, setup: Setup, memory: float = 1.0) -> None:
        """Lets a report keep the fraction `memory` of its weight for each later second."""
        self._config = config
        self._setup = setup
        self._memory = memory
        used = config.actor.actors * config.actor.actor_threads + config.compute.threads * (config.actor.lag != 0)
        self._cpus = setup.cpus // config.cluster.learners
        self._spare = self._cpus > used
        self._seconds: dict[str, float] = {}
        self._figures: Mapping[str, float] = {}

    def add(self, figures: Mapping[str, float], seconds: float) -> None:
        if "bottleneck/env" in figures:
            self._figures = {**self._figures, **figures}
            for part in PARTS:
                remembered = self._seconds.get(part, 0.0) * self._memory**seconds
                self._seconds[part] = remembered + seconds * figures.get(f"bottleneck/{part}", 0)

    @property
    def part(self) -> str | None:
        return max(self._seconds, key=self._seconds.__getitem__, default=None)

    def __str__(self) -> str:
        if self.part is None:
            return ""
        fraction = self._seconds[self.part] / max(sum(self._seconds.values()), 1e-9)
        return f"bottleneck: {self.part} ({fraction:.0%}), {self.advice}"

    @property
    def advice(self) -> str:
        actor = self._config.actor
        if self.part == "learner":
            return self._for_learner()
        if self._config.env.env_backend == "tensor":
            return "raise --envs-per-actor, or --learners"
        if self.part == "restarts":
            return "mend what ends the actors; the warnings name it"
        if self.part == "network":
            if actor.lag != "free":
                return "try --lag 1" if actor.lag == 0 else "try --lag free"
            return "raise --credits" if actor.credits < 4 else "raise --publish-every"
        if self.part == "inference" and actor.inference == "central":
            return self._for_server()
        if self.part == "inference":
            if self._figures.get("actor/inference_microseconds", 0) * actor.envs_per_actor < 1e6 * _QUICK_STEP:
                return "raise --envs-per-actor"
            many = self._figures.get("actors", actor.actors) >= _MANY_ACTORS
            if many and self._setup.parameters >= _SMALL:
                return "try --inference central"
            if self._setup.on_gpu and actor.actors and actor.actor_device == "cpu":
                return "try --actor-device cuda"
        if actor.lag == "free" and not self._setup.starts_actors:
            return "start more actors"
        more = "raise --actors" if actor.lag == "free" else "raise --actors and --batch-rollouts"
        return more if self._spare or not (actor.actors and self._setup.starts_actors) else f"{more}, on more cores"

    def _for_server(self) -> str:
        """Advises a run whose actors wait for central inference: for the server's work, or else for the round trip."""
        actor = self._config.actor
        figures = self._figures
        if self._setup.parameters < _SMALL:
            return "try --inference actor"
        if figures.get("inference/busy_share", 0) < _SATURATED:
            if not actor.double_buffer and actor.envs_per_actor % 2 == 0:
                return "try --double-buffer"
            return "raise --envs-per-actor"
        if figures.get("inference/batch_size", 0) > 0.75 * actor.inference_batch:
            return "raise --inference-batch"
        return "raise --envs-per-actor" if self._setup.on_gpu else "try --device cuda"

    def _for_learner(self) -> str:
        config = self._config
        if self._setup.update_advice:
            return self._setup.update_advice
        quick = self._figures.get("learner/seconds_per_batch", 0) < _QUICK_UPDATE
        if quick or self._setup.on_gpu or self._setup.parameters < _SMALL:
            return "raise --envs-per-actor" if config.actor.lag != "free" else "raise --batch-rollouts"
        return "raise --threads" if self._spare and config.compute.threads < self._cpus else "try --device cuda"
