"""Gives a run's trainers their guides: from --demos, from --teacher, or from a warm start that has no critic."""

import logging
import math
from collections.abc import Callable, Iterator
from itertools import chain, count
from pathlib import Path

from actorlearner.algorithms import ReplayFeed
from actorlearner.config import imports
from actorlearner.config.scenarios import Scenario
from actorlearner.config.schema import Config
from actorlearner.envs import demonstrations
from actorlearner.envs.demonstrations import Demonstration
from actorlearner.envs.identity import ActorIdentity
from actorlearner.envs.scripts import Script
from actorlearner.errors import UsageError
from actorlearner.launch.plan import Plan
from actorlearner.launch.policies import saved_policy
from actorlearner.learner.demonstrations import as_column
from actorlearner.learner.guide import Adviser, Guide
from actorlearner.learner.trainer import Trainer
from actorlearner.policy.policy import Policy
from actorlearner.policy.queries import State
from actorlearner.runs import checkpoints
from actorlearner.runs.console import number
from actorlearner.runs.evaluation import scripted

log = logging.getLogger(__name__)
_SHOWN = 0.05  # of the budget: the steps that a teacher plays before the run
_SHOWN_STEPS = (1_000, 20_000)
_SEEDS = 2**31 + 64  # the incarnation whose seeds it plays


def guide(trainer: Trainer, plan: Plan, name: str) -> None:
    """Gives a trainer its guide, if it is to have one still. All ranks call this together."""
    config, policy = plan.config, trainer.policy
    demos, teacher = config.guidance.demos, config.guidance.teacher
    saved = plan.checkpoint["policies"][name]["guide"] if plan.checkpoint else {}
    if saved.get("spent", 0) >= 1 or not (demos or teacher or trainer.lacks_critic):
        return
    trainer.guide = guide = Guide(trainer.algorithm, trainer.feed, config, saved)
    if not (demos or teacher):
        log.info("the warm start has no critic yet, so the run keeps near to it while one is learned")
        guide.adviser = Adviser(trainer.policy_copy(), policy)
        return
    shown = [demonstrations.read(Path(demos))] if demos else []
    if imports.is_plain_name(teacher):
        guide.adviser = Adviser(_saved_teacher(Path(teacher), policy), policy)
        shown.append(_played(as_function(_saved_teacher(Path(teacher), policy)), config))
    elif teacher is not None:
        shown.append(_played(teacher, config))
        if Script(teacher, "teacher").has_memory:
            log.info("the teacher follows one episode at a time, so it is cloned, and not asked about other states")
    column, lacking = as_column(chain(*shown), policy, config, f"--demos {demos}" if demos else "--teacher")
    episodes = int((column.terminated | column.truncated).sum())
    log.info(f"the teacher's {episodes:,} episodes have a mean return of {number(column.reward.sum() / episodes)}")
    if lacking and isinstance(trainer.feed, ReplayFeed):
        log.info(f"they lack {lacking}, so they are imitated and not replayed")
    guide.show(column, clones=not plan.checkpoint, replays=not lacking)


def as_function(policy: Policy, deterministic: bool | None = None) -> Callable[..., object]:
    """Returns a function that plays a policy in one env, as a script does."""
    state: State | None = None

    def policy_of_a_run(observation: object, action_mask: object, episode_start: bool, reward: float) -> object:
        nonlocal state
        masks = None if policy.spaces.mask == "observation" else action_mask
        action, state = policy.predict(observation, state, episode_start, deterministic, masks, reward=reward)
        return action

    return policy_of_a_run


def _saved_teacher(run: Path, pupil: Policy) -> Policy:
    if not run.exists():
        raise UsageError(f"--teacher: there is no run at {run}. Name a function as module:name or path/file.py:name.")
    teacher = saved_policy(checkpoints.chosen(run)[1]).eval()
    if not teacher.spaces.plays_like(pupil.spaces):
        raise UsageError(f"the teacher {run} was trained on {teacher.spaces}, but the env has {pupil.spaces}.")
    if _inputs(teacher) - _inputs(pupil):
        raise UsageError(
            f"the teacher {run} reads its observations in another form than this run. Give the same --transforms, "
            "--core-sees, --ignore-keys and --max-entities, or record it for --demos."
        )
    return teacher


def _inputs(policy: Policy) -> set[object]:
    config = policy.blueprint.config
    masks = ((leaf.key, leaf.shape) for leaf in policy.mask_leaves)
    return {
        *((leaf.key, leaf.shape) for leaf in policy.leaves),
        *masks,
        str((config.transforms, config.frozen_encoder)),
    }


def _played(teacher: object, config: Config) -> Iterator[Demonstration]:
    """Yields a teacher's episodes, up to a small part of the budget. They are not counted among the run's steps."""
    left = min(max(math.ceil(_SHOWN * config.run.steps), _SHOWN_STEPS[0]), _SHOWN_STEPS[1])
    log.info(f"the teacher plays {left:,} steps")
    with scripted.opened(teacher, config, "teacher") as (env, script):
        for seed in count(ActorIdentity(incarnation=_SEEDS).first_seed(config)):
            moments = list(env.play(script, Scenario(seed, None), left))
            yield Demonstration.of(moments, env.spaces, seed)
            if (left := left - len(moments) + 1) <= 0:
                return
