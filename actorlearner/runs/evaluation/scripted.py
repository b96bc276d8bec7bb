"""Scores a function of the user's, or random play."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from actorlearner.config.schema import Config
from actorlearner.envs.adapters.infos import numbers_in
from actorlearner.envs.identity import ActorIdentity
from actorlearner.envs.make import IsAGame
from actorlearner.envs.scripts import RANDOM, Script, random_play
from actorlearner.envs.single import Moment, SingleEnv
from actorlearner.envs.tensor.interfaces import on_host
from actorlearner.errors import UsageError
from actorlearner.runs.evaluation.score import Episode, Score, Tally
from actorlearner.runs.evaluation.scoring import TEST, conditions_of, scenarios_of


@contextmanager
def opened(reference: object, config: Config, role: str) -> Iterator[tuple[SingleEnv, Script]]:
    """Gives an env, and the function or the random play that a reference names."""
    identity = ActorIdentity(incarnation=TEST, evaluates=True)
    script = None if reference == RANDOM else Script(reference, role)
    try:
        env = SingleEnv(on_host(config.env), seed := identity.first_seed(config), identity.offered(config))
    except IsAGame:
        raise UsageError("a function plays only an env with one agent. In a game, it can be --against a run.") from None
    with closing(env):
        yield env, script or Script(random_play(env.spaces.actions, seed), role)


def evaluate(reference: object, config: Config) -> Score:
    """Plays the scenarios of `config.evaluation`."""
    scenarios = scenarios_of(config, TEST)
    tally = Tally(len(scenarios), None, None)
    with opened(reference, config, "function") as (env, script):
        for place, scenario in enumerate(scenarios):
            moments = env.play(script, scenario, config.evaluation.eval_max_episode_steps)
            tally.episodes.append(_episode(place, moments, tally))
    return replace(tally.score(), conditions=conditions_of(config, TEST))


def _episode(place: int, moments: Iterator[Moment], tally: Tally) -> Episode:
    last = next(moments)
    total, length, sums = 0.0, 0, Counter[str]()
    for last in moments:
        total += last.reward
        length += 1
        sums.update({f"{key}/sum": x for key, x in numbers_in(last.info, "info/").items() if not math.isnan(x)})
        tally.goes_on()
    tally.steps += length
    return Episode((place, 0), total, length, last.capped, numbers_in(last.info, "info/") | sums)
