"""Runs one learner rank, from its first weights to its summary."""

import logging
import os
import shlex
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np

from actorlearner import processes
from actorlearner.actor import profiles
from actorlearner.algorithms.group import Group, RankLost
from actorlearner.algorithms.optimiser import Diverged
from actorlearner.config import imports
from actorlearner.envs.stalls import InlineGuard
from actorlearner.errors import RunFailed
from actorlearner.launch import devices, guidance
from actorlearner.launch.local.evaluator import Evaluator, PeriodicEvaluation
from actorlearner.launch.local.signals import Signals
from actorlearner.launch.opponents import open_league
from actorlearner.launch.plan import Plan
from actorlearner.launch.policies import first_policy
from actorlearner.launch.request import Callback
from actorlearner.launch.source_factory import SourceFactory
from actorlearner.launch.verdict import Verdict
from actorlearner.learner.hooks import Hooks, Profiling, WaitingNotice
from actorlearner.learner.loop import learn
from actorlearner.learner.progress import Progress
from actorlearner.learner.sources import Source
from actorlearner.learner.trainer import Trainer, Trainers
from actorlearner.policy.frontend import explain
from actorlearner.processes import hardware
from actorlearner.runs import checkpoints, folder
from actorlearner.runs.bottleneck import Setup
from actorlearner.runs.callbacks import Callbacks, Run, restored
from actorlearner.runs.folder import Folder
from actorlearner.runs.judge import progress_of
from actorlearner.runs.keepers import Checkpointing, LeagueKeeper, PeakKeeper, ProcessList, Shortlist
from actorlearner.runs.live_run import LiveRun
from actorlearner.runs.records import Summary
from actorlearner.runs.reporting import Reporter
from actorlearner.runs.summary import say_how_it_went, summarise
from actorlearner.runs.writer import RunWriter

log = logging.getLogger(__name__)


def run_rank(
    plan: Plan,
    group: Group,
    held: Folder | None,
    signals: Signals,
    local_rank: int,
    callbacks: Sequence[Callback] | None = None,
) -> tuple[Path, Summary]:
    """Returns the run's folder and its summary. `held` is that folder, if it exists already and this is rank 0."""
    with ExitStack() as stack, ExitStack() as actors:
        trainers = _open_trainers(plan, group, local_rank, stack)
        rank = Rank(plan, trainers, held, signals, stack, actors)
        plan.forget_checkpoint()
        failure = rank.train(callbacks)
        with group.without_timeout():
            summary = rank.conclude(failure)
    rank.tell_of_profile()
    return rank.path, summary


class Rank:
    """Holds one rank's part of a run. Only rank 0 writes, saves and evaluates."""

    def __init__(
        self, plan: Plan, trainers: Trainers, held: Folder | None, signals: Signals, stack: ExitStack, actors: ExitStack
    ) -> None:
        """Opens all but the actors. `actors` will close those, and `stack` the rest. All ranks do this together."""
        config = plan.config
        self._group = group = trainers.group
        self._actors = actors
        league = open_league(plan)
        self._factory = SourceFactory(plan, trainers, actors, lambda: signals.received)
        pids = group.gather(os.getpid())  # every rank has passed its checks
        saved = progress_of(plan.checkpoint, config) if plan.checkpoint else None
        self._progress = Progress(
            config.run, saved, lambda: signals.received, config.actor.held_noise_steps, config.guidance.limit
        )
        self._run = LiveRun(config, self._progress, trainers, league)
        self._writer = writer = _open_writer(plan, self._run, held, stack) if group.rank == 0 else None
        self._first_path = Path(group.broadcast(os.path.abspath(writer.folder.path) if writer else ""))
        self._evaluator = stack.enter_context(closing(Evaluator(plan, writer))) if writer else None
        self._profiles = self._first_path / "profile" if config.run.profiled else None
        name = f"rank-{group.rank}-learner" if group.rank else "learner"
        self._profile = profiles.Profile(self._profiles, name, config.run, self._progress.version, trace=True)
        self._process_list = ProcessList(group, pids, writer)
        self._league_keeper = LeagueKeeper(league, self._run, writer) if league else None
        self._on_main_thread = threading.current_thread() is threading.main_thread()
        self._guard = partial(InlineGuard, imports.name_of(config.env.env), lambda: signals.received, self._abandon)

    @property
    def path(self) -> Path:
        return self._writer.folder.path if self._writer else self._first_path

    def train(self, callbacks: Sequence[Callback] | None) -> BaseException | None:
        """Starts the actors and learns. Returns the error that ended that, if any, so that the run can be saved."""
        progress = self._progress
        if callbacks is None:
            with self._group.without_timeout():
                callbacks = restored(progress.callbacks) if self._writer else ()
        else:
            progress.callbacks = [imports.name_of(each) for each in callbacks]
        if self._writer and progress.stop_reason == "seconds":
            seconds = progress.config.max_seconds
            log.info(f"the run has had its {seconds:g} s already. To train further, raise --max-seconds.")
        source = Source()
        try:
            on_change = self._process_list.set_actors
            source = self._factory.start(self._profiles, on_change, progress, self._guard, self._run.league)
            with closing(self._profile):
                learn(source, self._run.trainers, self._group, progress, self._hooks(source, callbacks))
        except BaseException as error:
            return _with_advice(error, self.path)
        finally:
            batches = progress.version - progress.rollouts.first_version
            progress.rollouts.by_rank[self._group.rank] = source.counts(batches)
        return None

    def _hooks(self, source: Source, callbacks: Sequence[Callback]) -> Hooks:
        writer = self._writer
        reporter = Reporter(self._run, source, writer)
        judged_by = writer.judge.source if writer else None
        hooks = [
            PeriodicEvaluation(self._evaluator, reporter) if self._evaluator and judged_by == "evaluation" else None,
            self._process_list,
            self._league_keeper,
            reporter,
            PeakKeeper(writer) if writer and judged_by == "training" else None,
            Shortlist(writer) if writer and self._run.config.guidance.limit else None,
            Checkpointing(reporter, writer.saver if writer else None),
            Callbacks(callbacks, Run(writer) if writer else None, reporter, source.call_envs),
            Profiling(self._profile, self._progress),
            WaitingNotice(lambda: source.actors),
        ]
        return [hook for hook in hooks if hook]

    def conclude(self, failure: BaseException | None) -> Summary:
        """Saves and reaches the verdict. Returns the summary, or raises the first failure."""
        summary, failure = self._save(failure)
        if failure:
            raise failure
        self._factory.finished = self._progress.stop_reason != "signal"
        if self._writer:
            say_how_it_went(summary, self._writer)
        if not (self._evaluator and self._progress.env_steps):
            return summary
        if self._factory.finished:
            self._actors.close()  # their cores and simulators are free for the play-off and the test
        return Verdict(self._evaluator).reach(self._guard)

    def tell_of_profile(self) -> None:
        if not (self._writer and self._profiles):
            return
        if self._profile.written:
            log.info(profiles.summary(self._profiles))
        elif not self._profile.begun:
            late = f"before update {self._progress.config.profile_start:,}: lower --profile-start for a profile"
            when = late if self._progress.clock.started else "before its first batch, with no profile"
            log.warning(f"the run ended {when}")

    def _abandon(self, stuck: RunFailed) -> None:
        """Saves from another thread, for an inline env that will never let the run's own go on."""
        self._save(stuck)
        log.error(str(stuck))
        if self._on_main_thread:  # or else the process is doing more than this run
            os._exit(1)

    def _save(self, failure: BaseException | None) -> tuple[Summary, BaseException | None]:
        """Writes the last checkpoint and the summary. Returns that, and the first failure, which may be its own."""
        if not (writer := self._writer):
            return summarise(self._run, None, failure), failure
        writer.display.close()
        writer.saver.wait()
        try:
            # Weights that give gradients which are not finite do not replace good ones.
            if isinstance(failure, Diverged) and checkpoints.listed(self.path):
                writer.saver.save_best_now()
            elif self._progress.env_steps:
                writer.saver.save_now()
        except RunFailed as error:
            if failure:
                log.warning(str(error))
            failure = failure or error
        writer.note("summary.json", summary := summarise(self._run, writer, failure))
        return summary, failure


def _open_trainers(plan: Plan, group: Group, local_rank: int, stack: ExitStack) -> Trainers:
    compute = plan.config.compute
    choice = devices.choose(plan.config, plan.policy_spaces, local_rank)
    device = hardware.device(choice.name, turn=local_rank)
    for each in dict.fromkeys(devices.Choice(*told) for told in group.gather(list(choice))):  # machines may differ
        if each.reason and not group.rank:
            say = log.warning if each.is_fallback else log.info
            say(f"auto chose {each.name} as the device, since {each.reason}")
    group.use_device(device)
    stack.enter_context(hardware.learning(compute.threads))
    stack.enter_context(hardware.kernels(device, compute.cudnn_autotune, compute.tf32, compute.deterministic))
    # The user's network or algorithm may draw from any global generator.
    start = plan.checkpoint["run"]["env_steps"] if plan.checkpoint else 0
    processes.seed_globals(int(np.random.SeedSequence([plan.config.run.seed, group.rank, start]).generate_state(1)[0]))
    with group.without_timeout():
        trainers = Trainers(
            {name: Trainer(plan.config, first_policy(plan, name), device, group) for name in plan.policy_spaces}
        )
        if plan.checkpoint and plan.checkpoint_path:
            trainers.load_state_dict(checkpoints.with_buffer(plan.checkpoint_path, plan.checkpoint)["policies"])
        for name, trainer in trainers.items():
            guidance.guide(trainer, plan, name)
    # Idle threads of torch and BLAS spin, on the kernels' cores.
    if all(trainer.update_path.is_all_native for trainer in trainers.values()):
        stack.enter_context(hardware.computing(1))
    return trainers


def _open_writer(plan: Plan, run: LiveRun, held: Folder | None, stack: ExitStack) -> RunWriter:
    """Makes the run's folder if need be, and says what is about to be trained."""
    config = plan.config
    trainers = run.trainers
    env = imports.name_of(config.env.env)
    algo = imports.short_name(config.algorithm.algo)
    if held is None:
        wanted = config.run.run_dir
        held = Folder(Path(wanted).expanduser() if wanted else folder.new_path(env, algo))
        stack.callback(held.close)
        folder.refuse_if_taken(held.path)
    trainer = trainers.first
    actor = config.actor
    device = trainer.policy.device
    count = sum(parameter.numel() for optimiser in trainers.optimisers for parameter in optimiser.parameters)
    acting = f"{actor.envs_per_actor} envs {'an actor' if actor.actors else 'inline'}"
    acting = f"{actor.actors} x {actor.envs_per_actor} envs" if actor.actors and plan.mode == "train" else acting
    ranks = f" on each of {trainer.group.size} ranks" if trainer.group.size > 1 else ""
    log.info(f"{algo} on {env}: {acting}{ranks}, {count:,} parameters on {device} in {trainer.precision}")
    log.info(trainer.path)
    for name, policy in trainers.policies.items():
        if role := policy.spaces.role:
            log.info(f"policy {name} plays {role}")
        for line in explain(policy.frontend, policy.blueprint):
            log.info("  " * bool(role) + line)
    log.info(f"run folder: {held.path}")
    advice = trainer.feed.speed_advice or trainer.algorithm.speed_advice()
    setup = Setup(hardware.cpus(), count, device.type == "cuda", plan.mode == "train", advice)
    return stack.enter_context(closing(RunWriter(run, held, plan.mode, plan.checkpoint, setup)))


def _with_advice(error: BaseException, run: Path) -> BaseException:
    if isinstance(error, RankLost) and "actorlearner resume" not in str(error):
        return RankLost(f"{error} Go on with `actorlearner resume {shlex.quote(str(run))}`.")
    return error
