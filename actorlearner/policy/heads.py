"""Heads turn a network's outputs, [outputs, N], into actions, [N, n], and score them."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn
from torch.nn import functional

from actorlearner.data.spaces.actions import Actions
from actorlearner.errors import UsageError
from actorlearner.policy.picks import Picks

# The logit of an illegal action. It is finite, so that its probability times its logarithm is zero.
ILLEGAL = -1e30
LOG_STD_RANGE = (-10.0, 2.0)
LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)
LARGEST_OUTPUT = 1e15
MOST_COMBINATIONS = 512  # of an action's parts, for a joint head
_LARGEST_SQUASHED = 0.999999  # an action is scored as if it were no nearer to a bound


def bounded(outputs: Tensor) -> Tensor:
    """Makes outputs finite, since a policy that has diverged must still act inside the space."""
    return outputs.nan_to_num().clamp(-LARGEST_OUTPUT, LARGEST_OUTPUT)


class Head(nn.Module):
    """Makes independent categorical choices from the first outputs, and a diagonal Gaussian from the rest."""

    cells: Tensor | None
    real: Tensor
    stays_in_bounds = False  # whether its continuous actions never leave -1 to 1

    def __init__(self, actions: Actions, log_std: float | None) -> None:
        super().__init__()
        self.actions = actions
        self.outputs = actions.outputs
        self.picks: Picks | None = None  # if the other parts depend on what is picked
        self.log_std = None
        if actions.continuous and log_std is not None:
            self.log_std = nn.Parameter(torch.full((actions.continuous,), log_std))
        # For choices of unequal sizes: which logit fills each cell of [choices, largest size], and which are real.
        real = np.arange(max(actions.sizes, default=0)) < np.array(actions.sizes)[:, None]
        for name, array in (("cells", real.cumsum().reshape(real.shape) - 1), ("real", real[..., None])):
            self.register_buffer(name, None if real.all() else torch.tensor(array), persistent=False)

    def own_mask(self, mask: Tensor) -> Tensor:
        """Returns an env's action mask as one over this head's logits."""
        return mask

    def own_indices(self, discrete: Tensor) -> Tensor:
        """Returns an env's discrete actions, [N, parts], as the values of this head's choices."""
        return discrete

    def env_indices(self, chosen: Tensor) -> Tensor:
        """Undoes `own_indices`."""
        return chosen

    def given(self, outputs: Tensor, discrete: Tensor | None, mask: Tensor | None) -> Tensor:
        """Returns the outputs that hold after the picks in `discrete`, or else after the best ones."""
        if not self.picks:
            return outputs
        if discrete is None:
            discrete = torch.zeros(outputs.shape[1], len(self.actions.sizes), dtype=torch.long, device=outputs.device)
            for _ in self.picks.decided:  # each round settles one more
                discrete = self.choices(self.picks.given(outputs, discrete), mask).argmax(1).T
        return self.picks.given(outputs, discrete)

    def choices(self, outputs: Tensor, mask: Tensor | None = None, fill: float = ILLEGAL) -> Tensor:
        """Returns the logits as [choices, largest size, N]. `mask` is [N, logits]."""
        logits = outputs if self.log_std is None else outputs[: self.actions.logits]
        if mask is not None:
            logits = logits.masked_fill(~self.own_mask(mask).T, fill)
        if self.cells is None:
            return logits.reshape(len(self.actions.sizes), -1, logits.shape[-1])
        return logits[self.cells].masked_fill(~self.real, fill)

    def score(self, outputs: Tensor, actions: Mapping[str, Tensor], mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the log-probability of `actions` and the entropy, each [N] and summed over the action's parts."""
        outputs = self.given(outputs, actions.get("discrete"), mask)
        scores = []
        if self.actions.sizes:
            log_probs = self.choices(outputs, mask).log_softmax(1)
            chosen = log_probs.gather(1, self.own_indices(actions["discrete"]).T[:, None])
            scores.append((chosen.sum((0, 1)), -(log_probs.exp() * log_probs).sum((0, 1))))
        if self.log_std is not None:
            log_std = self.log_std.clamp(*LOG_STD_RANGE)
            noise = (actions["continuous"].T - outputs[self.actions.logits :]) * (-log_std).exp()[:, None]
            spread = (log_std + LOG_ROOT_2PI).sum()
            scores.append((-0.5 * noise.square().sum(0) - spread, (spread + 0.5 * len(log_std)).expand(noise.shape[1])))
        return scores[0] if len(scores) == 1 else (scores[0][0] + scores[1][0], scores[0][1] + scores[1][1])

    def probabilities(self, outputs: Tensor, mask: Tensor | None, epsilon: Tensor) -> Tensor:
        """Returns the chance that `sample` takes each value of each discrete choice, [N, logits]."""
        return self._by_logit(self.choices(self.given(outputs, None, mask), mask).softmax(1))

    def _by_logit(self, choices: Tensor) -> Tensor:
        """Undoes `choices`, and returns [N, logits]."""
        return (choices.flatten(0, 1) if self.cells is None else choices[self.real[..., 0]]).T

    def mode(self, outputs: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        """Returns the likeliest actions."""
        return self._largest(self.given(outputs, None, mask), mask)

    def _largest(self, outputs: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        actions = {"discrete": self.env_indices(self.choices(outputs, mask).argmax(1).T)} if self.actions.sizes else {}
        return actions | ({"continuous": outputs[self.actions.logits :].T} if self.actions.continuous else {})

    def sample(
        self, outputs: Tensor, mask: Tensor | None, epsilon: Tensor, generator: torch.Generator | None = None
    ) -> dict[str, Tensor]:
        """Draws actions. A head for off-policy learning takes a random one with the chance `epsilon`, [] or [N]."""
        shape = self.outputs, outputs.shape[1]
        uniform = torch.rand(shape, generator=generator, device=outputs.device).clamp(2**-25, 1 - 2**-24)
        noise = -(-uniform.log()).log()  # with Gumbel noise, the largest logit is a draw from the softmax
        if self.log_std is not None:
            std = self.log_std.clamp(*LOG_STD_RANGE).exp()
            normal = torch.randn((len(std), shape[1]), generator=generator, device=outputs.device)
            noise[self.actions.logits :] = normal * std[:, None]
        if self.picks:
            noise = functional.pad(noise, (0, 0, 0, outputs.shape[0] - self.outputs))
        return self.mode(outputs + noise, mask)

    def explore(
        self, actions: dict[str, Tensor], mask: Tensor | None, epsilon: Tensor, generator: torch.Generator | None
    ) -> dict[str, Tensor]:
        """Replaces each action, with the chance `epsilon`, by one that is uniform among the legal ones."""
        first = next(iter(actions.values()))
        uniform = torch.rand(self.actions.outputs + 1, first.shape[0], generator=generator, device=first.device)
        random, chosen = self._largest(2 * uniform[1:] - 1, mask), uniform[0] < epsilon
        return {name: torch.where(chosen[:, None], random[name], array) for name, array in actions.items()}


class EpsilonGreedy(Head):
    """Reads the outputs as action values, and takes the best action but for a chance of a random one.

    A duelling network adds the same to every value of a choice, so its largest output is its best action too.
    """

    def probabilities(self, outputs: Tensor, mask: Tensor | None, epsilon: Tensor) -> Tensor:
        choices = self.choices(self.given(outputs, None, mask), mask)
        best = torch.zeros_like(choices).scatter_(1, choices.argmax(1, keepdim=True), 1.0)
        return self._by_logit(best).lerp(super().probabilities(torch.zeros_like(outputs), mask, epsilon), epsilon)

    def best_values(self, outputs: Tensor, values: Tensor | None, mask: Tensor | None) -> Tensor:
        """Returns the worth of the best legal action, [N]. `values` are the state values of a duelling network."""
        worth = self.worth(self.given(outputs, None, mask), values, mask)
        legal = self.choices(outputs.new_ones(self.outputs, outputs.shape[1]), mask, 0)
        return worth.masked_fill(legal == 0, ILLEGAL).amax(1).sum(0)

    def worth(self, outputs: Tensor, values: Tensor | None, mask: Tensor | None = None) -> Tensor:
        """Returns what each value of each choice adds to the action's worth, [choices, largest size, N].

        A part that depends on a pick adds only what it lacks to its best, so the best pick begins the best action.
        """
        worth = self.choices(outputs, fill=0)
        centre: Tensor | float = 0.0
        if values is not None:
            centre = worth.sum(1, keepdim=True) / (
                worth.shape[1] if self.cells is None else self.real.sum(1, keepdim=True)
            )
        if self.picks:
            leads = torch.arange(len(worth), device=worth.device)[:, None, None] == self.picks.decided[0]["choice"]
            centre = torch.where(leads, centre, self.choices(outputs, mask).amax(1, keepdim=True))
        return worth - centre if values is None else worth + (values / len(worth) - centre)

    def sample(
        self, outputs: Tensor, mask: Tensor | None, epsilon: Tensor, generator: torch.Generator | None = None
    ) -> dict[str, Tensor]:
        return self.explore(self.mode(outputs, mask), mask, epsilon, generator)


class JointEpsilonGreedy(EpsilonGreedy):
    """Has a value for each combination of an action's parts, since what one part is worth may depend on the others."""

    parts: Tensor  # of each combination, [combinations, parts]
    logits: Tensor  # where those parts lie in an env's mask
    strides: Tensor

    def __init__(self, actions: Actions, log_std: float) -> None:
        count = math.prod(actions.sizes)
        if actions.continuous or count > MOST_COMBINATIONS:
            raise UsageError(f"joint_epsilon_greedy takes up to {MOST_COMBINATIONS} discrete actions: {actions.space}.")
        super().__init__(Actions(Discrete(count)), None)
        parts = np.indices(actions.sizes).reshape(len(actions.sizes), -1).T
        strides = count // np.cumprod(actions.sizes)
        logits = parts + [choice.start for choice in actions.choices]
        self._env_logits = actions.logits
        for name, array in (("parts", parts), ("logits", logits), ("strides", strides)):
            self.register_buffer(name, torch.tensor(array), persistent=False)

    def own_mask(self, mask: Tensor) -> Tensor:
        return mask[:, self.logits.to(mask.device)].all(2)

    def own_indices(self, discrete: Tensor) -> Tensor:
        return (discrete * self.strides).sum(1, keepdim=True)

    def env_indices(self, chosen: Tensor) -> Tensor:
        return self.parts.to(chosen.device)[chosen[:, 0]]

    def probabilities(self, outputs: Tensor, mask: Tensor | None, epsilon: Tensor) -> Tensor:
        holds = outputs.new_zeros(len(self.logits), self._env_logits).scatter_(1, self.logits, 1.0)
        return super().probabilities(outputs, mask, epsilon) @ holds


class SquashedGaussian(Head):
    """Reads the outputs as the means and then the log standard deviations of a Gaussian, whose draws tanh squashes.

    Its densities are those of actions from -1 to 1, so an entropy means the same whatever the env's bounds are.
    """

    stays_in_bounds = True

    def __init__(self, actions: Actions, log_std: float) -> None:
        super().__init__(actions, None)
        if actions.sizes or actions.unbounded:
            raise UsageError(f"a squashed Gaussian needs continuous actions with finite bounds, not {actions.space}.")
        self.outputs = 2 * actions.continuous
        self.log_std_offset = log_std

    def reparameterised(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Returns differentiable actions, [N, n], and their log-probabilities, given standard normal `noise` [n, N]."""
        mean, log_std = self.gaussian(outputs)
        unsquashed = mean + log_std.exp() * noise
        return unsquashed.tanh().T, _squashed_log_density(unsquashed, noise, log_std)

    def score(self, outputs: Tensor, actions: Mapping[str, Tensor], mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the log-probability of `actions`, and an estimate of the entropy from one draw."""
        mean, log_std = self.gaussian(outputs)
        unsquashed = actions["continuous"].T.clamp(-_LARGEST_SQUASHED, _LARGEST_SQUASHED).atanh()
        log_prob = _squashed_log_density(unsquashed, (unsquashed - mean) * (-log_std).exp(), log_std)
        return log_prob, -self.reparameterised(outputs, torch.randn_like(mean))[1]

    def mode(self, outputs: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        return {"continuous": outputs[: self.actions.continuous].tanh().T}

    def sample(
        self, outputs: Tensor, mask: Tensor | None, epsilon: Tensor, generator: torch.Generator | None = None
    ) -> dict[str, Tensor]:
        mean, log_std = self.gaussian(outputs)
        noise = torch.randn(mean.shape, generator=generator, device=mean.device)
        return self.explore(self.mode(mean + log_std.exp() * noise, mask), mask, epsilon, generator)

    def gaussian(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the means and the log standard deviations before the squashing, each [n, N]."""
        mean, log_std = outputs.chunk(2)
        return mean, (log_std + self.log_std_offset).clamp(*LOG_STD_RANGE)


def _squashed_log_density(unsquashed: Tensor, noise: Tensor, log_std: Tensor) -> Tensor:
    """Returns the log-density, [N], of the tanh of `unsquashed` [n, N], which is `noise` deviations from its mean."""
    log_slope = 2 * (math.log(2) - unsquashed - functional.softplus(-2 * unsquashed))  # log(1 - tanh^2), kept finite
    return (-0.5 * noise.square() - log_std - LOG_ROOT_2PI - log_slope).sum(0)


HEADS: dict[str, type[Head]] = {
    "auto": Head,
    "epsilon_greedy": EpsilonGreedy,
    "joint_epsilon_greedy": JointEpsilonGreedy,
    "squashed_gaussian": SquashedGaussian,
}
