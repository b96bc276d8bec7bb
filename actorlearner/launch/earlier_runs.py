"""Lays the user's options over those of a run that is resumed, or from which a new one starts."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from actorlearner.algorithms import Algorithm, Task, registry
from actorlearner.config import imports, keywords, loading, secrets
from actorlearner.config.option import Option, default_values
from actorlearner.config.plain_data import plain
from actorlearner.config.schema import OPTIONS, ActorConfig, RunConfig, flag, names_where, section
from actorlearner.errors import UsageError
from actorlearner.launch.request import complete
from actorlearner.runs import checkpoints
from actorlearner.runs.checkpoints import Checkpoint

log = logging.getLogger(__name__)
_JOINT = "joint_epsilon_greedy"


def over_earlier_run(
    given: Mapping[str, object], checkpoint: Checkpoint | None
) -> tuple[dict[str, object], dict[str, object] | None]:
    """Returns the user's options over those of the run that is resumed or started from, and a resumed run's own."""
    if checkpoint and registry.is_auto(given):
        given = {**given, "algo": checkpoint["options"]["algo"]}
    options = complete(given)
    if options.pop("input_rules", 2) == 1 and not (checkpoint or options.get("warm_start")):
        raise UsageError(
            "input_rules = 1 is gone, and a new policy may read its observations in another way. Remove it, or keep "
            "the old way by `resume` or --warm-start of the run that had it."
        )
    if checkpoint:
        return _with_changes(checkpoint, options)
    return _with_inherited_options(options) if options.get("warm_start") else options, None


def _with_inherited_options(given: Mapping[str, Any]) -> dict[str, object]:
    """Adds the options of the earlier run without which its weights would not fit, or would mean something else.

    That includes its algorithm, unless the user has named one or any actor-critic can take the weights over.
    """
    checkpoint = checkpoints.newest(Path(given["warm_start"]))[1]
    saved = checkpoint["options"]
    if registry.is_auto(given) and (earlier := saved.get("algo", registry.AUTO)) != registry.AUTO:
        kind = registry.BUILT_IN.get(earlier)
        if kind is None or kind.head is not None:
            given = {**given, **loading.restore({"algo": earlier})}
            log.info(f"auto chose {earlier}, since the warm start comes from it")
    algorithm = registry.find(given.get("algo", registry.AUTO))
    own = registry.own_options(algorithm)
    names = {*names_where(lambda each: each.inherited), *names_where(lambda each: each.fixed or each.inherited, own)}
    if len(checkpoint["policies"]) == 1:  # one policy may start any agent
        names.remove("policy_map")
    if algorithm.head is not None or saved.get("distribution") == "epsilon_greedy":
        names.remove("distribution")
    inherited = loading.parse_rest(loading.restore({name: saved[name] for name in names & saved.keys()}), own)
    if saved.get("distribution") == _JOINT:
        if algorithm.head != "epsilon_greedy":
            raise UsageError("the warm start has a value for each combination of an action's parts: use --algo dqn.")
        inherited["distribution"] = _JOINT
    elif algorithm.head is not None:
        inherited["distribution"] = algorithm.head
    return inherited | dict(given)


def _with_changes(checkpoint: Checkpoint, given: Mapping[str, object]) -> tuple[dict[str, object], dict[str, object]]:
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
    if entry.name in ("demos", "teacher"):  # they may have moved, but they guide only the start of a run
        return before is not None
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
