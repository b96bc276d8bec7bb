"""Runs a search in three stages: trials, the few best once more, and then their leader against the defaults.

The best of many noisy trials is mostly lucky, so only the last stage, whose seeds have chosen nothing, names a winner.
"""

import logging
import math
import shlex
import statistics
import time
import warnings
from collections.abc import Iterator, Mapping
from datetime import timedelta
from itertools import count, product
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import FrozenTrial, TrialState

from actorlearner.config import imports, toml
from actorlearner.config.plain_data import plain
from actorlearner.config.schema import Config
from actorlearner.launch.local.signals import Signals
from actorlearner.launch.studies.folder import StudyFolder
from actorlearner.launch.studies.jobs import Job
from actorlearner.launch.studies.pool import Pool
from actorlearner.runs import files
from actorlearner.runs.console import columns, number
from actorlearner.runs.seeds import folder_of
from actorlearner.tools import report
from actorlearner.tools.search import ranges
from actorlearner.tools.search.findings import DEFAULTS, Ending, Findings, Trial

log = logging.getLogger(__name__)
_EXPLORING = 0.5  # the part of the time in which trials begin
_NEAR_TRIALS = 8  # the first, which keep half of the defaults
_JUDGED_AT = (0.4, 0.7)  # the parts of a trial after which it may be cut short
_LEADERS = 3
_SECOND_SEEDS = range(1000, 1002)
_LAST_SEEDS = range(2000, 2030)
_LAST_SEEDS_UNTIMED = 5
_TEST_SHARE = 0.1  # of a trial's steps
_TEST_EPISODES = (20, 2000)


class Search:
    def __init__(
        self,
        home: StudyFolder,
        given: Mapping[str, Any],
        config: Config,
        varied: Mapping[str, BaseDistribution],
        shared: Mapping[str, Any],
        room: int,
        signals: Signals,
    ) -> None:
        self._home = home
        self._given = given
        self._config = config
        self._varied = varied
        self._signals = signals
        self._defaults = ranges.defaults_in(varied, config)
        self._study = _open_study(str(home.path / "optuna.log"), config.run.seed)
        self._seconds = given.get("max_seconds") or math.inf
        self._began = time.monotonic() - home.marks.get("seconds", 0.0)
        self._saved_at = time.monotonic()
        self._trials: dict[Job, optuna.Trial] = {}  # that are running
        self._judged: dict[Job, int] = {}
        self._stage = "trials"
        self._leader: int | None = None
        self._reruns: dict[int, list[float]] = {}
        self._failures = 0
        self._algo = {} if "algo" in varied else {"algo": config.algorithm.algo}  # or a setting could change `auto`
        self._actors = {"actors": shared["actors"]} if "actors" in shared else {}  # which size the batch
        self._pool = Pool({**shared, **self._algo}, room, signals, self._status)
        self._pool.deadline = self._began + self._seconds
        log.info(f"varying {', '.join(varied)}, {room} at a time, in {home.path}")

    def run(self) -> None:
        for job in self._pool.run(self._trial_jobs()):
            self._tell(job)
        finished = [each for each in self._study.trials[1:] if each.state is TrialState.COMPLETE]
        leaders = [each.number for each in sorted(finished, key=lambda each: -each.values[0])[:_LEADERS]]
        self._leader = next(iter(leaders), None)
        known = (self._home.path / "reruns" / f"trial-{each}" for each in leaders[1:])
        if len(leaders) > 1 and (self._has_time_for(4 * _LEADERS + 2) or any(path.exists() for path in known)):
            self._stage = "running the best trials again"
            scores = self._run_again(leaders, _SECOND_SEEDS)
            ranks = {n: (len(scores[n]), sum(scores[n]) + self._study.trials[n].values[0]) for n in leaders}
            self._leader = max(leaders, key=ranks.__getitem__)
        if self._leader:
            self._stage = f"trial {self._leader} against the defaults"
            self._failures = 0
            seeds = _LAST_SEEDS[: _LAST_SEEDS_UNTIMED if self._home.marks["trials"] else None]
            self._reruns = {n: x for n, x in self._run_again([self._leader, DEFAULTS], seeds).items() if x}

    def close(self) -> None:
        self._pool.close()
        self._home.save(seconds=self._elapsed)

    def conclude(self) -> dict[str, Any]:
        """Writes best.toml and the page, says what was found, and returns the summary."""
        path = self._home.path
        found = self._findings()
        settings = self._settings(self._study.trials[found.winner]) if found.trials else {}
        kept = {
            name: x for name, x in self._given.items() if name not in ("max_seconds", "run_dir", "resume_if_exists")
        }
        text = f"# {found.verdict}\n{toml.dumps(kept | (self._algo | self._actors if found.winner else {}) | settings)}"
        files.write_text(path / "best.toml", text)
        report.write_page(path / "search.html", "search", findings=found)
        rows = found.trial_rows()
        log.info(f"{columns(rows[:6], '>' * len(rows[0]))}\n\n{found.verdict}")
        if self._signals.received:
            log.info(f"stopped. Go on with `actorlearner resume {shlex.quote(str(path))}`")
        log.info(f"See {path / 'search.html'}. Train with: actorlearner train {shlex.quote(str(path / 'best.toml'))}")
        return {
            "trials": len(found.trials),
            "leader": found.leader,
            "winner": found.winner,
            "beats_defaults": bool(found.winner),
            "gain": found.gain and found.gain._asdict(),
            "best": plain(settings),
        }

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._began

    def _has_time_for(self, runs: int) -> bool:
        """Says whether so many more runs would end in time, going by those so far."""
        times = [each.user_attrs["seconds"] for each in self._study.get_trials(False, [TrialState.COMPLETE])]
        rounds = math.ceil(runs / self._pool.room)
        return self._elapsed + rounds * (statistics.median(times) if times else 0) < self._seconds

    def _trial_jobs(self) -> Iterator[Job]:
        """Yields the trials that an earlier start has left unfinished, and then new ones."""
        for left in self._study.get_trials(states=[TrialState.RUNNING]):
            yield self._job_of(optuna.Trial(self._study, left._trial_id))  # Optuna has no public way to take one up
        for place in count(sum(each.state is not TrialState.WAITING for each in self._study.get_trials(False))):
            is_late = self._elapsed > _EXPLORING * self._seconds or not self._has_time_for(6)
            if place >= (self._home.marks["trials"] or math.inf) or (is_late and place > 1):
                return
            rng = np.random.default_rng([self._config.run.seed, place])
            changed = rng.permutation(list(self._varied))[: math.ceil(len(self._varied) / 2) * bool(place)]
            if place < _NEAR_TRIALS:
                self._study.enqueue_trial({name: x for name, x in self._defaults.items() if name not in changed})
            names = self._varied if place else self._defaults
            yield self._job_of(self._study.ask({name: self._varied[name] for name in names}))

    def _settings(self, trial: optuna.Trial | FrozenTrial) -> dict[str, Any]:
        """Returns the options in which a trial differs from the defaults."""
        changed = {name: x for name, x in trial.params.items() if x != self._defaults.get(name)}
        return ranges.parsed(changed, self._config)

    def _job(self, name: str, folder: Path, trial: optuna.Trial | FrozenTrial, seed: int, chooses: bool = True) -> Job:
        """Returns a run of a trial. One that `chooses` among the trials is not tested on --test-scenarios."""
        evaluation = self._config.evaluation
        scenarios = evaluation.eval_scenarios if chooses else evaluation.test_scenarios or evaluation.eval_scenarios
        options = self._settings(trial) | {"seed": self._config.run.seed + seed, "test_scenarios": scenarios}
        if not (scenarios or "test_episodes" in self._given):
            length = self._home.marks.get("episode_length", math.inf)
            fewest, most = _TEST_EPISODES
            options["test_episodes"] = min(max(int(_TEST_SHARE * self._config.run.steps / length), fewest), most)
        return Job(name, folder, options, is_heard=False)

    def _job_of(self, trial: optuna.Trial) -> Job:
        folder = self._home.path / "trials" / f"trial-{trial.number}"
        job = self._job(f"trial {trial.number}", folder, trial, trial.number)
        self._trials[job] = trial
        trial.set_user_attr("began", self._elapsed)
        return job

    def _tell(self, job: Job) -> None:
        trial = self._trials.pop(job)
        if job.error and trial.number == DEFAULTS:
            raise job.error
        if (score := self._score_of(job)) is not None:
            trial.set_user_attr("seconds", self._elapsed - trial.user_attrs["began"])
            self._home.marks.setdefault("episode_length", statistics.fmean(job.summary["test"]["lengths"]))
            self._study.tell(trial, score)
        elif job.error:
            log.warning(f"{job.name} failed, and the search goes on: {job.error}")
            self._study.tell(trial, state=TrialState.FAIL)
        elif job.is_finished or "ending" in trial.user_attrs:
            trial.set_user_attr("ending", "broke a limit" if job.is_finished else "cut short")
            self._study.tell(trial, state=TrialState.PRUNED)

    def _run_again(self, trials: list[int], seeds: range) -> dict[int, list[float]]:
        """Returns the scores of trials on fresh seeds, on as many as there is time for."""
        owners: dict[Job, int] = {}

        def jobs() -> Iterator[Job]:
            for seed, trial in product(seeds, trials):
                folder = folder_of(self._home.path / "reruns" / f"trial-{trial}", self._config.run.seed + seed)
                job = self._job(f"trial {trial} again", folder, self._study.trials[trial], seed, seeds is _SECOND_SEEDS)
                if job.is_finished or self._has_time_for(1):
                    owners[job] = trial
                    yield job

        scores: dict[int, list[float]] = {trial: [] for trial in trials}
        for job in self._pool.run(jobs()):
            if (score := self._score_of(job)) is not None:
                scores[owners[job]].append(score)
            elif not job.was_stopped and owners[job] != DEFAULTS:
                self._failures += 1
        return scores

    def _score_of(self, job: Job) -> float | None:
        """Returns the mean return of a run's test, unless it has none or breaks a limit.

        If the first run found that slow play earns more, all are scored by their return for a unit of time.
        """
        summary = job.summary
        if "test" not in summary or job.error or not summary.get("keeps_limits", True):
            return None
        test = summary["test"]
        if self._home.marks.setdefault("returns_mislead", summary.get("returns_mislead", False)):
            return sum(test["returns"]) / (sum(test["info"][self._config.env.duration_key]) or 1)
        return test["mean_return"]

    def _status(self, running: list[Job]) -> tuple[float, str]:
        """Cuts hopeless trials short, and says how far the search is."""
        for job in running:
            self._judge(job)
        if time.monotonic() - self._saved_at > 5:
            self._saved_at = time.monotonic()
            self._home.save(seconds=self._elapsed)
        trials = self._study.get_trials(False)
        scores = [each.values[0] for each in trials if each.state is TrialState.COMPLETE]
        done = sum(each.state.is_finished() for each in trials)
        words = f"{self._stage}: {done} trials done" + (f", best {number(max(scores))}" if scores else "")
        if self._seconds < math.inf:
            words += f", {timedelta(seconds=round(max(0, self._seconds - self._elapsed)))} left"
        return max(self._elapsed / self._seconds, done / (self._home.marks["trials"] or math.inf)), words

    def _judge(self, job: Job) -> None:
        config = self._config
        passed = sum(job.figures.get("env_steps", 0) >= part * config.run.steps for part in _JUDGED_AT)
        says_little = config.guidance.limit or config.game.self_play or config.env.duration_key
        if says_little or job not in self._trials or passed <= self._judged.get(job, 0):
            return
        self._judged[job] = passed
        trial = self._trials[job]
        if "episode/return" in job.figures and passed not in self._study.trials[trial.number].intermediate_values:
            trial.report(job.figures["episode/return"], passed)
            if trial.number != DEFAULTS and job.figures["env_steps"] < config.run.steps and trial.should_prune():
                trial.set_user_attr("ending", "cut short")
                self._pool.stop(job)

    def _findings(self) -> Findings:
        endings: dict[TrialState, Ending] = {TrialState.COMPLETE: "finished", TrialState.FAIL: "failed"}
        trials = [
            Trial(
                each.number,
                each.params,
                endings.get(each.state) or each.user_attrs.get("ending", "unfinished"),
                each.value,
            )
            for each in self._study.trials
        ]
        env = imports.short_name(self._config.env.env)
        importances = _importances(self._study, list(self._varied))
        return Findings(env, self._varied, trials, importances, self._leader, self._reruns, self._failures)


def _open_study(path: str, seed: int) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    Path(f"{path}.lock").unlink(missing_ok=True)  # of a search that was killed; the folder's own lock is held
    storage = optuna.storages.JournalStorage(JournalFileBackend(path, JournalFileOpenLock(path)))
    pruner = optuna.pruners.PercentilePruner(60, n_startup_trials=3)
    study = optuna.create_study(
        storage=storage, pruner=pruner, study_name="search", direction="maximize", load_if_exists=True
    )
    # After a resume, the same seed would draw the same trials again.
    study.sampler = optuna.samplers.TPESampler(n_startup_trials=_NEAR_TRIALS, seed=(seed + len(study.trials)) % 2**32)
    return study


def _importances(study: optuna.Study, names: list[str]) -> dict[str, float]:
    """Returns each option's share in what sets the best trials apart, or nothing while there are too few."""
    scores = [each.value for each in study.get_trials(False, [TrialState.COMPLETE])]
    if len(scores) < _NEAR_TRIALS or len(set(scores)) < 2:
        return {}
    with warnings.catch_warnings(action="ignore"):  # Optuna calls the method experimental
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.3)
        return optuna.importance.get_param_importances(study, evaluator=evaluator, params=names)
