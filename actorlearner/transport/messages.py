"""Defines every message that crosses the wire, in the order in which an actor meets them.

These types bind the sender. The learner trusts no actor, so it checks each field that it reads.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NotRequired, TypedDict

import numpy as np

from actorlearner.data.rollout import MatchResult
from actorlearner.data.spaces import SpacesRecord
from actorlearner.data.spaces.actions import Scales
from actorlearner.envs.calls import EnvCall

Weights = Mapping[str, np.ndarray]  # a block of bytes for each policy, by name
Method = Literal["observe", "choose"]  # of a `Runner`


class FrozenPolicy(TypedDict):
    weights: np.ndarray
    blueprint: NotRequired[Any]  # a past self has that of the policy with the same name


class Opponent(TypedDict):
    chance: float  # of a match
    policies: NotRequired[Mapping[str, FrozenPolicy] | None]  # sent once; None for a function or random play


Opponents = Mapping[str, Opponent]  # by name


class ServedPolicy(TypedDict):
    """Holds all that an actor knows of a policy that the inference server runs."""

    spaces: SpacesRecord
    actions: Scales
    leaves: list[list[object]]  # of its rollouts
    blank: Sequence[np.ndarray]  # the recurrent state and the frame stacks, with no rows
    arrangement: dict[str, Any] | None  # the whole of its front end, unless that needs torch


class Served(TypedDict):
    fingerprint: str
    policies: dict[str, ServedPolicy]


class ActorHeader(TypedDict):
    """Is added to each of an actor's messages, and confirms what the actor has received."""

    protocol: int
    run: str | None  # as in the welcome
    has: int  # the version of the newest weights
    has_calls: int
    has_opponents: NotRequired[list[str]]


class LearnerHeader(TypedDict):
    """Is added to each of a learner's messages."""

    protocol: int
    run: str  # a token that is new at each start of a learner


class Hello(TypedDict):
    kind: Literal["hello"]
    id: int | None  # of a supervised actor


class DescribedPolicy(TypedDict):
    blueprint: Any  # a `BlueprintRecord`
    fixed: np.ndarray  # the weights that learning does not change


class RunDescription(TypedDict):
    """Holds the part of the welcome that is the same for every actor."""

    options: dict[str, Any]
    env: str  # its name, with a fingerprint if it has no import path
    policies: dict[str, DescribedPolicy] | None  # None with central inference
    served: NotRequired[Served]
    opponents: Sequence[object]  # their blueprints
    precision: str
    rank: int
    prefix: str  # of the names of this rank's profiles
    start_version: int


class Welcome(RunDescription):
    kind: Literal["welcome"]
    id: int
    incarnation: int  # how many actors have had this id before


class Refusal(TypedDict):
    """Turns an actor away, for now or for good."""

    kind: Literal["wait", "refuse"]
    reason: str


class Ready(TypedDict):
    kind: Literal["ready"]
    spaces: Mapping[str, object]  # of the actor's env, described for each policy
    fingerprint: str  # of its networks


class Grant(TypedDict):
    """Lets an actor make more rollouts. The optional fields come with new weights only."""

    kind: Literal["grant"]
    credits: int
    version: NotRequired[int]
    weights: NotRequired[Weights | None]  # None with central inference
    calls: NotRequired[Sequence[EnvCall]]  # those that the actor has not confirmed
    first_call: NotRequired[int]  # the place of the first of them among all of the run's
    opponents: NotRequired[Opponents]


class Request(TypedDict):
    """Asks the inference server to run a method on some of an actor's slots."""

    method: Method
    policy: str
    version: int
    slots: np.ndarray
    arrays: dict[str, np.ndarray]  # observations, and the carry
    number: NotRequired[int]  # which the link adds


class RequestMessage(TypedDict):
    kind: Literal["request"]
    request: Request


class Answer(TypedDict):
    number: int  # the request's
    version: int  # of the weights that were used
    rows: dict[str, np.ndarray]


class AnswerMessage(Answer):
    kind: Literal["answer"]


class PackedRollout(TypedDict):
    """Holds one policy's `Rollout`, as records.py lays it out."""

    description: str  # of the arrays in the record
    record: bytes
    loose: Mapping[str, object]  # the other arrays, by name; the final ones only if there are any
    columns: bytes  # of the episodes
    episodes: bytes
    version: int
    policy: str
    env_seconds: float
    inference_seconds: float
    faults: list[str]
    results: list[MatchResult]


class RolloutMessage(TypedDict):
    kind: Literal["rollout"]
    sequence: int  # rises with each, so that none counts twice
    rollouts: list[PackedRollout]  # one for each policy


class ActorSignal(TypedDict):
    kind: Literal["alive", "bye"]


class LearnerSignal(TypedDict):
    """Carries nothing but its kind. "again" gives back the credit of a rollout that was dropped as malformed."""

    kind: Literal["ping", "again", "rejoin", "stop"]


FromActor = Hello | Ready | RequestMessage | RolloutMessage | ActorSignal
FromLearner = Welcome | Refusal | Grant | AnswerMessage | LearnerSignal
