"""Tells games such as chess, in which one best move suffices, from those such as poker, which may need a mix."""

import numpy as np

from actorlearner.actor.games.arena import opened_games
from actorlearner.actor.games.players import Agent, ObservationRows, Player
from actorlearner.config.schema import Config
from actorlearner.data.spaces import Spaces
from actorlearner.data.spaces.observations import MASK
from actorlearner.envs.adapters.step_arrays import split_rows
from actorlearner.envs.games.adapters import Event, Status
from actorlearner.policy.runner import Arrays

_TRIALS = 12  # of one move each


def is_played_openly(config: Config, spaces: Spaces, offered: dict[str, int]) -> bool:
    """Says whether agents take turns, from a start that is always the same, and the second sees what the first did."""
    rng = np.random.default_rng(0)
    actions = spaces.actions
    starts = set[bytes]()
    moves = set[tuple[bytes, bytes]]()  # each first move, and what was then seen
    with opened_games(config.env, config.game.tuple_agents, 1, offered) as (game,):
        for seed in range(_TRIALS):
            if not (first := _only_mover(game.reset(seed))):
                return False
            starts.add(_as_bytes(seen := _seen(first, spaces)))
            drawn = actions.random(1, seen.get(MASK), rng)
            action = split_rows(actions.space, actions.for_env(drawn), 1)[0]
            if not (second := _only_mover(game.step({first.agent: action}))):
                return False
            moves.add((_as_bytes(drawn), _as_bytes(_seen(second, spaces))))
    made, shown = map(set, zip(*moves, strict=True))
    return len(starts) == 1 < len(moves) == len(made) == len(shown)


def _only_mover(events: list[Event]) -> Event | None:
    movers = [event for event in events if event.status is Status.MOVES]
    return movers[0] if len(movers) == 1 else None


def _seen(event: Event, spaces: Spaces) -> Arrays:
    rows = ObservationRows(spaces, 1)
    rows.add(Agent(event.agent, 0, Player()), event)
    return rows.take()[1]


def _as_bytes(arrays: Arrays) -> bytes:
    return b"".join(array.tobytes() for array in arrays.values())
