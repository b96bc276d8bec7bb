"""Plays several players on the same episodes, and says whether their differences are more than chance."""

import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from actorlearner.actor.games.opponents import fixed_opponents
from actorlearner.config import imports, scenarios
from actorlearner.config.plain_data import plain
from actorlearner.config.schema import EnvConfig, options_of
from actorlearner.errors import RunFailed, UsageError, suggestion
from actorlearner.runs.conditions import Conditions
from actorlearner.runs.console import columns, number
from actorlearner.runs.evaluation import intervals, scoring
from actorlearner.runs.evaluation.intervals import Mean
from actorlearner.runs.evaluation.score import Score
from actorlearner.tools.evaluate import is_endless, score_of
from actorlearner.tools.players import Player, config_for

log = logging.getLogger(__name__)


class Measure(NamedTuple):
    """Names a figure that each episode has: its return, or the sum or the `last` value of a key of the info."""

    key: str | None = None
    last: bool = False

    def __str__(self) -> str:
        return "return" if self.key is None else f"{self.key}, {'last' if self.last else 'summed'}"


@dataclass(frozen=True, repr=False)
class Comparison:
    """Holds each player's score, by name. The first is the baseline of the table and the page."""

    scores: dict[str, Score]
    env: str

    def difference(self, name: str, baseline: str, key: str | None = None, *, last: bool = False) -> Mean:
        """Returns by how much one lies above the other, episode by episode.

        That is in the return, or in the sum or the `last` value of a `key` of the info. For a folder of seeds, the
        interval covers the luck of the seeds too.
        """
        for each in (name, baseline):
            if each not in self.scores:
                raise UsageError(f"{each!r} was not compared.{suggestion(str(each), self.scores)}")
        keys = {key for score in self.scores.values() for key in (score.last_info if last else score.info)}
        if key is not None and key not in keys:
            raise UsageError(f"the info has no number {key!r}.{suggestion(key, keys)}")
        first, second = (self.scores[each].table(key, last) for each in (name, baseline))
        known = np.isfinite(first).all(0) & np.isfinite(second).all(0)
        if not known.any():
            return Mean(np.nan, None)
        first, second = first[:, known], second[:, known]
        return intervals.of_difference(first, second).beyond_rounding(np.abs(first).mean())

    def measures(self) -> list[Measure]:
        """Lists the return and the info's figures. A last value that is the same as the sum is left out."""
        scores = self.scores.values()
        found = [Measure()]
        for key in dict.fromkeys(key for score in scores for key in (*score.info, *score.last_info)):
            found += [Measure(key)] * any(key in score.info for score in scores)
            lasts = [score.table(key, True) for score in scores]
            repeats = all(np.array_equal(np.nan_to_num(x), y.table(key)) for x, y in zip(lasts, scores, strict=True))
            found += [Measure(key, True)] * (not repeats and all(np.isfinite(each).any() for each in lasts))
        return found

    def rows(self, measure: Measure) -> Iterator[tuple[str, ...]]:
        """Yields each player's name, its mean, and its difference from the baseline with an interval and in words."""
        baseline = next(iter(self.scores))
        for name, score in self.scores.items():
            mean = number(float(np.ma.masked_invalid(score.table(*measure)).mean()))
            if name == baseline:
                yield name, mean, "", "", ""
                continue
            gain = self.difference(name, baseline, measure.key, last=measure.last)
            up, down = ("better", "worse") if measure.key is None else ("higher", "lower")
            words = f"clearly {up if gain.mean > 0 else down}" if gain.is_clear else "no clear difference"
            words = "the same" if gain.interval == [0, 0] else words
            yield name, mean, "+" * (gain.mean > 0) + number(gain.mean), gain.span, words

    @property
    def headings(self) -> tuple[str, ...]:
        return "mean", f"against {next(iter(self.scores))}", "95% interval", ""

    @property
    def title(self) -> str:
        count = len(next(iter(self.scores.values())).returns)
        seeds = "".join(f"; {name} is the mean of {len(x.seeds)} seeds" for name, x in self.scores.items() if x.seeds)
        return f"The same {count} episode{'s' * (count > 1)} of {self.env}{seeds}"

    def write(self, path: str | Path) -> Path:
        """Writes an .html page with the table and a picture of the episodes' differences."""
        from actorlearner.tools.report import write_page

        return write_page(Path(path).expanduser(), "comparison", comparison=self)

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = []
        for measure in self.measures():
            rows += [(), (str(measure), *self.headings), *((f"  {name}", *rest) for name, *rest in self.rows(measure))]
        return f"{self.title}\n{columns(rows, '<>>><')}"


def compare(players: Mapping[str, Player], options: Mapping[str, Any], against: object = None) -> Comparison:
    """Plays all on the env of the first run among them, as `options` change it."""
    if len(players) < 2:
        raise UsageError("compare needs two or more to compare, such as a rule and a run. `random` is always at hand.")
    policies = {name: player.policy for name, player in players.items() if player.policy}
    configs = {name: config_for(policy, options) for name, policy in policies.items()}
    config = next(iter(configs.values()), None) or config_for(None, options)
    games = [own.game for own in configs.values() if own.game.has_opponents]
    if against is None and games:  # or each would meet its own
        against = next(iter(fixed_opponents(games[0]).values()))
    if "eval_max_episode_steps" not in options and any(is_endless(players[x], configs[x], against) for x in policies):
        config = scoring.capped(config)
    task = Conditions.of_training(plain(config.options()))
    for name, own in configs.items():
        if not Conditions.of_training(plain(own.options())).has_the_task_of(task):
            log.info(f"{name} comes from another task than {next(iter(configs))}, on whose env all are compared")
    # Each policy keeps its own room for entities, and the keys that it ignores.
    common = {name: getattr(config.env, name) for name in options_of(EnvConfig).keys() - config.env.room.keys()}
    common |= {"eval_max_episode_steps": config.evaluation.eval_max_episode_steps}
    common["eval_scenarios"] = options.get("eval_scenarios") or scenarios.parse(options["eval_episodes"])
    scores = {name: score_of(player, options, against=against, common=common) for name, player in players.items()}
    if not (places := set.intersection(*(set(score.places) for score in scores.values()))):
        raise RunFailed("there is no episode in which all have a finite return.")
    if (key := config.env.duration_key) and _pays_for_slowness(scores.values(), key):
        log.warning(f"episodes have equally many steps but unequal time, so slow play may earn more: see {key} too")
    return Comparison({name: score.on(places) for name, score in scores.items()}, imports.short_name(config.env.env))


def _pays_for_slowness(scores: Collection[Score], duration_key: str) -> bool:
    times = np.concatenate([score.table(duration_key).ravel() for score in scores])
    return len({length for score in scores for length in score.lengths}) == 1 and not np.allclose(times, times[0])
