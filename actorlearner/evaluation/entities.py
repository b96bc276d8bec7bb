"""Lets policies be scored on sequences that are longer than training had room for."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from actorlearner.config.schema import Config
from actorlearner.errors import RunFailed
from actorlearner.evaluation.matches import Contest
from actorlearner.evaluation.score import Score
from actorlearner.policy.policy import Policy

# An env in a worker process sends its fault as text.
_TOO_MANY = re.compile(r"has (\d+) entities, but --max-entities is")


def with_room(play: Callable[[Policy | Contest, Config], Score], player: Policy | Contest, config: Config) -> Score:
    """Plays, and starts again with twice the room that was missed for as long as a sequence does not fit.

    The seeds are the same each time, so the score is what it would have been with enough room from the start.
    """
    while True:
        try:
            return play(player, config)
        except RunFailed as fault:
            if not (found := _TOO_MANY.search(str(fault))):
                raise
        most = 2 * int(found[1])
        config = replace(config, env=replace(config.env, max_entities=most))
        if isinstance(player, Policy):
            player = player.padded_to(most)
            continue
        against = player.against and replace(player.against, policies=_padded(player.against.policies or {}, most))
        player = Contest(_padded(player.policies, most), against)


def _padded(policies: Mapping[str, Policy], most: int) -> dict[str, Policy]:
    return {name: policy.padded_to(most) for name, policy in policies.items()}
