"""Acts through the learner's inference server. It imports no torch."""

from collections.abc import Mapping

import numpy as np

from actorlearner.data.rollout import Array, RolloutSpec
from actorlearner.data.spaces import Spaces
from actorlearner.data.spaces.actions import Actions
from actorlearner.data.spaces.observations import Arrangement, Leaf
from actorlearner.policy.runner import Arrays, Carry, Choice, Runner
from actorlearner.transport.link import Link
from actorlearner.transport.messages import Answer, Grant, Method, Served, ServedPolicy

# Requests and answers hold these arrays beside observations and actions.
FIRST = "@first"
CORE = "@core"
LOG_PROB = "@log_prob"


def named_stacks(stacks: tuple[Array, ...]) -> Arrays:
    return {f"@stack/{index}": stack for index, stack in enumerate(stacks)}


def take_stacks(arrays: Arrays) -> tuple[Array, ...]:
    """Undoes `named_stacks`, and removes them from `arrays`."""
    return tuple(arrays.pop(f"@stack/{index}") for index in range(sum(key.startswith("@stack/") for key in arrays)))


class CentralPolicies:
    """Stands for the policies that the server runs."""

    def __init__(self, link: Link, served: Served, compress: bool) -> None:
        self._link = link
        self._described = served["policies"]
        self._compress = compress
        self.fingerprint = served["fingerprint"]
        self.version = -1
        self.spaces = {name: Spaces.rebuild(each["spaces"]) for name, each in self._described.items()}
        for name, spaces in self.spaces.items():
            spaces.actions = Actions(spaces.action_space, self._described[name]["actions"])

    def rollout_spec(self, policy: str, length: int, envs: int) -> RolloutSpec:
        described, spaces = self._described[policy], self.spaces[policy]
        leaves = [Leaf.rebuild(each) for each in described["leaves"]]
        return RolloutSpec(length, envs * spaces.seats, leaves, spaces.actions, described["blank"][0].shape[1])

    def runner(self, policy: str, slots: np.ndarray, seed: int) -> Runner:
        return CentralRunner(self, policy, slots, self._described[policy])

    def load(self, told: Grant | Answer) -> None:
        self.version = max(self.version, told["version"])

    def ask(self, method: Method, policy: str, slots: np.ndarray, arrays: Arrays) -> Arrays:
        number = self._link.request(
            {"method": method, "policy": policy, "version": self.version, "slots": slots, "arrays": arrays},
            self._compress,
        )
        answer = self._link.wait_for_answer(number)
        self.load(answer)  # with a free lag, the server may have newer weights than the last grant told of
        return answer["rows"]


class CentralRunner(Runner):
    """Has the server run a policy. The carry goes there and back with each request, so the server keeps none."""

    def __init__(self, server: CentralPolicies, policy: str, slots: np.ndarray, described: ServedPolicy) -> None:
        self._server = server
        self._policy = policy
        self._slots = slots.astype(np.int64)
        self._blank = described["blank"]
        self._arrange = Arrangement(**described["arrangement"]) if described["arrangement"] else None

    def blank(self, count: int) -> Carry:
        core, *stacks = (np.zeros((count, *each.shape[1:]), each.dtype) for each in self._blank)
        return Carry(core, tuple(stacks))

    def observe(self, raw: Mapping[str, Array], carry: Carry, first: Array | None) -> tuple[Arrays, Carry]:
        core = np.where(first[:, None], 0, carry.core) if first is not None and carry.core.size else carry.core
        if self._arrange:
            return self._arrange(raw), Carry(core)
        count = len(next(iter(raw.values())))
        arrays = {**raw, **named_stacks(carry.stacks), FIRST: np.zeros(count, bool) if first is None else first}
        obs = self._server.ask("observe", self._policy, self._slots[:count], arrays)
        return obs, Carry(core, take_stacks(obs))

    def choose(self, obs: Mapping[str, Array], core: Array, slots: np.ndarray | None) -> Choice:
        arrays = {**obs, CORE: core} if core.size else dict(obs)
        actions = self._server.ask("choose", self._policy, self._slots if slots is None else self._slots[slots], arrays)
        return Choice(actions, actions.pop(LOG_PROB), actions.pop(CORE, core))
