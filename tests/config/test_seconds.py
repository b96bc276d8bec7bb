import pytest

from actorlearner import UsageError
from actorlearner.cli import COMMANDS
from actorlearner.cli.flags import Parser
from actorlearner.config import loading
from actorlearner.config.schema import OPTIONS

TIMES = {90: 90, 1e-5: 1e-5, "90": 90, "90s": 90, "5m": 300, "1.5 min": 90, "2H": 7200, "1k": 1000, "1e3": 1000}
IN_SECONDS = [name for name, entry in OPTIONS.items() if "seconds" in entry.help.lower().split()[:5]]


@pytest.mark.parametrize("name", IN_SECONDS)
def test_every_option_in_seconds_takes_units(name):
    assert {text: loading.gather(None, {name: text})[name] for text in TIMES} == TIMES


@pytest.mark.parametrize(("line", "name"), [("actor --connect x --give-up", "give_up"), ("tune --seconds", "seconds")])
def test_the_commands_own_flags_take_units(line, name):
    command, *words = line.split()
    COMMANDS[command].configure(parser := Parser())
    assert {text: getattr(parser.parse_args([*words, str(text)]), name) for text in TIMES} == TIMES
    with pytest.raises(UsageError, match="above 0"):
        parser.parse_args([*words, "0s"])


@pytest.mark.parametrize("text", ["500ms", "1h30m", "1:30", "soon", "1,5m", "-5m", "m", True, float("nan")])
def test_an_unclear_time_is_refused(text):
    with pytest.raises(UsageError, match="max_seconds"):
        loading.gather(None, {"max_seconds": text})


def test_a_capital_m_is_a_million_and_says_so(messages):
    assert loading.gather(None, {"actor_timeout": "5M", "steps": "5m"}) == {"actor_timeout": 5e6, "steps": 5_000_000}
    assert messages == ["5M is taken for 5,000,000 seconds. For minutes, write 5m."]
