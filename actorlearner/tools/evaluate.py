"""Scores runs, policies and functions."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from types import MappingProxyType
from typing import Any

from actorlearner.config import imports, scenarios
from actorlearner.config.schema import Config
from actorlearner.envs.scripts import RANDOM
from actorlearner.envs.stalls import exit_as_failure
from actorlearner.errors import UsageError
from actorlearner.launch.opponents import to_evaluate
from actorlearner.launch.policies import saved_policies
from actorlearner.processes import hardware
from actorlearner.runs import checkpoints
from actorlearner.runs.checkpoints import Checkpoint
from actorlearner.runs.evaluation import screens, scripted
from actorlearner.runs.evaluation.score import Score
from actorlearner.runs.evaluation.scoring import Contest, capped_if_endless, evaluate
from actorlearner.runs.evaluation.watching import watch
from actorlearner.runs.seeds import seed_runs
from actorlearner.tools.players import Player, config_for, player_of

log = logging.getLogger(__name__)


def players_in(name: str, best: bool | None, every: bool) -> Iterator[tuple[str, int, Player]]:
    """Yields the player that a command names, or one for `every` checkpoint, each with its name and its step."""
    path = Path(name).expanduser()
    if not every and (name == RANDOM or not imports.is_plain_name(name) or seed_runs(path)):
        yield name, 0, player_of(name, best)
        return
    for file, checkpoint in _checkpoints_of(path, best, every):
        yield str(file), checkpoint["run"]["env_steps"], Player(policies=saved_policies(checkpoint))


def _checkpoints_of(run: Path, best: bool | None, every: bool) -> Iterator[tuple[Path, Checkpoint]]:
    """Yields the checkpoint that `checkpoints.chosen` gives with its path, or `every` one that can be read."""
    if every and run.is_file():
        raise UsageError(f"{run} is one checkpoint. Drop --all, or name its run folder.")
    chosen = checkpoints.chosen(run, False if every else best)
    for step, path in checkpoints.listed(run).items() if every else ():
        if step < chosen[1]["run"]["env_steps"]:
            try:
                yield path, checkpoints.read(path)
            except UsageError as error:  # damaged, or just deleted by a run that is still going
                log.warning(f"{error} It is left out.")
    yield chosen


def score_of(
    player: Player,
    options: Mapping[str, Any],
    video: Path | None = None,
    window: str | None = None,
    against: object = None,
    common: Mapping[str, object] = MappingProxyType({}),
) -> Score:
    """Plays with `options` as changes to the run's, and `common` ones in place of them. All scoring comes here.

    `window` is the title of one to play in.
    """
    if (video or window) and not player.policies:
        raise UsageError("--video and --render show the policy of one run.")
    if against is not None and not player.policy:
        raise UsageError("--against is the opponent of a run in a game, and a function plays only an env of its own.")
    if not player.policies and not options.get("eval_scenarios"):
        options = {**options, "eval_scenarios": scenarios.parse(options["eval_episodes"])}
    if player.seeds:
        seeds = player.seeds.items()
        return Score.over_seeds({seed: score_of(each, options, None, None, against, common) for seed, each in seeds})
    config = config_for(player.policy, {**player.own_options, **options, **common})
    config = Config.of({**config.options(), **common})
    with hardware.computing(1), exit_as_failure(imports.name_of(config.env.env)):
        if player.policy:
            has_cap = "eval_max_episode_steps" in {*options, *common}
            may_be_endless = not (player.policy.record.saw_episodes_end or has_cap)
            score = _play(to_evaluate(player.policies, config.game, against), config, may_be_endless, video, window)
        else:
            score = scripted.evaluate(player.script, config)
    if video:
        log.info(f"wrote {video}")
    if score.capped:
        log.warning(
            f"{score.capped} of {len(score.returns)} episodes were capped at {max(score.lengths):,} steps "
            "(--max-episode-steps), and count with their return so far"
        )
    return score


def is_endless(player: Player, config: Config, against: object) -> bool:
    """Says whether a run's episodes have never been seen to end, and a trial episode does not either."""
    policies = next(iter(player.seeds.values()), player).policies
    if all(policy.record.saw_episodes_end for policy in policies.values()):
        return False
    with hardware.computing(1), exit_as_failure(imports.name_of(config.env.env)):
        return capped_if_endless(to_evaluate(policies, config.game, against), config) is not config


def _play(contest: Contest, config: Config, may_be_endless: bool, video: Path | None, window: str | None) -> Score:
    config = capped_if_endless(contest, config) if may_be_endless else config
    with ExitStack() as stack:
        shown = [stack.enter_context(screens.video(video.expanduser()))] if video else []
        shown += [stack.enter_context(screens.window(window))] if window else []
        return watch(contest, config, shown, live=not video) if shown else evaluate(contest, config)
