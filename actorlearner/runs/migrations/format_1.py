"""Brings a checkpoint of format 1 to format 2."""

from typing import Any

import numpy as np
import torch


def from_format_1(state: dict[str, Any]) -> None:
    """Moves the optimiser among the parts, names the head and the loss's form, and lays replay out anew.

    What trains the one policy moves into that policy's entry.
    """
    options = state["options"]
    old = state.pop("optimiser")
    moments = {"exp_avg": "first", "exp_avg_sq": "second"} if old["first"] else {"square_avg": "second"}
    rule = {
        index: {"step": step} | {name: old[column][index] for name, column in moments.items()}
        for index, step in enumerate(old["steps"])
    }
    state["parts"] = {"optimiser": {"rule": rule} | {name: old[name] for name in ("counters", "updates", "scaled")}}
    options |= {"input_rules": 1, "adam_beta2": 0.999}
    options |= {"huber_delta": 1.0} if "target" in state["algorithm"] else {"advantage_memory": 0}
    for policy in state["policies"].values():
        policy["duelling"] = "target" in state["algorithm"] and options["duelling"]
        blueprint = policy["blueprint"]
        blueprint["options"]["distribution"] = "epsilon_greedy" if blueprint.pop("greedy") else "auto"
        for described in filter(None, (blueprint, blueprint["origin"])):
            described["options"]["input_rules"] = 1
    if buffer := state["feed"].get("buffer"):
        buffer["actions/discrete"] = buffer.pop("actions")
        # Each was stored on the scale of its time, which is lost. They keep the values that they were learned with.
        mean, variance = (np.frombuffer(state["rewards"][name])[0] for name in ("mean", "variance"))
        spread = np.sqrt(variance + (mean / 3) ** 2 + 1e-16) if options["normalise_rewards"] else 1
        buffer["reward"] = buffer.pop("rewards") * float(spread / options["reward_scale"])
        _link_rows(buffer, options)
    state["policies"]["main"] |= {name: state.pop(name) for name in ("parts", "algorithm", "rewards", "feed", "random")}


def _link_rows(buffer: dict[str, Any], options: dict[str, Any]) -> None:
    """Says by each row's successor alone whether it holds a step, and whether that terminated."""
    successor = buffer["successor"]
    serials = buffer.pop("serials")
    length = options["rollout_length"]
    successor = torch.where(buffer.pop("terminated"), torch.arange(len(successor)), successor)
    buffer["successor"] = torch.where(buffer["priorities"] > 0, successor, -1).int()
    del buffer["goes_on"]
    buffer |= {f"{name.removesuffix('.pool')}.frames": len(x) for name, x in buffer.items() if name.endswith(".pool")}
    buffer |= {"capacity": options["replay_size"] * (length + 1) // length, "written": int(serials.max()) + 1}
    buffer["waiting"] = torch.zeros(0, 2, dtype=torch.int64)
