"""Finds out, at a run's end, whether its policy plays better by sampling, and how an earlier one compares.

Training returns only say which episodes are worth playing. What is decided rests on like episodes of both sides.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from actorlearner.actor.games.arena import opened_games
from actorlearner.actor.games.players import Agent, ObservationRows, Player
from actorlearner.config.schema import Config
from actorlearner.data.spaces import Spaces
from actorlearner.data.spaces.observations import MASK
from actorlearner.envs.adapters.step_arrays import split_rows
from actorlearner.envs.games import Event, Status
from actorlearner.learner.estimate import Estimate
from actorlearner.policy.runner import Arrays
from actorlearner.runs.evaluation.score import Score

BUDGET = 1 / 20  # of the run's steps
_FEWEST = 8  # episodes of one contender, where the budget allows
_MOST = 200
_MOST_MATCHES = 1000
_ENDLESS_STEPS = 1000
_LEAST_MATCHES = 10
_LEAST_STEPS = 50  # for which it is worth making envs
Contender = Literal["last", "best", "untrained"]
_TRIALS = 12  # of one move each


@dataclass(frozen=True)
class Evidence:
    """Holds what the run knows before the play-off."""

    steps: int  # that the play-off may take
    longest: int  # the steps of the longest recent episode, or 0 if none has ended
    typical: float
    deviation: float | None  # of the recent returns
    gain: float  # since the run's start
    last: float | None  # what the last policy made in training, if that was on the env of the play-off
    peak: Estimate | None  # likewise for the best policy, if that is an earlier one
    fall: float  # how far the judge has seen the last policy fall below the best, or 0
    margin: float  # the least lead that matters
    self_play: bool
    # Whether the returns may have risen only because the first episodes explored with other noise.
    doubts_start: bool = False
    is_open: bool = False  # whether a game of self-play hides nothing, so that it needs no mixed strategy


class Layout(NamedTuple):
    episodes: int
    max_episode_steps: int
    steps: int  # that one contender may take


class Way(NamedTuple):
    """Says whether a policy plays better by sampling, and what it makes when it plays so."""

    samples: bool
    score: Estimate


class Finding(NamedTuple):
    last: Way
    best: Way | None  # if the last policy seemed to have fallen
    means: dict[str, float]  # of the last policy's episodes, by "likeliest" and "sampled"
    untrained: Estimate | None  # what a new policy makes by sampling, if the run's start was in doubt
    steps: int


def layout_for(known: Evidence, envs: int) -> Layout | None:
    """Returns what each contender plays, or None if the budget is too small to tell anything."""
    if known.steps < _LEAST_STEPS:
        return None
    for contenders in (4 if known.fall else 3, 2):
        if (steps := known.steps // contenders) >= (known.longest or 2 * _ENDLESS_STEPS):
            break
    if not known.longest:
        episodes = min(max(steps // _ENDLESS_STEPS, 4), _FEWEST)
        return (
            Layout(episodes, min(steps // episodes, _ENDLESS_STEPS), steps)
            if steps >= _LEAST_STEPS * episodes
            else None
        )
    episodes = max(1, min(_wanted_episodes(known), steps // known.longest))
    episodes -= episodes % envs if episodes > envs else 0
    if steps < known.typical or (known.self_play and episodes < _LEAST_MATCHES):
        return None
    # A policy that goes round in a loop is cut off, and keeps its return so far.
    return Layout(episodes, min(steps // episodes, max(4 * known.longest, 100)), steps)


def _wanted_episodes(known: Evidence) -> int:
    """Returns enough episodes to know a mean to a twentieth of what the run has gained."""
    if known.self_play:
        return _MOST_MATCHES
    if not known.deviation:
        return _FEWEST
    return math.ceil(max(_FEWEST, min((20 * known.deviation / max(known.gain, known.deviation / 9)) ** 2, _MOST)))


class PlayOff:
    """`play(contender, samples, layout)` scores a policy by its likeliest actions or by sampling."""

    def __init__(self, known: Evidence, layout: Layout, play: Callable[[Contender, bool, Layout], Score]) -> None:
        self._known = known
        self._layout = layout
        self._play = play
        self._steps = 0
        self._means: dict[str, float] = {}

    def decide(self) -> Finding | None:
        known = self._known
        if not (last := self._better_way("last", known.last)):
            return None
        # The training return trails the policy, so a late fall shows only here.
        suspect = known.fall or (known.peak and known.peak.beats(last.score, 3, known.margin))
        best = self._better_way("best", known.peak and known.peak.mean) if suspect else None
        untrained = self._untrained() if known.doubts_start else None
        return Finding(last, best, self._means, untrained, self._steps)

    def _better_way(self, contender: Contender, in_training: float | None) -> Way | None:
        """Plays the likeliest actions and then, unless they do as well as training did, sampled ones."""
        known = self._known
        if not (played := self._score(contender, samples=False)):
            return None
        likeliest = Way(False, Estimate.of(played.returns, known.deviation))
        if known.self_play:
            suffices = _cannot_be_exploited(played)
        else:
            suffices = in_training is not None and not played.capped
            suffices = suffices and likeliest.score.mean >= (in_training or 0.0) - known.gain / 50
        if suffices or not (drawn := self._score(contender, samples=True)):
            return likeliest
        sampled = Way(True, Estimate.of(drawn.returns, known.deviation))
        if known.self_play and not known.is_open:
            # Against a mixed strategy each of its actions does equally well, but an opponent who knows which one is
            # coming can punish it. So the mix stays, unless it plainly holds blunders.
            blunders = likeliest.score.beats(sampled.score, 2, 0.15 * float(np.std(drawn.returns)))
            return likeliest if blunders else sampled
        return sampled if sampled.score.beats(likeliest.score, 2, known.gain / 50) else likeliest

    def _untrained(self) -> Estimate | None:
        """Scores a new policy with the steps that are left. It matters only if its episodes are like the last one's."""
        left = self._known.steps - self._steps
        episodes = min(_wanted_episodes(self._known), int(left / self._known.typical))
        if not episodes:
            return None
        score = self._play("untrained", True, Layout(episodes, 2 * self._known.longest, left))
        self._steps += score.steps
        return Estimate.of(score.returns) if score.returns and 10 * score.capped < len(score.returns) else None

    def _score(self, contender: Contender, samples: bool) -> Score | None:
        if self._steps + self._layout.steps > self._known.steps:
            return None
        score = self._play(contender, samples, self._layout)
        self._steps += score.steps
        if score.mean_return is None:
            return None
        if contender == "last":
            self._means["sampled" if samples else "likeliest"] = score.mean_return
        return score


def _cannot_be_exploited(score: Score) -> bool:
    """Says whether a policy is all but sure of an even result over the sides, as in a solved game of open moves."""
    return sum(sorted(outcomes)[len(outcomes) // 20] for outcomes in score.outcomes.values()) >= 0


def is_played_openly(config: Config, spaces: Spaces, offered: dict[str, int]) -> bool:
    """Says whether agents take turns, from a start that is always the same, and the second sees what the first did.

    In such a game, as in chess, one best move suffices. Others, such as poker, may need a mix.
    """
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
