"""Scores a run's policy in a child process: now and then while it learns, and once at its end."""

import io
import json
import logging
import multiprocessing.util
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from actorlearner import hardware, processes
from actorlearner.evaluation import scoring
from actorlearner.evaluation.score import Score
from actorlearner.launch.local.children import LocalChild
from actorlearner.launch.local.janitor import Janitor
from actorlearner.launch.plan import Plan
from actorlearner.policy.blueprint import Blueprint
from actorlearner.policy.policy import Policy
from actorlearner.runs.outputs import Outputs
from actorlearner.runs.saver import copied

log = logging.getLogger(__name__)
_VIDEO_STEPS, _VIDEO_PIXELS = 1000, 320
_LAST_WAIT = 10.0  # for an evaluation that is under way when training ends


class Evaluator:
    """A thread starts and minds each child, so that the learner only copies its weights."""

    def __init__(self, plan: Plan, policy: Policy, outputs: Outputs, signal: Callable[[], int]) -> None:
        self._plan, self._policy, self._outputs, self._signal = replace(plan, checkpoint=None), policy, outputs, signal
        self._settings, self._step = plan.config.evaluation, 0
        self._seen = plan.checkpoint["run"]["env_steps"] if plan.checkpoint else 0
        self._thread, self._cancelled, self._told = threading.Thread(), threading.Event(), set[str]()
        self._result: tuple[Score, bytes] | None = None
        processes.preload("actorlearner.launch.local.children")
        self._janitor = Janitor([multiprocessing.util.get_temp_dir()])

    @property
    def has_news(self) -> bool:
        return self._result is not None

    def start_if_due(self, step: int) -> None:
        every, before, self._seen = self._settings.eval_every, self._seen, step
        if every and step // every > before // every and not self._thread.is_alive() and not self.has_news:
            self._start("evaluation", step, self._settings.eval_episodes, scoring.PERIODIC)

    def figures(self) -> dict[str, float]:
        """Of an evaluation that has ended since the last call."""
        if not (score := self._take("eval")):
            return {}
        log.info(f"evaluation at step {self._step:,}: {score}")
        length = sum(score.lengths) / len(score.lengths)
        figures = {"return": score.mean or 0.0, "length": length, "capped": score.capped, "env_steps": self._step}
        return {f"eval/{name}": value for name, value in figures.items()}

    def wait(self, seconds: float | None = None) -> None:
        deadline = time.monotonic() + (seconds or _LAST_WAIT)
        while self._thread.is_alive() and not self._signal() and time.monotonic() < deadline:
            self._thread.join(0.1)
        self._cancel()

    def test(self, step: int) -> dict[str, Any] | None:
        if not (episodes := self._settings.tested_episodes):
            return None
        self._cancel()
        self._result = None
        log.info(f"testing the final policy on {episodes} episodes")
        self._start("final test", step, episodes, scoring.TEST)
        self.wait(float("inf"))
        if not (score := self._take("test")):
            return None
        self._outputs.chart({"test/return": score.mean or 0.0}, step)
        log.info(f"test: {score}")
        return score.describe()

    def close(self) -> None:
        self._cancel()
        self._janitor.close()

    def _cancel(self) -> None:
        self._cancelled.set()
        if self._thread.is_alive():
            self._thread.join()

    def _take(self, kind: str) -> Score | None:
        if not self._result:
            return None
        (score, film), self._result = self._result, None
        if film:
            self._outputs.film(f"{kind}/video", film, self._step)
        if score.capped:
            self._warn(f"episodes are capped at {self._settings.eval_max_episode_steps:,} (--eval-max-episode-steps)")
        return score

    def _start(self, name: str, step: int, episodes: int, seeds: int) -> None:
        config = replace(self._plan.config, evaluation=replace(self._settings, eval_episodes=episodes))
        weights = copied(self._policy.state_dict())
        work = partial(_score, replace(self._plan, config=config), self._policy.blueprint, weights, seeds)
        self._step, self._thread = step, threading.Thread(target=self._mind, args=(name, work), name=name)
        self._cancelled.clear()
        self._thread.start()

    def _mind(self, name: str, work: Callable[[Connection], None]) -> None:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        with ours:
            try:
                with theirs:
                    child = LocalChild(self._janitor, work, name, theirs)
            except Exception as error:  # whatever a user's object raises when it is pickled
                return self._warn(f"the {name} could not start: {error}")
            try:
                answers, stuck = self._listen(ours, child)
                if stuck or self._cancelled.is_set():
                    child.terminate()
                report, how = child.ending(2) or ("", "was ended")
            finally:
                child.reap()
        if answers and (score := Score(**json.loads(answers[0]))).returns:
            self._result = score, b"".join(answers[1:])
        if stuck:
            self._warn(f"the {name} was ended after {self._plan.config.actor.actor_timeout:g} s without a step")
        elif report or not (answers or self._cancelled.is_set()):
            what = f"the {name}'s video" if answers else f"the {name}"
            self._warn(f"{what} failed{report[1:].removeprefix(' raised') or f': its process {how}'}")

    def _listen(self, pipe: Connection, child: LocalChild) -> tuple[list[bytes], bool]:
        """The child's score and film, and whether it got stuck. An empty message is a sign of progress."""
        answers, heard = list[bytes](), time.monotonic()
        with suppress(EOFError, OSError):
            while not self._cancelled.is_set():
                if pipe.poll(0.1):
                    answers += filter(None, [pipe.recv_bytes()])
                    heard = time.monotonic()
                elif child.ending() and not pipe.poll():  # a process of its env's may hold the pipe open
                    break
                elif time.monotonic() - heard > self._plan.config.actor.actor_timeout:
                    return answers, True
        return answers, False

    def _warn(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            log.warning(text)


def _score(plan: Plan, blueprint: Blueprint, weights: dict[str, Any], seeds: int, pipe: Connection) -> None:
    config, beaten = plan.config, 0.0

    def beat() -> None:
        nonlocal beaten
        if time.monotonic() - beaten > 0.1:
            beaten = time.monotonic()
            pipe.send_bytes(b"")

    beat()
    with hardware.computing(config.actor.actor_threads):
        policy = Policy(blueprint).to(hardware.device(config.actor.actor_device, "--actor-device"))
        policy.load_state_dict(weights)
        pipe.send_bytes(json.dumps(vars(scoring.evaluate(policy, config, seeds, beat))).encode())
        if config.evaluation.eval_video:
            from actorlearner.evaluation import screens, watching

            steps, film = min(_VIDEO_STEPS, config.evaluation.eval_max_episode_steps), io.BytesIO()
            one = replace(config.evaluation, eval_episodes=1, eval_max_episode_steps=steps)
            with screens.gif(film, _VIDEO_PIXELS) as screen:
                watching.watch(policy, replace(config, evaluation=one), [screen], seeds=seeds, on_progress=beat)
            pipe.send_bytes(film.getvalue())
