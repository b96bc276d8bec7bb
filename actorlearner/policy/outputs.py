"""Defines what a policy makes of observations."""

from dataclasses import dataclass

from torch import Tensor

from actorlearner.errors import UsageError


@dataclass
class Output:
    """Is what `Policy.forward` returns."""

    outputs: Tensor  # [outputs, N]
    values: Tensor  # [N]
    state: Tensor  # [B, S]
    features: Tensor | None  # [N, F]; a network of the user's own shows none


@dataclass
class Outputs:
    """Shows a forward pass with the leading axes of its observations, such as [T, B]."""

    flat: Output
    shape: tuple[int, ...]

    @property
    def outputs(self) -> Tensor:
        """Returns the head's inputs, [..., outputs]: logits and then means, or action values."""
        return self.flat.outputs.T.reshape(*self.shape, -1)

    @property
    def values(self) -> Tensor:
        return self.flat.values.view(self.shape)

    @property
    def features(self) -> Tensor:
        """Returns the last hidden layer, [..., F], in fp32. With a separate critic it is the actor's."""
        if self.flat.features is None:
            raise UsageError("a network given by --policy shows no features. Give it as --encoder instead.")
        return self.flat.features.float().reshape(*self.shape, -1)

    @property
    def state(self) -> Tensor:
        """Returns the recurrent state after the last step, [B, S]."""
        return self.flat.state


@dataclass
class ScoredOutputs(Outputs):
    """Adds the log-probabilities of a batch's actions, and the entropies."""

    log_prob: Tensor
    entropy: Tensor
    # The values of the last and the final observations, [B + K], if the same pass has computed them.
    bootstrap_values: Tensor | None = None
