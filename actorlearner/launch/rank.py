"""One learner rank, from its first weights to its summary."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from actorlearner import hardware, imports
from actorlearner.algorithms.optimiser import Diverged
from actorlearner.errors import RunFailed
from actorlearner.group import Group
from actorlearner.launch.local.signals import Signals
from actorlearner.launch.plan import Plan
from actorlearner.launch.policies import first_policy
from actorlearner.launch.request import Callback
from actorlearner.launch.supply import Supply
from actorlearner.learner import Learner, learn
from actorlearner.run import Run
from actorlearner.runs import checkpoints, folder, profiles
from actorlearner.runs.bottleneck import Setup
from actorlearner.runs.folder import Folder
from actorlearner.runs.outputs import Outputs

log = logging.getLogger(__name__)


def run_rank(
    plan: Plan, group: Group, held: Folder | None, signals: Signals, local_rank: int, callbacks: Sequence[Callback] = ()
) -> tuple[Path, dict[str, Any]]:
    """The run's folder and its summary. `held` is that folder, if it exists already and this is rank 0."""
    config = plan.config
    device = hardware.device(config.compute.device, local_rank=local_rank)
    with ExitStack() as outer, ExitStack() as stack:
        outer.enter_context(hardware.computing(config.compute.threads))
        outer.enter_context(hardware.kernels(config.compute, device))
        with group.without_timeout():
            learner = Learner(config, first_policy(plan), device, group)
            if plan.checkpoint:
                learner.load_state_dict(plan.checkpoint)
        supply = Supply(plan, learner, stack)
        pids = group.gather(os.getpid())  # every rank has passed its checks
        outputs = _open_outputs(plan, learner, held, outer) if group.rank == 0 else None
        path = Path(group.broadcast(outputs and os.path.abspath(outputs.folder.path)))
        profile = path / "profile" if config.run.profiled else None

        ranks = {"ranks": pids} if group.size > 1 else {}

        def announce(actors: list[int]) -> None:
            if outputs:
                outputs.note("processes.json", {"learner": os.getpid(), "actors": actors, **ranks})

        announce([])
        run = Run(config, learner, outputs, plan.checkpoint and plan.checkpoint["run"], lambda: signals.received)
        run.callbacks = callbacks
        if outputs and config.evaluation.wanted:
            from actorlearner.launch.local.evaluator import Evaluator

            evaluator = Evaluator(plan, learner.policy, outputs, lambda: signals.received)
            run.evaluator = outer.enter_context(closing(evaluator))
        plan.forget_checkpoint()
        name = f"rank-{group.rank}-learner" if group.rank else "learner"
        window = profiles.Profile(profile, name, config.run, run.version, trace=True)
        with _ending(run, outputs, group):
            run.source = supply.start(profile, announce, run.version)
            with closing(window):
                learn(learner, run.source, run, window)
        supply.finished = run.stop_reason != "signal"
        if outputs and run.evaluator and run.env_steps and supply.finished:
            with group.without_timeout():
                stack.close()  # the actors' cores and simulators are free for the test
                run.test, run.signal = run.evaluator.test(run.env_steps), signals.received
                _write_summary(run, outputs)
    if outputs and profile and window.begun:
        log.info(profiles.summary(profile))
    elif outputs and profile:
        log.warning(f"the run ended before update {config.run.profile_start:,}: lower --profile-start for a profile")
    return outputs.folder.path if outputs else path, run.summary()


def _open_outputs(plan: Plan, learner: Learner, held: Folder | None, stack: ExitStack) -> Outputs:
    config, env = plan.config, imports.name_of(plan.config.env.env)
    algo = imports.name_of(config.algorithm.algo).rpartition(":")[2]
    if held is None:
        wanted = config.run.run_dir
        held = Folder(Path(wanted).expanduser() if wanted else folder.new_path(env, algo))
        stack.callback(held.close)
        folder.refuse_if_taken(held.path)
    actor, count = config.actor, sum(parameter.numel() for parameter in learner.optimiser.parameters)
    acting = (
        f"{actor.actors} x {actor.envs_per_actor} envs"
        if plan.mode == "train"
        else f"{actor.envs_per_actor} envs an actor"
    )
    acting = acting if actor.actors else f"{actor.envs_per_actor} envs inline"
    ranks = f" on each of {learner.group.size} ranks" if learner.group.size > 1 else ""
    log.info(
        f"{algo} on {env}: {acting}{ranks}, "
        f"{count:,} parameters on {learner.policy.device} in {config.compute.precision}"
    )
    log.info(f"run folder: {held.path}")
    setup = Setup(hardware.cpus(), count, learner.policy.device.type == "cuda", plan.mode == "train")
    outputs = Outputs(held, config, plan.mode, plan.checkpoint, setup)
    stack.callback(outputs.close)
    return outputs


@contextmanager
def _ending(run: Run, outputs: Outputs | None, group: Group) -> Iterator[None]:
    """Saves and writes the summary, however the run ends."""
    if outputs is None:
        yield
        return
    failure: BaseException | None = None
    try:
        yield
    except BaseException as error:
        failure = error
    with group.without_timeout():
        _end(run, outputs, failure)


def _end(run: Run, outputs: Outputs, failure: BaseException | None) -> None:
    outputs.display.close()
    outputs.saver.wait()
    # Weights that give gradients which are not finite do not replace good ones.
    if run.env_steps and not (isinstance(failure, Diverged) and checkpoints.listed(outputs.folder.path)):
        try:
            outputs.save_last(run.state(), run.episodes.mean(), run.ends_an_epoch)
        except RunFailed as error:
            if failure:
                log.warning(str(error))
            failure = failure or error
    run.stop_reason = "error" if failure else run.stop_reason
    summary = _write_summary(run, outputs, failure)
    if failure:
        raise failure
    score = "" if summary["mean_return_100"] is None else f", mean return {summary['mean_return_100']:.2f}"
    log.info(
        f"stopped ({run.stop_reason}): {run.env_steps:,} steps in {summary['train_seconds']:.1f} s, "
        f"{summary['steps_per_second']:,.0f} steps/s{score}. Saved in {outputs.folder.path}"
    )
    if outputs.bottleneck.part:
        log.info(str(outputs.bottleneck))


def _write_summary(run: Run, outputs: Outputs, failure: BaseException | None = None) -> dict[str, Any]:
    summary, best = run.summary(), outputs.saver.best
    error_text = {"error": str(failure) or type(failure).__name__} if failure else {}
    outputs.note("summary.json", summary | {"best_checkpoint": best and best.name} | error_text)
    return summary
