"""Finds the later steps of a step's episode, which lie all over the replay buffer."""

from collections.abc import Mapping
from itertools import chain

import numpy as np

from actorlearner.data.rollout import Rollout

# A longer episode is listed in pieces of this many steps, so that one which never ends is listed too.
LONGEST = 1000


class EpisodeIndex:
    """Lists the rows of each episode side by side, in a ring, once the episode has ended or been broken off."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._ring = np.zeros(capacity, np.int32)  # places of the buffer
        self._entry = np.zeros(capacity, np.int32)  # for each place, where it stands in the ring
        self._left = np.zeros(capacity, np.int32)  # and its episode's steps from it on; 0 if it is not listed
        self._listed = 0
        self._open: dict[int, list[int]] = {}  # the serials of each slot's episode so far

    def add(self, rollout: Rollout, serials: np.ndarray, follows: np.ndarray, fresh: np.ndarray, written: int) -> None:
        """Takes in the steps' `serials`, [T, B], and whether each `follows` its slot's last one.

        The places `fresh` have just been overwritten, and the buffer has now `written` so many rows.
        """
        self._left[fresh] = 0
        done = []
        grids = (rollout.valid, serials, follows, rollout.terminated | rollout.truncated)
        for slot, *column in zip(rollout.slots.tolist(), *(grid.T.tolist() for grid in grids), strict=True):
            episode = self._open.get(slot, [])
            for is_valid, serial, is_next, ends in zip(*column, strict=True):
                if not is_valid:
                    continue
                if episode and not is_next:
                    done.append(episode)
                    episode = []
                episode.append(serial)
                if ends or len(episode) == LONGEST:
                    done.append(episode)
                    episode = []
            self._open[slot] = episode
        if done:
            self._list(done, written - self._capacity)

    def _list(self, episodes: list[list[int]], oldest: int) -> None:
        serials = np.fromiter(chain(*episodes), np.int64)
        lengths = np.array([len(each) for each in episodes])
        left = lengths.cumsum().repeat(lengths) - np.arange(len(serials))
        places = serials[serials >= oldest] % self._capacity
        left = left[serials >= oldest]
        entries = np.arange(self._listed, self._listed + len(places)) % self._capacity
        self._ring[entries] = places
        self._entry[places] = entries
        self._left[places] = left
        self._listed += len(places)

    def has(self, places: np.ndarray) -> np.ndarray:
        """Says which steps are listed. The ring loses an episode from its start, so their later steps are too."""
        return (self._left.take(places) > 0) & (self._ring.take(self._entry.take(places)) == places)

    def later(self, places: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draws for each listed step one of its episode, evenly from itself to the last."""
        ahead = (rng.random(len(places)) * self._left.take(places)).astype(np.int64)
        return self._ring.take((self._entry.take(places) + ahead) % self._capacity)

    def state(self) -> dict[str, np.ndarray]:
        unfinished = np.array([(slot, serial) for slot, episode in self._open.items() for serial in episode], np.int64)
        arrays = {"episodes.ring": self._ring, "episodes.entry": self._entry, "episodes.left": self._left}
        return arrays | {"episodes.listed": np.array(self._listed), "episodes.open": unfinished.reshape(-1, 2)}

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        self._ring[:] = saved["episodes.ring"]
        self._entry[:] = saved["episodes.entry"]
        self._left[:] = saved["episodes.left"]
        self._listed = int(saved["episodes.listed"])
        for slot, serial in saved["episodes.open"].tolist():
            self._open.setdefault(slot, []).append(serial)
