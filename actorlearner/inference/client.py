"""Acts through the learner's inference server. It imports no torch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from actorlearner.acting import Acting, Arrays
from actorlearner.config.schema import POLICY_REFERENCES
from actorlearner.rollout import Rollout, RolloutSpec
from actorlearner.spaces import Spaces
from actorlearner.spaces.actions import Actions
from actorlearner.spaces.arrangement import Arrangement
from actorlearner.spaces.observations import Leaf
from actorlearner.transport.link import Link

# These options may name the user's torch code, which parsing or unpickling them would import.
_NOT_FOR_ACTORS = (
    *(*POLICY_REFERENCES, "policy_kwargs", "algo", "algo_kwargs", "optimiser", "optimiser_kwargs"),
    *("warm_start", "eval_env", "eval_env_kwargs", "compute_reward"),
)


def without_networks(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options that an actor is given with central inference."""
    return {name: value for name, value in options.items() if name not in _NOT_FOR_ACTORS}


class CentralPolicies:
    """Stands for the policies that the server runs. `served` is the server's description of them."""

    def __init__(self, link: Link, served: Mapping[str, Any], compress: bool) -> None:
        self._link = link
        self._described = served["policies"]
        self._compress = compress
        self.fingerprint = served["fingerprint"]
        self.version = -1
        self.spaces = {name: Spaces.rebuild(each["spaces"]) for name, each in self._described.items()}
        for name, spaces in self.spaces.items():
            spaces.actions = Actions(spaces.action_space, *self._described[name]["scaling"])

    def rollout_spec(self, policy: str, length: int, envs: int) -> RolloutSpec:
        described = self._described[policy]
        leaves = [
            Leaf(key, tuple(shape), np.dtype(dtype), tuple(path), axes, tuple(sizes), tuple(starts), frames)
            for key, shape, dtype, path, axes, sizes, starts, frames in described["leaves"]
        ]
        actions = self.spaces[policy].actions
        return RolloutSpec(length, envs * described["slots_per_env"], leaves, actions, described["state_size"])

    def acting(self, policy: str, slots: np.ndarray, seed: int) -> Acting:
        described = self._described[policy]
        arrange = described["arrangement"] and Arrangement(**described["arrangement"])
        return CentralActing(self, policy, slots, described["state_size"], arrange)

    def load(self, grant: Mapping[str, Any]) -> None:
        self.version = max(self.version, grant["version"])

    def ask(self, **request: Any) -> int:
        """Sends a request, and returns the number by which to wait for its answer."""
        return self._link.request(request | {"version": self.version}, self._compress)

    def answer(self, number: int) -> dict[str, Any]:
        answer = self._link.wait_for_answer(number)
        self.load(answer)  # with a free lag, the server may have newer weights than the last grant told of
        return answer["rows"]


class CentralActing:
    """Has the server choose the actions of some slots. Their recurrent state and frame stacks stay there."""

    def __init__(
        self, server: CentralPolicies, policy: str, slots: np.ndarray, state_size: int, arrange: Arrangement | None
    ) -> None:
        """`arrange` is the whole of the policy's front end, or None if that needs torch and so runs in the server."""
        self._server = server
        self._policy = policy
        self._slots = slots.astype(np.int64)
        self._state_size = state_size
        self._arrange = arrange
        self._first = np.ones(len(slots), bool)  # the slots whose state the server has yet to clear

    def begin(self) -> None:
        self._log_probs: list[np.ndarray] = []

    def prepare(self, raw: Mapping[str, np.ndarray], first: np.ndarray, slots: np.ndarray | None = None) -> Arrays:
        self._first[_or_all(slots)] |= first
        if self._arrange:
            return self._arrange(raw)
        return self._server.answer(self._ask("prepare", slots, raw, first))

    def prepare_final(self, raw: Mapping[str, np.ndarray], slots: np.ndarray) -> Arrays:
        return self._arrange(raw) if self._arrange else self._server.answer(self._ask("prepare_final", slots, raw))

    def reseed(self, seed: int) -> None:
        raise NotImplementedError("the server draws the noise of all actors at once")

    def submit(self, observations: Mapping[str, np.ndarray], slots: np.ndarray | None = None) -> None:
        self._asked = self._ask("act", slots, observations, self._first[_or_all(slots)].copy())
        self._first[_or_all(slots)] = False

    def result(self) -> Arrays:
        actions = self._server.answer(self._asked)
        self._log_probs.append(actions.pop("log_prob"))
        return actions

    def log_probs(self) -> np.ndarray:
        return self._log_probs[-1]

    def state(self) -> np.ndarray:
        if not self._state_size:
            return np.zeros((len(self._slots), 0), np.float32)
        return self._server.answer(self._ask("state", None, {}, self._first))["state"]

    def finish(self, rollout: Rollout) -> None:
        rollout.log_prob[:] = self._log_probs

    def _ask(
        self, method: str, slots: np.ndarray | None, obs: Mapping[str, np.ndarray], first: np.ndarray | None = None
    ) -> int:
        chosen = self._slots[_or_all(slots)]
        first = np.zeros(len(chosen), bool) if first is None else first
        return self._server.ask(method=method, policy=self._policy, slots=chosen, first=first, obs=dict(obs))


def _or_all(slots: np.ndarray | None) -> np.ndarray | slice:
    return slice(None) if slots is None else slots
