"""Expands the short ways in which an algorithm's class may declare itself, so that nothing else reads them.

`defaults` is a dict of defaults over its parent's, or the name of the built-in algorithm whose defaults it takes.
`replays = True` stands for DQN's feed, head and ways of exploring.
"""

import logging
from collections.abc import Mapping
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from actorlearner.feeds.queue import QueueFeed
from actorlearner.feeds.replay import ReplayFeed

log = logging.getLogger(__name__)


def expand(kind: Any) -> None:
    declared = vars(kind)
    if "replays" in declared:
        kind.feed, kind.head = (ReplayFeed, "epsilon_greedy") if kind.replays else (QueueFeed, None)
        if kind.replays:
            _explore_as_dqn(kind)
    if "defaults" in declared:
        _add_defaults(kind, declared["defaults"])
    if kind.is_built_in():  # released subclasses may read these
        kind.defaults, kind.replays = kind.__name__.lower(), issubclass(kind.feed, ReplayFeed)


def _add_defaults(kind: Any, defaults: str | Mapping[str, Any]) -> None:
    inherited = kind.default_options.__func__

    def default_options(cls: type, task: Any) -> dict[str, Any]:
        if isinstance(defaults, Mapping):
            return inherited(cls, task) | dict(defaults)
        if named := import_module(f"{__package__}.registry").BUILT_IN.get(defaults):
            return {name: x for name, x in named.default_options(task).items() if name != "distribution"}
        return inherited(cls, task)

    if isinstance(defaults, str) and not find_spec(f"{__package__}.{defaults.replace('.', '_')}"):
        log.warning(f"{kind.__name__}.defaults is {defaults!r}, which is no built-in algorithm, so it has no effect")
    kind.default_options = classmethod(default_options)


def _explore_as_dqn(kind: Any) -> None:
    dqn, construct = import_module(f"{__package__}.dqn"), kind.__init__

    @wraps(construct)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        dqn.spread_epsilons(self.policy, self.config)

    kind.__init__ = __init__
    if "Options" not in vars(kind):
        kind.Options = dqn.DQN.Options
