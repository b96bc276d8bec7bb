"""A run's course: its counters, and when it reports, saves and stops. All ranks decide each of these together."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from actorlearner.config.schema import Config
from actorlearner.rollout import Rollout, join_episodes
from actorlearner.runs.episodes import Episodes
from actorlearner.runs.outputs import Outputs
from actorlearner.runs.period import Period, merged
from actorlearner.sources import Source

if TYPE_CHECKING:
    from actorlearner.launch.local.evaluator import Evaluator
    from actorlearner.learner import Learner

log = logging.getLogger(__name__)
_LEAST_WAIT = 30.0  # for a first rollout, before --max-seconds ends a run that has not begun
_COUNTS = ("received", "trained", "dropped", "queued")


class Run:
    def __init__(
        self,
        config: Config,
        learner: "Learner",
        outputs: Outputs | None,
        saved: Mapping[str, Any] | None = None,
        signal: Callable[[], int] = lambda: 0,
    ) -> None:
        """Only rank 0 has `outputs`. `signal` gives the number of a signal to stop on, or 0."""
        self._config, self._learner, self._outputs = config.run, learner, outputs
        self.source = Source()  # until the real one has started
        self.callbacks: Sequence[Callable[[dict[str, float]], object]] = ()  # only rank 0 calls them
        self.evaluator: Evaluator | None = None  # only rank 0 has one
        self._group, self._signal = learner.group, signal
        saved = saved or {}
        self.env_steps, self.version = saved.get("env_steps", 0), saved.get("version", 0)
        self.episodes = Episodes(config.run.episode_window, saved.get("episodes"))
        self.stop_reason: str | None = None
        self.signal = 0
        self.test: dict[str, Any] | None = None
        self._max_lag, self._first_version = saved.get("max_policy_lag", 0), self.version
        self._earlier = Counter(saved.get("counts", {}))
        self._earlier["dropped"] += self._earlier.pop("queued", 0)
        self._earlier_seconds, self._other_ranks = saved.get("seconds", 0.0), Counter[str]()
        self._began: float | None = None
        self._ended: float | None = None
        self._opened = self._reported = self._saved = self._fed = self._complained = time.monotonic()
        self._reported_steps = self._saved_steps = self.env_steps
        self._period, self._votes = Period(), []  # type: ignore[var-annotated]

    @property
    def progress(self) -> float:
        return min(1.0, self.env_steps / self._config.steps)

    @property
    def seconds(self) -> float:
        """Of training: the clock starts with the first rollout."""
        return self._earlier_seconds + (0 if self._began is None else (self._ended or time.monotonic()) - self._began)

    @property
    def ends_an_epoch(self) -> bool:
        """Whether a checkpoint now would be the first of a new --checkpoint-epoch."""
        epoch = self._config.checkpoint_epoch
        return epoch is not None and self.env_steps // epoch > self._saved_steps // epoch

    def rounds(self) -> Iterator[Rollout]:
        """Each batch that this rank is to learn from, once every rank has one."""
        rollout = None
        while not self._reached_goal():
            rollout = rollout or self.source.get(self.version)
            self._votes = self._group.gather(self._vote(rollout))
            if rollout and all("steps" in vote for vote in self._votes):
                start = time.monotonic()
                yield rollout
                self._period.work(time.monotonic() - start)
                rollout = None
            if self._follow(self._votes):
                break
        self._ended = time.monotonic()
        if self.stop_reason != "callback":  # which has just had one
            if self.evaluator:
                with self._group.without_timeout():
                    self.evaluator.wait()
            self.report()

    def record(self, rollout: Rollout, metrics: Mapping[str, Any]) -> None:
        self._max_lag = max(self._max_lag, *(vote["lag"] for vote in self._votes))
        self._period.add(rollout, self.version - rollout.version, metrics)
        self.env_steps += sum(vote["steps"] for vote in self._votes)
        self.episodes.add(join_episodes([vote["episodes"] for vote in self._votes]))
        self.version += 1

    def _vote(self, rollout: Rollout | None) -> dict[str, Any]:
        now, config = time.monotonic(), self._config
        vote: dict[str, Any] = {"signal": self._signal()}
        if rollout:
            if self._began is None:
                self._began = self._reported = max(self._opened, now - rollout.env_seconds - rollout.inference_seconds)
            self._fed = self._complained = now
            vote |= {
                "steps": int(rollout.counted.sum()),
                "episodes": rollout.episodes,
                "lag": self.version - rollout.version,
            }
        elif now - self._complained > max(5.0, (self._complained - self._fed)):
            self._complained, actors = now, self.source.actors
            who = (
                f"from {actors} connected actor{'s' * (actors > 1)}"
                if actors
                else "from actors: no actors are connected"
            )
            log.info(f"waiting for a batch of rollouts {who} ({now - self._fed:.0f} s so far)")
        if config.max_seconds is not None:
            gave_up = self._began is None and now - self._opened > max(config.max_seconds, _LEAST_WAIT)
            vote["out_of_time"] = self.seconds >= config.max_seconds or gave_up
        vote["report"] = self._began is not None and now - self._reported >= config.report_seconds
        vote["report"] |= bool(rollout and self.evaluator and self.evaluator.has_news)
        vote["save"] = now - self._saved >= config.checkpoint_seconds
        return vote

    def _follow(self, votes: list[dict[str, Any]]) -> bool:
        """Does what the ranks have voted for, and says whether that is to stop."""
        self.signal = max(vote["signal"] for vote in votes)
        if self.signal or votes[0].get("out_of_time"):
            self.stop_reason = "signal" if self.signal else "seconds"
        if self._reached_goal():
            return True
        new_epoch = self.ends_an_epoch
        save = new_epoch or (votes[0]["save"] and self.env_steps > self._saved_steps)
        if (save or votes[0]["report"]) and not self._group.gather(self.report())[0]:
            self.stop_reason = "callback"
            return True
        if self.evaluator:
            self.evaluator.start_if_due(self.env_steps)
        if save:
            self._saved, self._saved_steps = time.monotonic(), self.env_steps
            if self._outputs:
                with self._group.without_timeout():
                    self._outputs.save(self.state, self.episodes.mean(), must=new_epoch)
        return False

    def _reached_goal(self) -> bool:
        goal, config = self._config.stop_at_return, self._config
        if self.stop_reason is None and goal is not None and self.episodes.reach(goal):
            self.stop_reason = "return"
        if self.stop_reason is None and self.env_steps >= config.steps:
            self.stop_reason = "steps"
        return self.stop_reason is not None

    def report(self) -> bool:
        """Says whether the callbacks let the run go on."""
        now, stepped = self._ended or time.monotonic(), self.env_steps > self._reported_steps
        seconds = now - self._reported
        mine = self._period.take(seconds, self.source.spent()) | self._learner.figures() | self.source.metrics()
        ranks = self._group.gather({"metrics": mine | {"actors": self.source.actors}, "counts": self._own_counts()})
        self._other_ranks = sum((Counter(rank["counts"]) for rank in ranks[1:]), Counter())
        rate = (self.env_steps - self._reported_steps) / max(seconds, 1e-9)
        self._reported, self._reported_steps = now, self.env_steps
        if not self._outputs:
            return True
        head = {
            "env_steps": self.env_steps,
            "seconds": self.seconds,
            "steps_per_second": rate,
            "updates": self._updates(),
        }
        figures = head | self.episodes.take() | merged([rank["metrics"] for rank in ranks])
        if self.evaluator and stepped:  # or else there is no row to hold them
            figures |= self.evaluator.figures()
        figures["actor_restarts"] = self._counts()["restarts"]
        row = self._outputs.report(figures, seconds, self._learner.policy)
        with self._group.without_timeout():
            answers = [callback(dict(row)) for callback in self.callbacks if row]
        return not any(answer is False for answer in answers)

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds."""
        counters = {
            "env_steps": self.env_steps,
            "version": self.version,
            "seconds": self.seconds,
            "max_policy_lag": self._max_lag,
        }
        run = counters | {"counts": dict(self._counts()), "episodes": self.episodes.state()}
        return {"run": run, **self._learner.state_dict()}

    def summary(self) -> dict[str, Any]:
        counts, seconds = self._counts(), self.seconds
        return {
            "env_steps": self.env_steps,
            "updates": self._updates(),
            "gradient_steps": self._learner.optimiser.updates,
            "train_seconds": seconds,
            "steps_per_second": self.env_steps / seconds if seconds else 0.0,
            "episodes": self.episodes.count,
            "mean_return_100": self.episodes.mean(100),
            **({"test": self.test} if self.test else {}),
            "stop_reason": self.stop_reason or "error",
            **({"signal": self.signal} if self.signal else {}),
            "actor_restarts": counts["restarts"],
            "max_policy_lag": self._max_lag,
            **(self._outputs.bottleneck.summary() if self._outputs else {}),
            "rollouts": {name: counts[name] for name in _COUNTS},
        }

    def _updates(self) -> int:
        return self._learner.optimiser.updates if self._learner.algorithm.replays else self.version

    def _own_counts(self) -> dict[str, int]:
        return self.source.counts(self.version - self._first_version)

    def _counts(self) -> Counter[str]:
        return self._earlier + self._other_ranks + Counter(self._own_counts())
