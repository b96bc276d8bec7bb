"""Searches for the settings that learn best, with Optuna."""

from collections.abc import Collection, Mapping
from contextlib import closing
from typing import Any

from actorlearner.config import imports
from actorlearner.errors import UsageError
from actorlearner.launch.local.signals import Signals
from actorlearner.launch.request import Result, complete
from actorlearner.launch.resolve import anchored
from actorlearner.launch.studies.folder import StudyFolder, saved_marks
from actorlearner.launch.studies.pool import layout
from actorlearner.runs.console import print_messages

_MOST_AT_ONCE = 8  # since each trial is chosen by those that have ended


def run_search(
    options: Mapping[str, Any], pinned: Collection[str], trials: int | None, vary: Mapping[str, object] | None
) -> Result:
    """Runs a search, or goes on with the one in `run_dir`. Without `vary`, the `pinned` options keep their values."""
    print_messages(options.get("quiet", False))
    imports.require_extra("search", "a search", "optuna", "jinja2", "matplotlib")
    from actorlearner.tools.search import ranges
    from actorlearner.tools.search.searching import Search

    given = anchored(complete(options))
    marks = saved_marks(given)
    trials = trials or marks.get("trials")
    if given.get("seeds"):
        raise UsageError("a search chooses its own seeds: drop --seeds.")
    if not (trials or given.get("max_seconds")):
        raise UsageError("a search needs a budget in all: give --max-seconds, such as 10m, or --trials.")
    config, shared, room = layout({name: x for name, x in given.items() if name != "max_seconds"}, _MOST_AT_ONCE)
    texts = ranges.as_texts(vary) if vary else marks.get("vary") or ranges.declared(config, pinned)
    varied = ranges.parse(texts, config)
    with closing(StudyFolder(given, "search")) as home, Signals() as signals:
        if marks.get("vary", texts) != texts:
            raise UsageError(f"the runs in {home.path} had another vary. Choose another --run-dir.")
        home.save(vary=texts, trials=trials, actors=shared.get("actors"))
        with closing(Search(home, given, config, varied, shared, room, signals)) as search:
            search.run()
        summary = search.conclude() | ({"signal": signals.received} if signals.received else {})
        home.write("summary.json", summary)
    return Result(home.path, summary)
