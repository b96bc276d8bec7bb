"""Starts a run at a teacher's level, and keeps it there until its critic has caught up.

First the policy is cloned. Then it is held still, while the critic learns what its play is worth. Then it keeps more
and more of each update, which is followed by steps of imitation at a rate that fades to nothing. They stand apart from
the update, so any algorithm can be guided, and keeps its native update.
"""

import logging
import math
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from actorlearner import fast
from actorlearner.algorithms.base import Algorithm, Metrics
from actorlearner.algorithms.feeds.base import Feed
from actorlearner.algorithms.imitation import ROWS, Lesson
from actorlearner.config.schema import Config, OptimiserConfig
from actorlearner.data.rollout import ASKED, Rollout
from actorlearner.data.spaces.conversion import as_array
from actorlearner.data.spaces.observations import MASK
from actorlearner.envs.teaching import GUIDED
from actorlearner.learner import demonstrations
from actorlearner.policy.heads import bounded
from actorlearner.policy.network import Network
from actorlearner.policy.policy import ForwardPass, Policy
from actorlearner.processes import hardware

log = logging.getLogger(__name__)
_HELD = 0.15  # the part of the guided time in which the policy is held still
_CLONING_EPOCHS = 60
_CLONING_STEPS = (500, 4000)
_STEPS_FOR_ONE = 2  # of the algorithm's gradient steps, for which one of imitation is taken
_MOST_STEPS = 20  # of imitation, after an update
_KEPT_VALUES = 2**22  # of the observations that the teacher has been asked about


class Adviser:
    """Asks a policy about the steps of rollouts. It must store observations as the one that made them does."""

    def __init__(self, teacher: Policy, pupil: Policy) -> None:
        self._teacher = teacher.to(pupil.device).eval().requires_grad_(False)
        self._actions = pupil.spaces.actions
        self._states: dict[int, Tensor] = {}  # by slot

    def advice(self, steps: Rollout) -> dict[str, np.ndarray]:
        teacher = self._teacher
        slots = steps.slots.tolist()
        blank = steps.reward.new_zeros(teacher.state_size)
        state = torch.stack([self._states.get(slot, blank) for slot in slots])
        obs = {key: array[:-1].flatten(0, 1) for key, array in steps.obs.items()}
        output = teacher(obs, state, steps.core_resets if teacher.state_size else None)
        self._states |= zip(slots, output.state, strict=True) if teacher.state_size else ()
        outputs, mask = bounded(output.outputs), obs.get(MASK)
        head = teacher.head
        chosen = head.sample(outputs, mask, teacher.epsilon) if teacher.samples else head.mode(outputs, mask)
        for_env = teacher.spaces.actions.for_env({kind: as_array(each) for kind, each in chosen.items()})
        flat = self._actions.from_env(for_env, outputs.shape[1])
        return {kind: array.reshape(*steps.valid.shape, -1) for kind, array in flat.items()}


class Guide:
    def __init__(self, algorithm: Algorithm, feed: Feed, config: Config, saved: Mapping[str, float]) -> None:
        self.adviser: Adviser | None = None
        self.spent = saved.get("spent", 0.0)  # from 0 to 1. It never falls, so more --steps bring no guidance back
        self._began: float | None = None  # the progress at the first gradient step, as the present budget counts it
        self._algorithm = algorithm
        self._policy = policy = algorithm.policy
        self._feed = feed
        self._config = config
        self._only_of_critic: set[Tensor] | None = None  # of the weights of the user's own network
        self._shown: Lesson | None = None
        self._asked: deque[Lesson] = deque()
        plain_adam = replace(config, optimiser=OptimiserConfig(optimiser_eps=1e-8))
        self._optimiser = fast.optimiser_for(list(policy.parameters()), plain_adam, algorithm.optimiser.group)

    def show(self, column: Rollout, clones: bool, replays: bool) -> None:
        """Takes demonstrations. A new policy `clones` them, and a feed that `replays` learns from their rewards too."""
        policy = self._policy
        steps = demonstrations.folded(column, self._config.actor.rollout_length)
        self._shown = lesson = self._lesson(steps, steps.valid, is_one_stream=True)
        if clones:
            policy.observe(steps, self._optimiser.group.all_reduce_sum)
            count = min(max(_CLONING_EPOCHS * len(lesson) // ROWS, _CLONING_STEPS[0]), _CLONING_STEPS[1])
            count = self._optimiser.all_reduce_max(count)
            log.info(f"cloning {len(lesson):,} steps of the teacher's, in {count:,} gradient steps")
            rate = 1e-3 if any(leaf.axes for leaf in policy.leaves) else 5e-3
            forward_pass = policy.forward_pass
            if self._config.compute.cuda_graphs:  # which would keep the shape of these steps, and not of an update's
                policy.forward_pass = ForwardPass()
            for step in range(count):
                self._optimiser.lr = rate * min(1, 2 - 2 * step / count)
                lesson.teach(policy, self._optimiser, self._algorithm.generator)
            policy.forward_pass = forward_pass
            self._algorithm.after_warm_start()
        if replays:
            self._feed.preload(column, replace(steps, state=as_array(lesson.steps.state)))

    @contextmanager
    def around_update(self, rollout: Rollout, progress: float, metrics: Metrics) -> Iterator[None]:
        """Guides the update within the block, and adds to its `metrics`. All ranks call this together."""
        main = self._algorithm.optimiser
        before = main.updates
        held = self._held(rollout)
        copies = [each.clone() for each in held]
        self._ask(rollout)
        yield
        if not (taken := main.updates - before):
            return
        freedom = min(1.0, max(0.0, (self.spent - _HELD) / (1 - _HELD)))
        for each, copy in zip(held, copies, strict=True):
            each.lerp_(copy, 1 - freedom**2)
        self._began = progress - self.spent * GUIDED if self._began is None else self._began
        self.spent = max(self.spent, (progress - self._began) / GUIDED)
        weight = 1 - freedom
        self._optimiser.lr = weight * main.lr
        metrics["schedule/imitation"] = weight
        generator = self._algorithm.generator
        ready = all(main.group.gather(bool(self._shown or self._asked)))
        for step in range(min(math.ceil(taken / _STEPS_FOR_ONE), _MOST_STEPS) * ready):
            asked = self._asked[int(torch.randint(len(self._asked), (), generator=generator))] if self._asked else None
            lesson = (self._shown or asked) if step % 2 else (asked or self._shown)
            assert lesson
            metrics["loss/imitation"] = lesson.teach(self._policy, self._optimiser, generator) / main.group.size

    def _held(self, rollout: Rollout) -> list[Tensor]:
        """Returns views of the weights that actions depend on. The last row of an output layer is the critic's."""
        network, acting = self._policy.network, self._algorithm.acting_parameters()
        if isinstance(network, Network):
            last = set(network.output.parameters())
            return [each.data[:-1] if each in last else each.data for each in acting]
        if self._only_of_critic is None:
            self._only_of_critic = _unused_by_actions(self._policy, rollout)
        return [each.data for each in acting if each not in self._only_of_critic]

    def _ask(self, rollout: Rollout) -> None:
        """Keeps the states that the learner has reached, with what the teacher would do in them."""
        if not (self.adviser or rollout.advice):
            return
        advice, taught = dict(rollout.advice), as_array(rollout.counted)
        if self.adviser:
            with self._feed.mover.moving() as move:
                steps = rollout.map(move)
            advice = self.adviser.advice(replace(steps, host_resets=torch.from_numpy(as_array(rollout.resets))))
        taught = taught & advice.pop(ASKED, True)
        if "discrete" in advice:
            advice["discrete"] = advice["discrete"].clip(0, np.array(self._policy.spaces.actions.sizes) - 1)
        if "continuous" in advice:
            reach = np.where(self._policy.spaces.actions.scales["bounded"], np.float32(1), np.float32("inf"))
            advice["continuous"] = advice["continuous"].clip(-reach, reach)
        if MASK in rollout.obs:
            taught = taught & self._policy.spaces.actions.is_legal(advice, as_array(rollout.obs[MASK])[:-1])
        if taught.any():
            self._asked.append(self._lesson(replace(rollout, actions=advice), taught))
            while (len(self._asked) - 1) * sum(math.prod(x.shape) for x in rollout.obs.values()) > _KEPT_VALUES:
                self._asked.popleft()

    def _lesson(self, steps: Rollout, taught: np.ndarray, is_one_stream: bool = False) -> Lesson:
        def placed(array: np.ndarray | Tensor) -> Tensor:
            copy = array.clone() if isinstance(array, Tensor) else np.array(array)
            return hardware.tensor(copy, self._policy.device)

        return Lesson(steps.map(placed), taught, is_one_stream)

    def state_dict(self) -> dict[str, float]:
        return {"spent": self.spent}


def _unused_by_actions(policy: Policy, rollout: Rollout) -> set[Tensor]:
    """Finds the network's weights that its outputs do not depend on, by a backward pass."""
    obs = {key: torch.as_tensor(array[0], device=policy.device) for key, array in rollout.map(as_array).obs.items()}
    outputs = policy(obs, torch.zeros(rollout.state.shape, device=policy.device)).outputs
    weights = [each for each in policy.network.parameters() if each.requires_grad]
    gradients = torch.autograd.grad(outputs.sum(), weights, allow_unused=True)
    return {each for each, gradient in zip(weights, gradients, strict=True) if gradient is None}
