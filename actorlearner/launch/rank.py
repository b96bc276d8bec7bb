"""One learner rank, from its first weights to its summary."""

import logging
import os
import shlex
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from actorlearner import fast, hardware, imports
from actorlearner.algorithms.optimiser import Diverged
from actorlearner.envs.stalls import InlineGuard
from actorlearner.errors import RunFailed
from actorlearner.group import Group, RankLost
from actorlearner.launch.local.evaluator import Evaluator
from actorlearner.launch.local.signals import Signals
from actorlearner.launch.plan import Plan
from actorlearner.launch.policies import first_policy
from actorlearner.launch.request import Callback
from actorlearner.launch.source_factory import SourceFactory
from actorlearner.learner import learn
from actorlearner.policy.frontend import explain
from actorlearner.runs import checkpoints, folder, profiles
from actorlearner.runs.bottleneck import Setup
from actorlearner.runs.checkpointing import Checkpointer
from actorlearner.runs.console import number
from actorlearner.runs.folder import Folder
from actorlearner.runs.hooks import Hooks, Profiling, WaitingNotice
from actorlearner.runs.peak import PeakKeeper
from actorlearner.runs.process_list import ProcessList
from actorlearner.runs.progress import Progress
from actorlearner.runs.reporting import Callbacks, Evaluation, Reporter
from actorlearner.runs.writer import RunWriter
from actorlearner.sources import Source
from actorlearner.trainer import Trainer

log = logging.getLogger(__name__)


def run_rank(
    plan: Plan, group: Group, held: Folder | None, signals: Signals, local_rank: int, callbacks: Sequence[Callback] = ()
) -> tuple[Path, dict[str, Any]]:
    """Returns the run's folder and its summary. `held` is that folder, if it exists already and this is rank 0."""
    config = plan.config
    device = hardware.device(config.compute.device, turn=local_rank)
    group.use_device(device)
    with ExitStack() as outer, ExitStack() as actors:
        outer.enter_context(hardware.computing(config.compute.threads))
        outer.enter_context(hardware.kernels(config.compute, device))
        with group.without_timeout():
            trainer = Trainer(config, first_policy(plan), device, group)
            if plan.checkpoint:
                trainer.load_state_dict(plan.checkpoint)
        if fast.is_all_native(trainer.algorithm):  # idle threads of torch and BLAS spin, on the kernels' cores
            outer.enter_context(hardware.computing(1))
        factory = SourceFactory(plan, trainer, actors, lambda: signals.received)
        pids = group.gather(os.getpid())  # every rank has passed its checks
        writer = _open_writer(plan, trainer, held, outer) if group.rank == 0 else None
        path = Path(group.broadcast(writer and os.path.abspath(writer.folder.path)))
        profile_folder = path / "profile" if config.run.profiled else None
        process_list = ProcessList(group, pids, writer)
        progress = Progress(config.run, plan.checkpoint and plan.checkpoint["run"], lambda: signals.received)
        evaluator = None
        if writer and config.evaluation.wanted:
            evaluator = Evaluator(plan, trainer.policy, writer, lambda: signals.received, progress.episodes)
            outer.callback(evaluator.close)
        plan.forget_checkpoint()
        name = f"rank-{group.rank}-learner" if group.rank else "learner"
        profile = profiles.Profile(profile_folder, name, config.run, progress.version, trace=True)
        source = Source()
        checkpointer = peak = None
        failure: BaseException | None = None

        def abandon(stuck: RunFailed) -> None:
            """Saves from another thread, for an inline env that will never let this one go on."""
            if writer:
                _summarise(progress, trainer, writer, _save_at_end(progress, checkpointer, writer, stuck))
            log.error(str(stuck))
            if on_main_thread:  # or else the process is doing more than this run
                os._exit(1)

        on_main_thread = threading.current_thread() is threading.main_thread()
        guard = partial(InlineGuard, imports.name_of(config.env.env), lambda: signals.received, abandon)
        try:
            source = factory.start(profile_folder, process_list.set_actors, progress.version, guard)
            reporter = Reporter(progress, trainer, source, writer)
            checkpointer = Checkpointer(progress, trainer, reporter, writer)
            peak = writer and PeakKeeper(progress, checkpointer.state, writer)
            hooks = [
                *([Evaluation(evaluator, reporter, progress, group)] if evaluator else []),
                process_list,
                reporter,
                *([peak] if peak else []),
                checkpointer,
                Callbacks(callbacks, reporter, progress, group),
                Profiling(profile, progress),
                WaitingNotice(lambda: source.actors),
            ]
            with closing(profile):
                learn(source, trainer, group, progress, Hooks(hooks))
        except RankLost as error:
            hint = f"Go on with `actorlearner resume {shlex.quote(str(writer.folder.path if writer else path))}`."
            failure = error if "actorlearner resume" in str(error) else RankLost(f"{error} {hint}")
        except BaseException as error:
            failure = error
        progress.rollouts.by_rank[group.rank] = source.counts(progress.version - progress.rollouts.first_version)
        with group.without_timeout():
            if writer:
                failure = _save_at_end(progress, checkpointer, writer, failure)
            summary = _summarise(progress, trainer, writer, failure)
            if failure:
                raise failure
            if writer:
                _say_how_it_went(summary, writer)
            if peak:
                peak.warn_of_a_fall()
            factory.finished = progress.stop_reason != "signal"
            if evaluator and progress.env_steps and factory.finished:
                actors.close()  # their cores and simulators are free for the test
                test, progress.signal = evaluator.test(progress.env_steps), signals.received
                summary = _summarise(progress, trainer, writer, test=test)
    if writer and profile_folder and profile.written:
        log.info(profiles.summary(profile_folder))
    elif writer and profile_folder and not profile.begun:
        late = f"before update {config.run.profile_start:,}: lower --profile-start for a profile"
        log.warning(f"the run ended {late if progress.clock.started else 'before its first batch, with no profile'}")
    return writer.folder.path if writer else path, summary


def _open_writer(plan: Plan, trainer: Trainer, held: Folder | None, stack: ExitStack) -> RunWriter:
    config, env = plan.config, imports.name_of(plan.config.env.env)
    algo = imports.name_of(config.algorithm.algo).rpartition(":")[2]
    if held is None:
        wanted = config.run.run_dir
        held = Folder(Path(wanted).expanduser() if wanted else folder.new_path(env, algo))
        stack.callback(held.close)
        folder.refuse_if_taken(held.path)
    actor, device = config.actor, trainer.policy.device
    count = sum(parameter.numel() for optimiser in trainer.optimisers for parameter in optimiser.parameters)
    acting = f"{actor.envs_per_actor} envs {'an actor' if actor.actors else 'inline'}"
    acting = f"{actor.actors} x {actor.envs_per_actor} envs" if actor.actors and plan.mode == "train" else acting
    ranks = f" on each of {trainer.group.size} ranks" if trainer.group.size > 1 else ""
    log.info(f"{algo} on {env}: {acting}{ranks}, {count:,} parameters on {device} in {trainer.precision}")
    log.info(trainer.path)
    for line in explain(trainer.policy.frontend, trainer.policy.spaces):
        log.info(line)
    log.info(f"run folder: {held.path}")
    advice = trainer.feed.speed_advice or trainer.algorithm.speed_advice()
    setup = Setup(hardware.cpus(), count, device.type == "cuda", plan.mode == "train", advice)
    return stack.enter_context(closing(RunWriter(held, config, plan.mode, plan.checkpoint, setup)))


def _save_at_end(
    progress: Progress, checkpointer: Checkpointer | None, writer: RunWriter, failure: BaseException | None
) -> BaseException | None:
    """Saves however the run has ended, and returns the first failure."""
    writer.display.close()
    writer.saver.wait()
    # Weights that give gradients which are not finite do not replace good ones.
    spoiled = isinstance(failure, Diverged) and checkpoints.listed(writer.folder.path)
    if checkpointer and progress.env_steps:
        try:
            writer.saver.save_peak_now() if spoiled else checkpointer.save_last()
        except RunFailed as error:
            if failure:
                log.warning(str(error))
            return failure or error
    return failure


def _summarise(
    progress: Progress,
    trainer: Trainer,
    writer: RunWriter | None,
    failure: BaseException | None = None,
    test: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Returns the summary, which rank 0 also writes."""
    steps = trainer.gradient_steps
    summary = progress.summary() | {"updates": trainer.feed.updates(progress.version, steps), "gradient_steps": steps}
    summary |= {"test": test} if test else {}
    summary |= {"stop_reason": "error", "error": str(failure) or type(failure).__name__} if failure else {}
    if writer:
        summary |= writer.bottleneck.summary() | {"best_checkpoint": writer.saver.best and writer.saver.best.name}
        writer.note("summary.json", summary)
    return summary


def _say_how_it_went(summary: dict[str, Any], writer: RunWriter) -> None:
    score = "" if summary["mean_return_100"] is None else f", mean return {number(summary['mean_return_100'])}"
    log.info(
        f"stopped ({summary['stop_reason']}): {summary['env_steps']:,} steps in {summary['train_seconds']:.1f} s, "
        f"{summary['steps_per_second']:,.0f} steps/s{score}. Saved in {writer.folder.path}"
    )
    if writer.bottleneck.part:
        log.info(str(writer.bottleneck))
