"""Draws sequences from replay for a recurrent core, with stored states and a burn-in (Kapturowski et al. 2019)."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from actorlearner.algorithms.feeds.buffer import Buffer
from actorlearner.algorithms.feeds.sampler import DRAWN_AT_ONCE, TransitionSampler
from actorlearner.algorithms.feeds.samples import Sequences, Transitions
from actorlearner.algorithms.feeds.streams import NOWHERE, Streams


@dataclass(frozen=True)
class SequenceSampler(TransitionSampler):
    """Draws steps as its parent does, and gives the transitions of the whole sequence around each.

    Sequences begin `burn_in` steps after each stored state, so every step lies in one.
    """

    length: int  # the steps of a sequence that are learned from
    burn_in: int

    def draw(self, buffer: Buffer, count: int, together: int) -> Iterator[Transitions]:
        """Yields `count` minibatches, always one by one."""
        streams = buffer.streams
        assert streams
        for first in range(0, count, DRAWN_AT_ONCE):
            starts, distances = self._draw_starts(buffer, streams, min(DRAWN_AT_ONCE, count - first))
            # Each sequence learns from the `length` steps before its end, and the last one's window looks further.
            ends = distances + self.length - (distances - self.burn_in) % self.length
            steps = streams.onwards(starts, ends.max() + self.n_step - 1)
            for index, each in enumerate(ends):
                yield self._minibatch(buffer, streams, steps[: each.max() + self.n_step - 1, index], each)

    def _draw_starts(self, buffer: Buffer, streams: Streams, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Draws [count, B] steps. Returns where the core must start for each, and how many steps earlier that is."""
        while True:
            drawn = buffer.sample((count, self.size // self.length), self.rng)
            starts, distances = streams.starts(drawn, self.burn_in)
            if buffer.has_frames(starts):
                return starts, distances
            buffer.forget_lost_frames()

    def _minibatch(self, buffer: Buffer, streams: Streams, steps: np.ndarray, ends: np.ndarray) -> Transitions:
        """Returns the transitions of the last `length` of `steps` [K, B] before each column's end, [B]."""
        index = np.arange(len(steps))[:, None]
        learned = (ends - self.length <= index) & (index < ends) & (steps != NOWHERE)
        columns = learned.nonzero()[1]
        transitions = self._gather(buffer, steps[learned][None], columns)
        places, resets, times = lay_out(steps, buffer.successor)
        window_lengths = buffer.window(steps[learned], self.n_step)[1].argmax(0) + 1
        rows = times[learned] * len(ends) + columns
        with self.mover.moving() as move:
            sequences = Sequences(
                obs={key: move(array) for key, array in buffer.observations(places.ravel()).items()},
                state=move(streams.states(steps[0])),
                resets=torch.from_numpy(resets),
                rows=move(rows),
                next_rows=move(rows + window_lengths * len(ends)),
            )
        return transitions._replace(sequences=sequences)


def lay_out(steps: np.ndarray, successor: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the places of the observations that a core runs and its resets, [T, B], and the time of each step.

    `steps` [K, B] follow each other. Unless a step terminates, its true successor comes next, so a final observation
    has a time of its own, and the state is cleared only after it. Short columns are padded with their first place.
    """
    is_step = steps != NOWHERE
    following = np.concatenate([steps[1:], np.full_like(steps[:1], NOWHERE)])
    successors = successor[steps]
    is_cut = is_step & (successors != following)
    has_final = is_cut & (successors != steps)
    times = np.arange(len(steps))[:, None] + has_final.cumsum(0) - has_final
    columns = np.broadcast_to(np.arange(steps.shape[1]), steps.shape)
    places = np.tile(steps[0], (times[is_step].max() + 2, 1))
    places[times[is_step], columns[is_step]] = steps[is_step]
    places[times[has_final] + 1, columns[has_final]] = successors[has_final]
    resets = np.zeros(places.shape, bool)
    resets[(times + has_final)[is_step], columns[is_step]] = (is_cut & (following != NOWHERE))[is_step]
    return places, resets, times
