"""Writes into each blueprint what the numbered input rules of formats 1 and 2 decided for it.

This is a frozen copy of those rules, which works on plain data alone, so that the live ones are free to change.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_HUGE = 99_999
_SCREEN_SIDE = 36
_IMAGE_ENCODERS = ["nature", "grid", "resnet"]


def write_decisions(state: dict[str, Any]) -> None:
    state["options"].pop("input_rules", None)
    for policy in state["policies"].values():
        _keep_least_variance([policy["weights"], *policy.get("parts", {}).values()])
        blueprint = policy["blueprint"]
        if "decisions" in blueprint:
            continue
        spaces = blueprint["spaces"]
        spaces.setdefault("max_entities", 1)
        texts = [
            *_texts(spaces["observation"]),
            *(_texts(spaces["state"], "global_state") if spaces.get("state") else ()),
        ]
        spaces |= {"max_edges": None, "ignore_keys": texts}  # text was left out
        if texts:
            state["options"]["ignore_keys"] = list(dict.fromkeys([*state["options"].get("ignore_keys", ()), *texts]))
        options = blueprint["options"]
        rules = options.pop("input_rules", 2)
        inputs = _inputs(blueprint["spaces"], options, rules)
        actions = _actions(blueprint["spaces"]["action"], rules, options.get("distribution") == "squashed_gaussian")
        blueprint["decisions"] = {"inputs": inputs, "actions": actions, "picks": []}
        if origin := blueprint["origin"]:
            origin["input"] = _frozen_input(origin, blueprint, policy["weights"])


def _keep_least_variance(modules: list[object]) -> None:
    """Gives normalisers that were saved without one the floor that their network's weights were made for."""
    for weights in modules:
        for name, saved in weights.items() if isinstance(weights, dict) else ():
            if str(name).endswith("_extra_state") and isinstance(saved, dict) and {"count", "variance"} <= saved.keys():
                saved.setdefault("least_variance", 1e-8)


def _inputs(spaces: dict[str, Any], options: dict[str, Any], rules: int) -> dict[str, Any]:
    chosen = options.get("observation_kinds", {})
    normalise = options["normalise_observations"]
    leaves = dict(_walk(spaces["observation"]))
    hidden = [f"{key}/" for key in options.get("critic_only", ())]
    if spaces.get("state"):
        leaves |= _walk(spaces["state"], "global_state")
        hidden.append("global_state/")
    acted_on = [key for key in leaves if not f"{key}/".startswith(tuple(hidden))]
    needs_image = any(not str(step).lower().startswith("stack=") for step in options["transforms"])
    needs_image |= options["frozen_encoder"] is not None or options["encoder"] in _IMAGE_ENCODERS
    needs_image &= not any(_axes(leaves[key], chosen.get(key), rules) for key in acted_on)
    inputs = {}
    for key, space in leaves.items():
        encoder = options["encoders"].get(key, options["encoder"])
        has_own_reader = options["policy"] is not None or encoder not in ["auto", "mlp", *_IMAGE_ENCODERS]
        has_image_encoder = options["encoders"].get(key) in _IMAGE_ENCODERS
        wants_image = (needs_image and key in acted_on) or has_own_reader or has_image_encoder
        kind = chosen.get(key, "image" if wants_image and _possible_axes(space) else None)
        decision: dict[str, Any] = {
            "kind": "table",
            "normalise": normalise and kind != "raw",
            "flags": _is_flags(space, rules),
        }
        if space["type"] == "Sequence":
            parts = [part for _, part in _walk(space["entity"], "entity")]
            as_given = [_is_discrete(part) or _is_flags(part, 2) for part in parts]
            decision |= {"kind": "entities", "parts_as_given": as_given, "relates": False}
        elif axes := _axes(space, kind, rules):
            is_byte_screen = _dtype(space) == np.uint8 and _side(space, axes) >= _SCREEN_SIDE
            is_raw = kind == "raw" or (has_own_reader and not normalise and not is_byte_screen)
            decision |= {"kind": "image", "axes": axes, **_image(space, rules, is_raw)}
        elif _is_discrete(space) and not kind:
            decision["kind"] = "categories"
        inputs[key] = decision
    return inputs


def _image(space: dict[str, Any], rules: int, is_raw: bool) -> dict[str, Any]:
    if rules == 1:
        return {"peak": 255.0, "scaled": "as a byte screen", "by_channel": False, "pools": False}
    low, high = _bounds(space)
    peak = float(max(abs(low.min()), abs(high.max())))
    scaled = "never" if is_raw else "always"
    return {"peak": peak if 0 < peak < _HUGE else 1.0, "scaled": scaled, "by_channel": True, "pools": True}


def _frozen_input(origin: dict[str, Any], blueprint: dict[str, Any], weights: Mapping[str, object]) -> dict[str, Any]:
    """Returns how an earlier run's encoder read the first image, which was by that run's rules."""
    inputs = blueprint["decisions"]["inputs"]
    hidden = tuple(f"{key}/" for key in blueprint["options"].get("critic_only", ()))
    key = next(key for key in inputs if inputs[key]["kind"] == "image" and not f"{key}/".startswith(hidden))
    rules = origin["options"].pop("input_rules", 2)
    image = _image(dict(_walk(blueprint["spaces"]["observation"]))[key], rules, inputs[key]["scaled"] == "never")
    if rules == 2 and any(":" in step or step.startswith("<") for step in blueprint["options"]["transforms"]):
        del image["peak"]  # it follows from the dtype that the user's transform gives
    return image | {"normalise": "frontend.frozen.input.mean" in weights, "flags": False}


def _actions(space: dict[str, Any], rules: int, any_finite_bound: bool) -> dict[str, Any]:
    boxes = [_bounds(part) for _, part in _walk(space, "action") if part["type"] == "Box"]
    low, high = (np.concatenate([[], *(box[side].ravel() for box in boxes)]) for side in (0, 1))
    start = np.clip(0.0, low, high)
    reach = np.maximum(np.abs(low), np.abs(high))
    with np.errstate(invalid="ignore", over="ignore"):
        if any_finite_bound or rules == 1:
            bounded = reach < (1e30 if any_finite_bound else 1e9)
        else:
            bounded = reach < np.maximum(_HUGE, 1000 * np.abs(start))
            start = np.clip(0.0, low + 1, high - 1)
        centre = np.where(bounded, (low + high) / 2, start)
        half_range = np.where(bounded, (high - low) / 2, 1.0)
    return {"centre": centre.tolist(), "half_range": half_range.tolist(), "bounded": bounded.tolist()}


def _walk(space: dict[str, Any], *path: object) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the key and the space of each leaf that a network sees."""
    if space["type"] in ("Dict", "Tuple"):
        for name, part in space["parts"] if space["type"] == "Dict" else enumerate(space["parts"]):
            yield from _walk(part, *path, name)
    elif space["type"] != "Text" and path[:1] != ("action_mask",) and 0 not in _shape(space):
        yield "/".join(map(str, path)) or "observation", space


def _texts(space: dict[str, Any], *path: object) -> Iterator[str]:
    if space["type"] in ("Dict", "Tuple"):
        for name, part in space["parts"] if space["type"] == "Dict" else enumerate(space["parts"]):
            yield from _texts(part, *path, name)
    elif space["type"] == "Text":
        yield "/".join(map(str, path))


def _axes(space: dict[str, Any], kind: str | None, rules: int) -> str | None:
    axes = _possible_axes(space)
    if kind == "image":
        return axes or {2: "HW", 3: "HWC", 4: "SHWC"}[len(_shape(space))]
    return axes if axes and kind != "table" and (rules == 1 or _holds_pixels(space, axes)) else None


def _possible_axes(space: dict[str, Any]) -> str | None:
    shape = space.get("shape", ())  # only a Box and a MultiBinary have one
    if len(shape) == 2 and min(shape) >= (16 if _dtype(space) == np.uint8 else _SCREEN_SIDE):
        return "HW"
    if len(shape) == 4 and min(shape[1:3]) >= 16:
        return "SHWC"
    if len(shape) != 3:
        return None
    first, middle, last = shape
    axes = "CHW" if first != middle and (middle == last or first < last) else "HWC"
    return axes if _side(space, axes) >= 3 else None


def _holds_pixels(space: dict[str, Any], axes: str) -> bool:
    if _dtype(space) in (bool, np.uint8):
        return True
    low, high = _bounds(space)
    span = float(high.max()) - float(low.min()) if low.min() == low.max() and high.min() == high.max() else np.inf
    size = dict(zip(axes, space["shape"], strict=True))
    side = _side(space, axes)
    if side < _SCREEN_SIDE:
        return span <= 255 and (_dtype(space).kind != "f" or side >= 8)
    return span < _HUGE or size["H"] == size["W"] or (side >= 64 and size.get("C") in (1, 3, 4))


def _is_flags(space: dict[str, Any], rules: int) -> bool:
    if (kind := _dtype(space).kind) not in "iu" or rules == 1:
        return kind == "b"
    low, high = _bounds(space)
    return bool(low.min() >= 0 and high.max() <= 1)


def _bounds(space: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    if _is_discrete(space):
        low = np.array(space["start"], float)
        return low, low + space.get("n", space.get("nvec")) - 1
    return np.full(space["shape"], space.get("low", 0), float), np.full(space["shape"], space.get("high", 1), float)


def _is_discrete(space: dict[str, Any]) -> bool:
    return space["type"] in ("Discrete", "MultiDiscrete")


def _shape(space: dict[str, Any]) -> tuple[int, ...]:
    return tuple(space.get("shape", np.shape(space.get("nvec", 0))))


def _side(space: dict[str, Any], axes: str) -> int:
    return min(_shape(space)[axes.index(side)] for side in "HW")


def _dtype(space: dict[str, Any]) -> np.dtype:
    return np.dtype(space.get("dtype", "int8" if space["type"] == "MultiBinary" else "float32"))
