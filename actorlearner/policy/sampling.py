"""Draws actions from a network's outputs [outputs, N], in NumPy, which is faster than torch at these sizes."""

import numpy as np

from actorlearner.policy.distributions import ILLEGAL, LOG_ROOT_2PI, LOG_STD_RANGE, padding
from actorlearner.spaces.actions import Actions

_LARGEST = 1e15


class Sampler:
    def __init__(self, actions: Actions, rng: np.random.Generator) -> None:
        self._actions, self._rng, self._padding = actions, rng, padding(actions)

    def draw(
        self, outputs: np.ndarray, mask: np.ndarray | None, log_std: np.ndarray | None, epsilon: np.ndarray | None
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Actions [N, n] and their log-probabilities [N].

        With `epsilon`, they are the best actions but for that chance of a random legal one, and have no probability.
        """
        if not np.abs(outputs).max() < _LARGEST:  # a policy that has diverged must still act inside the space
            outputs = np.nan_to_num(outputs).clip(-_LARGEST, _LARGEST)
        actions, count = {}, outputs.shape[1]
        log_prob = np.zeros(count, np.float32)
        if self._actions.sizes:
            logits = self._choices(outputs, mask)
            if epsilon is None:
                chosen, log_prob = self._categorical(logits)
            else:
                chosen = logits.argmax(1)
                if (explore := self._rng.random(count) < epsilon).any():
                    chosen[:, explore] = self._categorical(
                        np.where(logits[..., explore] == np.float32(ILLEGAL), ILLEGAL, 0)
                    )[0]
            actions["discrete"] = chosen.T
        if log_std is not None:
            means = outputs[self._actions.logits :].T
            actions["continuous"] = means
            if epsilon is None:
                log_std = log_std.clip(*LOG_STD_RANGE)
                noise = self._rng.standard_normal(means.shape, np.float32)
                actions["continuous"] = means + noise * np.exp(log_std)
                log_prob = log_prob - (0.5 * noise * noise + (log_std + LOG_ROOT_2PI)).sum(1)
        return actions, log_prob

    def _choices(self, outputs: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        logits = outputs[: self._actions.logits]
        if mask is not None:
            logits = np.where(mask.T, logits, np.float32(ILLEGAL))
        if self._padding is None:
            return logits.reshape(len(self._actions.sizes), -1, logits.shape[-1])
        cells, real = self._padding
        return np.where(real, logits[cells], np.float32(ILLEGAL))

    def _categorical(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        choices, _, count = logits.shape
        logits = logits - logits.max(1, keepdims=True)
        cumulative = np.exp(logits).cumsum(1)
        totals = cumulative[:, -1]
        # In (0, total], so the first entry that reaches it has a probability above zero.
        level = totals * (1 - self._rng.random((choices, count), np.float32))
        chosen = (cumulative < level[:, None]).sum(1)
        log_probs = logits[np.arange(choices)[:, None], chosen, np.arange(count)] - np.log(totals)
        return chosen, log_probs.sum(0)
