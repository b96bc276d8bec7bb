"""Runs one learner rank, from its first weights to its summary."""

import logging
import os
import shlex
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from actorlearner import fast, hardware, imports, processes
from actorlearner.config.schema import Config
from actorlearner.envs.stalls import InlineGuard
from actorlearner.group import Group, RankLost
from actorlearner.launch.ending import RunEnding
from actorlearner.launch.local.evaluator import Evaluator
from actorlearner.launch.local.signals import Signals
from actorlearner.launch.opponents import open_league
from actorlearner.launch.plan import Plan
from actorlearner.launch.policies import first_policy
from actorlearner.launch.request import Callback
from actorlearner.launch.source_factory import SourceFactory
from actorlearner.launch.verdict import Verdict
from actorlearner.learner import learn
from actorlearner.policy.frontend import explain
from actorlearner.runs import checkpoints, earlier_scores, folder, profiles
from actorlearner.runs.bottleneck import Setup
from actorlearner.runs.callbacks import Callbacks, Run, restored
from actorlearner.runs.checkpointing import Checkpointer, Checkpointing
from actorlearner.runs.evaluations import Evaluation
from actorlearner.runs.folder import Folder
from actorlearner.runs.hooks import Hooks, Profiling, WaitingNotice
from actorlearner.runs.league import League
from actorlearner.runs.peak import PeakKeeper
from actorlearner.runs.process_list import ProcessList
from actorlearner.runs.progress import Progress
from actorlearner.runs.reporting import Reporter
from actorlearner.runs.self_play import LeagueKeeper
from actorlearner.runs.writer import RunWriter
from actorlearner.sources import Source
from actorlearner.trainer import Trainer, Trainers

log = logging.getLogger(__name__)


def run_rank(
    plan: Plan,
    group: Group,
    held: Folder | None,
    signals: Signals,
    local_rank: int,
    callbacks: Sequence[Callback] | None = None,
) -> tuple[Path, dict[str, Any]]:
    """Returns the run's folder and its summary. `held` is that folder, if it exists already and this is rank 0."""
    config = plan.config
    with ExitStack() as outer, ExitStack() as actors:
        trainers = _open_trainers(plan, group, local_rank, outer)
        league = open_league(plan)
        factory = SourceFactory(plan, trainers, actors, lambda: signals.received)
        pids = group.gather(os.getpid())  # every rank has passed its checks
        writer = _open_writer(plan, trainers, held, outer) if group.rank == 0 else None
        path = Path(group.broadcast(writer and os.path.abspath(writer.folder.path)))
        progress = Progress(config.run, earlier_scores.progress_of(plan.checkpoint, config), lambda: signals.received)
        progress.episodes.trend.held_noise_steps = config.actor.held_noise_steps
        if callbacks is None:
            with group.without_timeout():
                callbacks = restored(progress.callbacks) if writer else ()
        else:
            progress.callbacks = [imports.name_of(each) for each in callbacks]
        if writer and progress.stop_reason == "seconds":
            log.info(
                f"the run has had its {config.run.max_seconds:g} s already. To train further, raise --max-seconds."
            )
        evaluator = None
        if writer:
            evaluator = Evaluator(plan, trainers.policies, writer, lambda: signals.received, progress.episodes)
            outer.callback(evaluator.close)
        plan.forget_checkpoint()
        profile_folder = path / "profile" if config.run.profiled else None
        name = f"rank-{group.rank}-learner" if group.rank else "learner"
        profile = profiles.Profile(profile_folder, name, config.run, progress.version, trace=True)
        hooks = RankHooks(
            config, progress, trainers, league, writer, ProcessList(group, pids, writer), evaluator, profile
        )
        ending = RunEnding(progress, trainers, hooks.checkpointer, writer, league)
        guard = partial(InlineGuard, imports.name_of(config.env.env), lambda: signals.received, ending.abandon)
        source = Source()
        failure: BaseException | None = None
        try:
            source = factory.start(profile_folder, hooks.process_list.set_actors, progress, guard, league)
            with closing(profile):
                learn(source, trainers, group, progress, hooks.in_order(source, callbacks))
        except BaseException as error:
            failure = _with_advice(error, writer.folder.path if writer else path)
        progress.rollouts.by_rank[group.rank] = source.counts(progress.version - progress.rollouts.first_version)
        with group.without_timeout():
            summary = ending.conclude(failure)
            factory.finished = progress.stop_reason != "signal"
            if writer and evaluator and progress.env_steps:
                verdict = Verdict(config, progress, trainers.policies, writer)
                if factory.finished:
                    actors.close()  # their cores and simulators are free for the play-off and the test
                    verdict.play_off(evaluator, guard)
                verdict.warn_of_a_fall()
                summary = ending.summarise(more=verdict.summary())
                if factory.finished:
                    ending.tell_if_not_learned(config, summary)
                    test = None if signals.received else verdict.test(evaluator)
                    progress.signal = signals.received
                    summary = ending.summarise(more=verdict.summary() | ({"test": test} if test else {}))
    if writer and profile_folder:
        _tell_of_profile(profile, profile_folder, progress)
    return writer.folder.path if writer else path, summary


class RankHooks:
    """Makes a rank's hooks. Those that the run's ending needs are made before its actors start."""

    def __init__(
        self,
        config: Config,
        progress: Progress,
        trainers: Trainers,
        league: League | None,
        writer: RunWriter | None,
        process_list: ProcessList,
        evaluator: Evaluator | None,
        profile: profiles.Profile,
    ) -> None:
        self._progress = progress
        self._trainers = trainers
        self._league = league
        self._writer = writer
        self._evaluator = evaluator
        self._profile = profile
        self.process_list = process_list
        self.checkpointer = Checkpointer(progress, trainers, writer, league)
        self._eval_every = config.evaluation.eval_every
        self._keeper = league and LeagueKeeper(league, config, progress, trainers, self.checkpointer.light_copy, writer)

    def in_order(self, source: Source, callbacks: Sequence[Callback]) -> Hooks:
        progress, trainers, writer, checkpointer = self._progress, self._trainers, self._writer, self.checkpointer
        reporter = Reporter(progress, trainers, source, writer, self._league)
        run = Run(progress, trainers, checkpointer, writer) if writer else None
        evaluation = peak = None
        if writer and self._evaluator and self._eval_every:
            evaluation = Evaluation(self._evaluator, self._eval_every, reporter, checkpointer.light_copy, writer)
        if writer and writer.judge.source == "training":
            peak = PeakKeeper(progress, checkpointer.light_copy, writer.judge, writer.training)
        hooks = [
            evaluation,
            self.process_list,
            self._keeper,
            reporter,
            peak,
            Checkpointing(checkpointer, reporter),
            Callbacks(callbacks, run, reporter, source.call_envs),
            Profiling(self._profile, progress),
            WaitingNotice(lambda: source.actors),
        ]
        return Hooks([hook for hook in hooks if hook])


def _open_trainers(plan: Plan, group: Group, local_rank: int, stack: ExitStack) -> Trainers:
    compute = plan.config.compute
    device = hardware.device(compute.device, turn=local_rank)
    group.use_device(device)
    stack.enter_context(hardware.computing(compute.threads))
    stack.enter_context(hardware.kernels(compute, device))
    # The user's network or algorithm may draw from any global generator.
    start = plan.checkpoint["run"]["env_steps"] if plan.checkpoint else 0
    processes.seed_globals(int(np.random.SeedSequence([plan.config.run.seed, group.rank, start]).generate_state(1)[0]))
    with group.without_timeout():
        trainers = Trainers(
            {name: Trainer(plan.config, first_policy(plan, name), device, group) for name in plan.policy_spaces}
        )
        if plan.checkpoint and plan.checkpoint_path:
            trainers.load_state_dict(checkpoints.with_buffer(plan.checkpoint_path, plan.checkpoint)["policies"])
    # Idle threads of torch and BLAS spin, on the kernels' cores.
    if all(fast.is_all_native(trainer.algorithm) for trainer in trainers.values()):
        stack.enter_context(hardware.computing(1))
    return trainers


def _open_writer(plan: Plan, trainers: Trainers, held: Folder | None, stack: ExitStack) -> RunWriter:
    config, env = plan.config, imports.name_of(plan.config.env.env)
    algo = imports.name_of(config.algorithm.algo).rpartition(":")[2]
    if held is None:
        wanted = config.run.run_dir
        held = Folder(Path(wanted).expanduser() if wanted else folder.new_path(env, algo))
        stack.callback(held.close)
        folder.refuse_if_taken(held.path)
    trainer = trainers.first
    actor, device = config.actor, trainer.policy.device
    count = sum(parameter.numel() for optimiser in trainers.optimisers for parameter in optimiser.parameters)
    acting = f"{actor.envs_per_actor} envs {'an actor' if actor.actors else 'inline'}"
    acting = f"{actor.actors} x {actor.envs_per_actor} envs" if actor.actors and plan.mode == "train" else acting
    ranks = f" on each of {trainer.group.size} ranks" if trainer.group.size > 1 else ""
    log.info(f"{algo} on {env}: {acting}{ranks}, {count:,} parameters on {device} in {trainer.precision}")
    log.info(trainer.path)
    for name, policy in trainers.policies.items():
        if role := policy.spaces.role:
            log.info(f"policy {name} plays {role}")
        for line in explain(policy.frontend, policy.spaces):
            log.info("  " * bool(role) + line)
    log.info(f"run folder: {held.path}")
    advice = trainer.feed.speed_advice or trainer.algorithm.speed_advice()
    setup = Setup(hardware.cpus(), count, device.type == "cuda", plan.mode == "train", advice)
    return stack.enter_context(closing(RunWriter(held, config, plan.mode, plan.checkpoint, setup)))


def _with_advice(error: BaseException, run: Path) -> BaseException:
    if isinstance(error, RankLost) and "actorlearner resume" not in str(error):
        return RankLost(f"{error} Go on with `actorlearner resume {shlex.quote(str(run))}`.")
    return error


def _tell_of_profile(profile: profiles.Profile, path: Path, progress: Progress) -> None:
    if profile.written:
        log.info(profiles.summary(path))
    elif not profile.begun:
        late = f"before update {progress.config.profile_start:,}: lower --profile-start for a profile"
        log.warning(f"the run ended {late if progress.clock.started else 'before its first batch, with no profile'}")
