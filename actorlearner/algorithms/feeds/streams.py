"""Keeps what a recurrent core needs of replay: the order of each slot's steps, and the states that actors had."""

from collections.abc import Mapping

import numpy as np

from actorlearner.data.rollout import Rollout

NOWHERE = -1


class Streams:
    """Links each step of the buffer to its slot's next one, also across episodes, and stores a state for each rollout.

    A stream is broken where a rollout was lost in mid-episode. The first step of every stream has a state.
    """

    def __init__(self, capacity: int, state_size: int) -> None:
        self._state_size = state_size
        self._before = np.full(capacity, NOWHERE, np.int32)  # places of the buffer, as all that follow
        self._after = np.full(capacity, NOWHERE, np.int32)
        self._has_state = np.zeros(capacity, bool)
        self._states: dict[int, np.ndarray] = {}  # that met the observation in a place
        self._newest = np.zeros(0, np.int64)  # each slot's last step

    def add(self, rollout: Rollout, places: np.ndarray, joined: np.ndarray) -> None:
        """Takes in the steps' `places`, [T, B], and which columns have `joined` their slot's last step."""
        if (missing := rollout.slots.max() + 1 - len(self._newest)) > 0:
            self._newest = np.pad(self._newest, (0, missing), constant_values=NOWHERE)
        columns, times = rollout.valid.T.nonzero()
        steps = places[times, columns]
        is_first = np.diff(columns, prepend=-1) != 0
        is_last = np.diff(columns, append=-1) != 0
        held = columns[is_first]
        slots = rollout.slots[held]
        states = np.where(rollout.valid[0, held, None], rollout.state[held], 0)  # a row that is no step clears it
        follows = joined[held] | ~states.any(1)  # a cleared state may follow any step
        before = np.roll(steps, 1)
        before[is_first] = np.where(follows, self._newest[slots], NOWHERE)
        self._before[steps] = before
        self._after[before[before != NOWHERE]] = steps[before != NOWHERE]
        self._newest[slots] = steps[is_last]
        self._store(steps[is_first], states)

    def _store(self, places: np.ndarray, states: np.ndarray) -> None:
        self._has_state[places] = True
        self._states.update(zip(places.tolist(), map(np.copy, states), strict=True))

    def remove(self, places: np.ndarray) -> np.ndarray:
        """Removes the oldest steps of streams, and those after them up to the next state. Returns all their places."""
        for place in places[self._has_state[places]].tolist():
            del self._states[place]
        self._has_state[places] = False
        removed = [places]
        while len(places):
            following = self._after[places]
            following = following[following != NOWHERE]
            self._after[places] = NOWHERE
            self._before[following] = NOWHERE
            places = following[~self._has_state[following]]
            removed.append(places)
        places = np.unique(np.concatenate(removed))
        self._newest[np.isin(self._newest, places)] = NOWHERE
        return places

    def starts(self, places: np.ndarray, least: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns for each step the nearest one with a state that is at `least` so far back, and how far back it is.

        Where a stream is too short for that, it is the stream's first step.
        """
        distances = np.zeros(places.shape, np.int64)
        while True:
            before = self._before[places]
            goes_back = (before != NOWHERE) & ((distances < least) | ~self._has_state[places])
            if not goes_back.any():
                return places, distances
            places = np.where(goes_back, before, places)
            distances += goes_back

    def onwards(self, starts: np.ndarray, count: int) -> np.ndarray:
        """Returns `count` steps in a row from each start, [count, ...], with `NOWHERE` beyond the end of a stream."""
        steps = [starts]
        for _ in range(count - 1):
            steps.append(np.where(steps[-1] == NOWHERE, NOWHERE, self._after[steps[-1]]))
        return np.stack(steps)

    def states(self, starts: np.ndarray) -> np.ndarray:
        """Returns the stored states of these steps, [N, S]."""
        return np.array([self._states[place] for place in starts.tolist()], np.float32).reshape(-1, self._state_size)

    def state(self) -> dict[str, np.ndarray]:
        starts = np.flatnonzero(self._has_state)
        return {
            "streams.before": self._before,
            "streams.after": self._after,
            "streams.newest": self._newest,
            "streams.starts": starts,
            "streams.states": self.states(starts),
        }

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        self._before[:] = saved["streams.before"]
        self._after[:] = saved["streams.after"]
        self._newest = saved["streams.newest"].copy()
        self._store(saved["streams.starts"], saved["streams.states"])
