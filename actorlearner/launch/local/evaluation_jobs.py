"""Holds the work that an evaluator has done in a child process. A job yields its answer, and again with any video."""

import io
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from torch import Tensor

from actorlearner.config.scenarios import Scenarios
from actorlearner.config.schema import Config
from actorlearner.envs.identity import ActorIdentity
from actorlearner.envs.make import Registration
from actorlearner.launch.local.children import start_child
from actorlearner.launch.opponents import to_evaluate
from actorlearner.policy.blueprint import Blueprint
from actorlearner.policy.policy import Policy
from actorlearner.processes import Process, hardware
from actorlearner.runs import checkpoints
from actorlearner.runs.evaluation import scoring, within_limits
from actorlearner.runs.evaluation.playoff import Contender, Evidence, Finding, Layout, PlayOff, is_played_openly
from actorlearner.runs.evaluation.score import Score
from actorlearner.runs.evaluation.scoring import Contest, FixedOpponent

_VIDEO_STEPS = 1000
_VIDEO_PIXELS = 320


@dataclass(frozen=True)
class Answer:
    scores: list[Score] = field(default_factory=list)
    video: bytes | None = None  # a GIF
    finding: Finding | None = None  # of a play-off
    choice: within_limits.Choice | None = None  # of one under limits


Weights = Mapping[str, Mapping[str, Tensor]] | Path  # each policy's, or a checkpoint that has them
Beat = Callable[[], None]
Job = Callable[[Beat], Iterator[Answer]]


@dataclass(frozen=True)
class Jobs:
    env: Registration  # of evaluations, which the child registers by unpickling it
    device: str
    blueprints: Mapping[str, Blueprint]

    def score(
        self, config: Config, contenders: Sequence[Weights], seeds: int, may_be_endless: bool, beat: Beat
    ) -> Iterator[Answer]:
        """Yields the contenders' scores on the same episodes, and then a video of the first."""
        players = [to_evaluate(self._policies(weights), config.game) for weights in contenders]
        config = scoring.capped_if_endless(players[0], config, beat) if may_be_endless else config
        scores = [scoring.evaluate(player, config, seeds, beat) for player in players]
        yield Answer(scores)
        if config.evaluation.eval_video:
            from actorlearner.runs.evaluation import screens, watching

            steps = min(_VIDEO_STEPS, config.evaluation.eval_max_episode_steps)
            first = Scenarios(config.evaluation.eval_scenarios[:1])
            one = scoring.asking(config, eval_episodes=1, eval_scenarios=first, eval_max_episode_steps=steps)
            with screens.gif(film := io.BytesIO(), _VIDEO_PIXELS) as screen:
                watching.watch(players[0], one, [screen], seeds=seeds, on_progress=beat)
            yield Answer(scores, film.getvalue())

    def play_off(
        self, config: Config, last: Weights, best: Weights | None, known: Evidence, layout: Layout, beat: Beat
    ) -> Iterator[Answer]:
        """Yields the finding. In self-play every contender meets the last policy, which samples."""
        final = self._policies(last)
        if known.self_play:
            offered = {"env_index": ActorIdentity(evaluates=True).first_env_index(config)}
            is_open = is_played_openly(config, next(iter(final.values())).spaces, offered)
            known = replace(known, is_open=is_open)

        def play(contender: Contender, samples: bool, layout: Layout) -> Score:
            policies = final if contender == "last" else self._policies(best if contender == "best" else None)
            if known.self_play:
                player = Contest(policies, FixedOpponent("itself", None, final))
            else:
                player = to_evaluate(policies, config.game)
            cap = min(layout.max_episode_steps, config.evaluation.eval_max_episode_steps)
            asked = scoring.asking(
                config, eval_stochastic=samples, eval_episodes=layout.episodes, eval_max_episode_steps=cap
            )
            return scoring.evaluate(player, asked, scoring.PLAY_OFF, beat, most_steps=layout.steps)

        yield Answer(finding=PlayOff(known, layout, play).decide())

    def choose_within_limits(
        self, config: Config, candidates: Mapping[int, Weights], episodes: int, by_return: bool, beat: Beat
    ) -> Iterator[Answer]:
        """Yields the choice among policies, which are given by their step."""
        players = {step: Contest(self._policies(weights)) for step, weights in candidates.items()}

        def play(step: int, samples: bool, count: int, number: int) -> Score:
            asked = scoring.asking(config, eval_stochastic=samples, eval_episodes=count)
            return scoring.evaluate(players[step], asked, scoring.WITHIN_LIMITS + number, beat)

        budget = None if config.evaluation.eval_scenarios else episodes
        yield Answer(choice=within_limits.choose(list(players), config.guidance.limit, budget, play, by_return))

    def _policies(self, weights: Weights | None) -> dict[str, Policy]:
        """Builds the run's policies. Without weights they are as a new run's, which explore all the time."""
        if isinstance(weights, Path):
            return self._policies(weights_of(checkpoints.read(weights)))
        device = hardware.device(self.device, "--actor-device")
        policies = {}
        for name, blueprint in self.blueprints.items():
            if weights:  # orthogonal weights are slow to make, and would only be replaced
                policy = Policy(replace(blueprint, config=replace(blueprint.config, orthogonal_init=False)))
                policy.load_state_dict(weights[name])
            else:
                policy = Policy(blueprint)
                policy.epsilon.fill_(1.0)
            policies[name] = policy.to(device)
        return policies


def weights_of(state: checkpoints.Checkpoint) -> Weights:
    return {name: policy["weights"] for name, policy in state["policies"].items()}


def start_job(job: Job, name: str, threads: int) -> Process:
    return start_child(partial(_send_answers, job, threads), name)


def _send_answers(job: Job, threads: int, pipe: Connection) -> None:
    """Sends each of a job's answers, and None as a sign of progress."""
    beaten = 0.0

    def beat() -> None:
        nonlocal beaten
        if time.monotonic() - beaten > 0.1:
            beaten = time.monotonic()
            pipe.send(None)

    beat()
    with hardware.computing(threads):
        for answer in job(beat):
            pipe.send(answer)
