"""Draws actions from a network's outputs [outputs, N], in NumPy, which is faster than torch at these sizes."""

from collections.abc import Mapping

import numpy as np

from actorlearner.policy.heads import ILLEGAL, LARGEST_OUTPUT, LOG_ROOT_2PI, LOG_STD_RANGE, Head

_NOISE = 2**14  # numbers that are drawn at once


def bounded(outputs: np.ndarray) -> np.ndarray:
    """Makes outputs finite, as `heads.bounded` does."""
    if np.vdot(outputs, outputs) < LARGEST_OUTPUT**2:
        return outputs
    return np.nan_to_num(outputs).clip(-LARGEST_OUTPUT, LARGEST_OUTPUT)


class Sampler:
    """Acts as a built-in head does. Outputs must be `bounded`. Masks are [N, logits], and actions [N, n]."""

    def __init__(self, head: Head, rng: np.random.Generator) -> None:
        self._actions = head.actions
        self._rng = rng
        self._padding = None if head.cells is None else (head.cells.cpu().numpy(), head.real.cpu().numpy())
        self._noise = np.zeros(0, np.float32)

    def draw(
        self, outputs: np.ndarray, mask: np.ndarray | None, log_std: np.ndarray | None, epsilon: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        """Draws actions or, with `epsilon`, takes the best but for that chance of a random legal one."""
        actions = {}
        if self._actions.sizes:
            logits = self._choices(outputs, mask)
            if epsilon is None:
                logits = logits + self._gumbel(logits)
            elif (explore := self._rng.random(logits.shape[-1]) < epsilon).any():
                logits = np.where(explore & (logits != np.float32(ILLEGAL)), self._gumbel(logits), logits)
            actions["discrete"] = logits.argmax(1).T
        if log_std is not None:
            means = actions["continuous"] = outputs[self._actions.logits :].T
            if epsilon is None:
                noise = self._rng.standard_normal(means.shape, np.float32)
                actions["continuous"] = means + noise * np.exp(log_std.clip(*LOG_STD_RANGE))
        return actions

    def log_prob(
        self,
        outputs: np.ndarray,
        mask: np.ndarray | None,
        log_std: np.ndarray | None,
        actions: Mapping[str, np.ndarray],
    ) -> np.ndarray:
        found = np.zeros(outputs.shape[1], np.float32)
        if self._actions.sizes:
            logits = self._choices(outputs, mask)
            logits = logits - logits.max(1, keepdims=True)
            chosen = np.take_along_axis(logits, actions["discrete"].T[:, None], 1)[:, 0]
            found += (chosen - np.log(np.exp(logits).sum(1))).sum(0)
        if log_std is not None:
            log_std = log_std.clip(*LOG_STD_RANGE)
            noise = (actions["continuous"] - outputs[self._actions.logits :].T) * np.exp(-log_std)
            found -= (0.5 * noise * noise + (log_std + LOG_ROOT_2PI)).sum(1)
        return found

    def _choices(self, outputs: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        logits = outputs[: self._actions.logits]
        if mask is not None:
            logits = np.where(mask.T, logits, np.float32(ILLEGAL))
        if self._padding is None:
            return logits.reshape(len(self._actions.sizes), -1, logits.shape[-1])
        cells, real = self._padding
        return np.where(real, logits[cells], np.float32(ILLEGAL))

    def _gumbel(self, like: np.ndarray) -> np.ndarray:
        """Returns finite noise that, added to logits, makes the largest a draw from their softmax."""
        if len(self._noise) < like.size:
            uniform = self._rng.random(max(_NOISE, like.size), np.float32)
            self._noise = -np.log(-np.log(np.maximum(uniform, np.float32(2**-25))))
        noise, self._noise = self._noise[: like.size], self._noise[like.size :]
        return noise.reshape(like.shape)
