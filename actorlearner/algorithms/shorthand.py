"""Expands the short ways in which an algorithm's class may declare itself, so that nothing else reads them.

`defaults` is a dict of defaults over its parent's, or the name of the built-in algorithm whose defaults it takes.
`replays = True` stands for DQN's feed and head.
"""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from actorlearner.feeds.queue import QueueFeed
from actorlearner.feeds.replay import ReplayFeed


def expand(kind: Any) -> None:
    declared = vars(kind)
    if "replays" in declared:
        kind.feed, kind.head = (ReplayFeed, "epsilon_greedy") if kind.replays else (QueueFeed, None)
    if kind.is_built_in():
        kind.defaults, kind.replays = kind.__name__.lower(), kind.feed is ReplayFeed
    elif "defaults" in declared:
        defaults, inherited = declared["defaults"], kind.default_options.__func__

        def default_options(cls: type, task: Any) -> dict[str, Any]:
            if isinstance(defaults, Mapping):
                return inherited(cls, task) | dict(defaults)
            named = import_module(f"{__package__}.registry").BUILT_IN.get(defaults)
            return named.default_options(task) if named else inherited(cls, task)

        kind.default_options = classmethod(default_options)
