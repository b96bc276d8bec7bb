"""Writes a player's episodes as a Minari dataset."""

import logging
import re
import statistics
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from actorlearner.config import imports, scenarios
from actorlearner.envs import demonstrations
from actorlearner.envs.demonstrations import Demonstration
from actorlearner.envs.stalls import exit_as_failure
from actorlearner.errors import UsageError, explain_os_error
from actorlearner.launch.guidance import as_function
from actorlearner.processes import hardware
from actorlearner.runs import files
from actorlearner.runs.console import number
from actorlearner.runs.evaluation import scripted
from actorlearner.runs.evaluation.score import Tally
from actorlearner.runs.evaluation.scoring import scenarios_of
from actorlearner.tools.players import Player, config_for

log = logging.getLogger(__name__)
_SEEDS = 2**31 + 65  # so that a policy is not tested on the episodes that it was shown


def write_episodes(player: Player, path: Path, options: Mapping[str, Any]) -> Path:
    """Returns the path of the dataset, which appears only once it is whole."""
    imports.require_extra("demos", "record", "minari", "h5py")
    if player.seeds or len(player.policies) > 1:
        raise UsageError("record takes one policy. Name one seed's run.")
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise UsageError(f"{path} exists. Name a new folder for the dataset.")
    listed = options.get("eval_scenarios") or scenarios.parse(options["eval_episodes"])
    config = config_for(player.policy, {**options, "eval_scenarios": listed})
    reference = as_function(player.policy, not config.evaluation.eval_stochastic) if player.policy else player.script
    returns: list[float] = []
    tally = Tally(len(listed), None, None)
    with explain_os_error(f"write to {path.parent}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = tempfile.TemporaryDirectory(prefix=files.UNFINISHED, dir=path.parent)
    with (
        draft as folder,
        hardware.computing(1),
        exit_as_failure(imports.name_of(config.env.env)),
        scripted.opened(reference, config, "function") as (env, script),
    ):

        def episodes() -> Iterator[Demonstration]:
            for scenario in scenarios_of(config, _SEEDS):
                played = env.play(script, scenario, config.evaluation.eval_max_episode_steps)
                episode = Demonstration.of([each for each in played if tally.goes_on()], env.spaces, scenario.seed)
                returns.append(float(episode.rewards.sum()))
                tally.wanted -= 1
                yield episode

        (whole := Path(folder, "dataset")).mkdir()
        name = re.sub(r"[^\w-]+", "-", path.name)
        name += "" if re.search(r"-v\d+$", name) else "-v0"
        demonstrations.write(whole, episodes(), env.spaces, name, imports.short_name(reference))
        whole.replace(path)
    log.info(f"wrote {path}: {len(returns):,} episodes, with a mean return of {number(statistics.fmean(returns))}")
    return path
