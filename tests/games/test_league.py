"""The league's ratings, choices and size, and the way of its past selves to actors."""

import numpy as np
import pytest

from actorlearner.config.schema import GameConfig
from actorlearner.runs import checkpoints
from actorlearner.runs.league import League
from tests.commands import until
from tests.transport.test_queuer import bench  # noqa: F401


def league_of(*names, saved=None, **options):
    league = League(GameConfig(self_play=True, **options), {"random": None}, saved)
    for number, name in enumerate(names):
        league.add(name, {"main": {"weights": np.full(3, number, np.uint8)}})
    return league


@pytest.mark.parametrize(("outcomes", "elo"), [([1, 1, -1, 1], 191), ([1, -1], 0), ([0, -1], -191)])
def test_the_rating_settles_where_elos_scale_puts_a_share_of_the_points(outcomes, elo):
    league = league_of("past")
    for _ in range(400):
        league.record([("past", outcome, False) for outcome in outcomes])
    assert league.rating == pytest.approx(elo, abs=12)


def test_hard_opponents_are_met_most_and_tests_count_for_nothing_else():
    league = league_of("easy", "even", "hard", league_share=0.6)
    league.record([("easy", 1, False), ("even", 0, False), ("hard", -1, False)] * 100)
    rating = league.rating
    league.record([("random", outcome, True) for outcome in (1, 1, 0, -1)] + [("gone", 1, False)])
    chances = {name: told["chance"] for name, told in league.opponents().items()}
    assert chances["random"] == 0 < 5 * chances["easy"] < chances["even"] < chances["hard"] / 2
    assert sum(chances.values()) == pytest.approx(0.6)
    rates = {"league/win_rate/random": 0.5, "league/draw_rate/random": 0.25, "league/loss_rate/random": 0.25}
    assert league.figures() == {"league/rating": rating, "league/size": 3, **rates}


def test_a_full_league_drops_the_easiest_but_never_the_newest(tmp_path):
    league = league_of("hard", "easy", league_size=2)
    league.record([("easy", 0, False), ("hard", -1, False), ("random", 1, True)] * 10)
    league.add("new", {"main": {"weights": np.full(3, 7, np.uint8)}})
    league.record([("new", 1, False)] * 10)
    assert list(league.past) == ["hard", "new"]
    checkpoints.write(tmp_path / "saved.pt", {"options": {}, "run": {}, "policies": {}, "league": league.state_dict()})
    saved = checkpoints.read(tmp_path / "saved.pt")["league"]
    again = league_of(saved=saved, league_size=2)
    np.testing.assert_equal(again.opponents(), league.opponents())
    assert again.figures() == league.figures()
    assert list(league_of(saved=saved, league_size=1).past) == ["new"]


def test_a_past_self_travels_to_each_actor_once(bench):  # noqa: F811
    bench, league = bench(credits=1), league_of()
    link, sent = bench.join(), []
    take = link._take

    def note(message):
        sent.extend(name for name, told in (message or {}).get("opponents", {}).items() if told.get("policies"))
        take(message)

    link._take = note
    for version in range(1, 13):
        if version % 4 == 1:
            league.add(f"past {version}", {"main": {"weights": np.full(3, version, np.uint8)}})
        bench.credit(link)
        bench.send(link)
        until(lambda: bench.queuer.get(0.1))
        bench.queuer.publish(version, lambda version=version: f"weights {version}", (), league.opponents())
    bench.queuer.get(0.1)
    late = bench.join()
    bench.credit(late)
    assert sent == ["past 1", "past 5", "past 9"]
    np.testing.assert_equal(late.opponents, league.opponents())
    np.testing.assert_equal(link.opponents, league.opponents())
