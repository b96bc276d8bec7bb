"""Scores a run's policy in a child process: now and then while it learns, and once at its end."""

import io
import logging
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from actorlearner import hardware, processes
from actorlearner.evaluation import scoring
from actorlearner.evaluation.score import Score
from actorlearner.launch.local import PRELOAD
from actorlearner.launch.local.children import start_child
from actorlearner.launch.opponents import to_evaluate
from actorlearner.launch.plan import Plan
from actorlearner.policy.blueprint import Blueprint
from actorlearner.policy.policy import Policy
from actorlearner.runs.episodes import Episodes
from actorlearner.runs.saver import copied
from actorlearner.runs.writer import RunWriter

log = logging.getLogger(__name__)
_VIDEO_STEPS = 1000
_VIDEO_PIXELS = 320
_LAST_WAIT = 10.0  # for an evaluation that is under way when training ends


class Evaluator:
    """Runs one evaluation at a time. A thread starts and watches its child, so the learner only copies its weights."""

    def __init__(
        self,
        plan: Plan,
        policies: Mapping[str, Policy],
        writer: RunWriter,
        signal: Callable[[], int],
        episodes: Episodes,
    ) -> None:
        self._plan = replace(plan, config=plan.config.for_evaluation(), checkpoint=None)
        self._policies = policies
        self._writer = writer
        self._signal = signal
        self._episodes = episodes
        self._settings = plan.config.evaluation
        self._step = 0
        self._seen = plan.checkpoint["run"]["env_steps"] if plan.checkpoint else 0
        self._thread = threading.Thread()
        self._cancelled = threading.Event()
        self._warned: set[str] = set()
        self._result: tuple[Score, bytes] | None = None
        processes.preload(PRELOAD)

    @property
    def has_news(self) -> bool:
        return self._result is not None

    def start_if_due(self, step: int) -> bool:
        """Returns whether it has started an evaluation."""
        every = self._settings.eval_every
        due = every and step // every > self._seen // every
        self._seen = step
        if not due or self._thread.is_alive() or self.has_news:
            return False
        self._start("evaluation", step, self._settings.eval_episodes, scoring.PERIODIC)
        return True

    def figures(self) -> dict[str, float]:
        """Returns the metrics of an evaluation that has ended since the last call."""
        if not (score := self._take("eval")):
            return {}
        log.info(f"evaluation at step {self._step:,}: {score}")
        length = sum(score.lengths) / len(score.lengths)
        return _figures("eval", score, length=length, capped=score.capped, env_steps=self._step)

    def wait(self, seconds: float | None = None) -> None:
        began, told = time.monotonic(), False
        while self._thread.is_alive() and not self._signal() and time.monotonic() < began + (seconds or _LAST_WAIT):
            self._thread.join(0.1)
            if not told and (told := self._thread.name == "evaluation" and time.monotonic() > began + 2):
                log.info(f"waiting for the evaluation of step {self._step:,}")
        self.close()

    def test(self, step: int) -> dict[str, Any] | None:
        if not (episodes := self._settings.tested_episodes):
            return None
        self.close()
        self._result = None
        log.info(f"testing the final policy on {episodes} episodes")
        self._start("final test", step, episodes, scoring.TEST)
        self.wait(float("inf"))
        if not (score := self._take("test")):
            return None
        self._writer.chart(_figures("test", score), step)
        log.info(f"test: {score}")
        return score.describe()

    def close(self) -> None:
        """Cancels the evaluation that is under way, if any."""
        self._cancelled.set()
        if self._thread.is_alive():
            self._thread.join()

    def _take(self, kind: str) -> Score | None:
        if not self._result:
            return None
        (score, film), self._result = self._result, None
        if film:
            self._writer.film(f"{kind}/video", film, self._step)
        if score.capped:
            self._warn(f"episodes are capped at {max(score.lengths):,} (--eval-max-episode-steps)")
        return score

    def _start(self, name: str, step: int, episodes: int, seeds: int) -> None:
        config = replace(self._plan.config, evaluation=replace(self._settings, eval_episodes=episodes))
        copies = {name: (policy.blueprint, copied(policy.state_dict())) for name, policy in self._policies.items()}
        ended = self._episodes.count > 0
        work = partial(_score, replace(self._plan, config=config), copies, seeds, ended)
        self._step = step
        self._thread = threading.Thread(target=self._supervise, args=(name, work), name=name)
        self._cancelled.clear()
        self._thread.start()

    def _supervise(self, name: str, work: Callable[[Connection], None]) -> None:
        try:
            child = start_child(work, name)
        except Exception as error:  # whatever a user's object raises when it is pickled
            return self._warn(f"the {name} could not start: {error}")
        answers: list[Any] = []  # the score, and then the video
        timeout = self._plan.config.actor.actor_timeout
        heard = time.monotonic()
        with suppress(EOFError, OSError):
            while not self._cancelled.is_set() and time.monotonic() - heard < timeout:
                if child.connection.poll(0.1):
                    answers += filter(None, [child.connection.recv()])  # None is a sign of progress
                    heard = time.monotonic()
                elif child.wait() and not child.connection.poll():
                    break
            child.terminate()
        stuck = time.monotonic() - heard >= timeout
        processes.end([child], 2)
        if answers and answers[0].returns:
            self._result = answers[0], b"".join(answers[1:])
        if stuck:
            self._warn(f"the {name} was ended after {timeout:g} s without a step")
        elif (ending := child.wait()) and (ending.error or not (answers or self._cancelled.is_set() or self._signal())):
            what = f"the {name}'s video" if answers else f"the {name}"
            self._warn(f"{what} failed: {ending.error or ending.describe('its process')}")

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning(text)


def _figures(kind: str, score: Score, **more: float) -> dict[str, float]:
    figures = {"return": score.mean_return or 0.0, **score.success(), **score.rates(), **more}
    figures |= {f"return/{name}": mean for name, mean in score.policy_returns.items()}
    return {f"{kind}/{name}": value for name, value in figures.items()}


def _score(plan: Plan, copies: Mapping[str, tuple[Blueprint, Any]], seeds: int, ended: bool, pipe: Connection) -> None:
    """Sends the score and then the video. `ended` says whether any episode has ended in training."""
    config = plan.config
    beaten = 0.0

    def beat() -> None:
        nonlocal beaten
        if time.monotonic() - beaten > 0.1:
            beaten = time.monotonic()
            pipe.send(None)

    beat()
    with hardware.computing(config.actor.actor_threads):
        device = hardware.device(config.actor.actor_device, "--actor-device")
        policies = {name: Policy(blueprint).to(device) for name, (blueprint, _) in copies.items()}
        for name, (_, weights) in copies.items():
            policies[name].load_state_dict(weights)
        policy = to_evaluate(policies, config.game)
        config = config if ended else scoring.capped_if_endless(policy, config, seeds, beat)
        pipe.send(scoring.evaluate(policy, config, seeds, beat))
        if config.evaluation.eval_video:
            from actorlearner.evaluation import screens, watching

            steps = min(_VIDEO_STEPS, config.evaluation.eval_max_episode_steps)
            one = replace(config.evaluation, eval_episodes=1, eval_max_episode_steps=steps)
            with screens.gif(film := io.BytesIO(), _VIDEO_PIXELS) as screen:
                watching.watch(policy, replace(config, evaluation=one), [screen], seeds=seeds, on_progress=beat)
            pipe.send(film.getvalue())
