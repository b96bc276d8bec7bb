"""Lays the user's changes over the options of a run that is resumed."""

import logging
from collections.abc import Mapping
from typing import Any

from actorlearner.algorithms import Algorithm, Task, registry
from actorlearner.config import imports, keywords, loading, secrets
from actorlearner.config.option import Option, default_values
from actorlearner.config.schema import OPTIONS, ActorConfig, RunConfig, flag, names_where, plain, section
from actorlearner.runs.checkpoints import Checkpoint

log = logging.getLogger(__name__)


def with_changes(checkpoint: Checkpoint, given: Mapping[str, object]) -> tuple[dict[str, object], dict[str, object]]:
    """Returns the saved options with the user's changes, each of which is logged or refused, and without them."""
    kind = registry.find(given["algo"])
    known = OPTIONS | registry.all_options(kind)
    # Options that have since been dropped, and those of one start, are left out.
    kept = {name: x for name, x in checkpoint["options"].items() if name in known and not known[name].one_start}
    saved = loading.parse_rest(loading.restore(kept), known)
    table = OPTIONS | registry.own_options(kind)
    given = _over_saved(given, saved)
    before = plain(default_values(table) | dict(saved))
    compared = table.keys() - {"run_dir", "resume_if_exists"}  # these only say which run it is
    changes = {name: value for name, value in plain(given).items() if name in compared and value != before[name]}
    has_buffer = any("buffer" in policy["feed"] for policy in checkpoint["policies"].values())
    loading.refuse(
        [
            f"{flag(name)} cannot change on resume: the run has {before[name]}, not {value}. "
            "Drop it, or start a new run."
            for name, value in sorted(changes.items())
            if not _may_change(table[name], before[name], value, has_buffer)
        ]
    )
    following = _following(kind, saved, {name: given[name] for name in changes})
    changes |= {name: value for name, value in following.items() if name in table and name not in given}
    options = dict(saved) | following | given
    old = section(ActorConfig, saved)
    new = section(ActorConfig, options)
    if new.lag != "free" and changes.keys() & {"actors", "lag"} and "batch_rollouts" not in given:
        each = max(1, old.batch_rollouts // max(1, old.actors))
        if (rollouts := each * max(1, new.actors)) != old.batch_rollouts:
            options["batch_rollouts"] = changes["batch_rollouts"] = rollouts
    for name, value in changes.items():
        log.info(f"{flag(name)} changes from {before[name]} to {value}")
    return options, saved


def _may_change(entry: Option, before: Any, after: object, has_buffer: bool) -> bool:
    if entry.name == "max_entities":  # a buffer can be padded, but not cut
        return not has_buffer or before <= after
    if not (entry.fixed or (entry.fixed_by_buffer and has_buffer)):
        return True
    return _moved(before, after) or secrets.comparable(before, entry.name) == secrets.comparable(after, entry.name)


def _following(kind: type[Algorithm], saved: Mapping[str, object], changed: Mapping[str, object]) -> dict[str, object]:
    """Returns the defaults that follow from the changed options, for those that the run has left at their default."""
    task = Task(steps=section(RunConfig, saved).steps)
    usual = registry.defaults(kind, task)
    now = registry.defaults(kind, task, changed)
    return {name: now[name] for name in usual if saved.get(name) == usual[name] != now[name]}


def _over_saved(given: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, object]:
    """Returns the given options with the saved keywords that they do not repeat."""
    options = dict(given)
    for name in (given.keys() & saved.keys()).intersection(names_where(lambda each: each.keywords_for)):
        takers = given.keys() & (OPTIONS[name].keywords_for or ())
        pairs = [(plain(saved.get(each)), plain(given[each])) for each in takers]
        if all(old == new or _moved(old, new) for old, new in pairs):  # another env has other keywords
            options[name] = keywords.updated(saved[name], given[name])
    return options


def _moved(before: object, after: object) -> bool:
    """Says whether both name the same class of the user's, which now lives elsewhere."""
    name_code = all(isinstance(each, str) and not imports.is_plain_name(each) for each in (before, after))
    return name_code and imports.short_name(before) == imports.short_name(after)
