"""Holds the episodes of a teacher, and reads and writes them as Minari datasets."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from actorlearner.config import imports
from actorlearner.data.spaces import Spaces
from actorlearner.data.spaces.actions import Actions
from actorlearner.data.spaces.description import spell, walk
from actorlearner.data.spaces.observations import MASK
from actorlearner.envs.adapters.infos import numbers_in
from actorlearner.envs.adapters.step_arrays import stacked
from actorlearner.envs.single import Moment
from actorlearner.errors import UsageError

_STORED_SPACES = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Text")


class Demonstration(NamedTuple):
    """Holds one episode of T steps. Observations and actions are batches, nested as their spaces are."""

    observations: Any  # [T + 1]
    actions: Any  # [T]
    rewards: np.ndarray
    terminations: np.ndarray
    infos: Mapping[str, np.ndarray]  # numbers and the action mask, each [T + 1], by their flat names
    seed: int | None = None

    @classmethod
    def of(cls, moments: Sequence[Moment], spaces: Spaces, seed: int) -> "Demonstration":
        """Takes an episode as it was played. Actions are moved into their bounds."""
        steps = moments[1:]
        numbers = [numbers_in(each.info) for each in moments]
        keys = dict.fromkeys(key for each in numbers for key in each)
        infos = {key: np.array([each.get(key, np.nan) for each in numbers]) for key in keys}
        if moments[0].mask is not None:
            infos[MASK] = np.stack([spaces.actions.flat_mask(each.mask) for each in moments])
        return cls(
            observations=stacked(spaces.observation_space, [each.observation for each in moments]),
            actions=_clipped(stacked(spaces.action_space, [each.action for each in steps]), spaces.actions),
            rewards=np.array([each.reward for each in steps]),
            terminations=np.array([each.terminated for each in steps]),
            infos=infos,
            seed=seed,
        )


def _clipped(batch: Any, actions: Actions) -> object:
    def part(path: tuple[Any, ...]) -> np.ndarray:
        values, space = reduce(getitem, path, batch), actions.parts[path]
        return values.clip(space.low, space.high) if path in actions.affine else values

    return actions.nest(part, actions.space)


def read(path: Path) -> Iterator[Demonstration]:
    """Yields the episodes of the dataset in a folder, or in its `data`."""
    imports.require_extra("demos", "--demos", "minari")
    from minari import MinariDataset
    from minari.dataset.minari_storage import MinariStorage

    data = next((each for each in (path / "data", path) if (each / "metadata.json").is_file()), None)
    if data is None:
        raise UsageError(
            f"--demos: there is no Minari dataset at {path}. Name its folder, which for one that Minari has "
            "downloaded lies under ~/.minari/datasets."
        )
    try:
        if not {"observation_space", "action_space"} <= MinariStorage.read_raw_metadata(data).keys():
            raise ValueError("it lacks its spaces, and Minari would run the code that it names to find them")
        for each in MinariDataset(data).iterate_episodes():
            infos = dict(_flat(each.infos or {}))
            yield Demonstration(each.observations, each.actions, each.rewards, each.terminations, infos)
    except (OSError, ValueError, KeyError, AssertionError, ImportError) as error:
        raise UsageError(f"--demos: Minari cannot read {path}: {type(error).__name__}: {error}.") from None


def _flat(infos: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    for key, values in infos.items():
        if isinstance(values, Mapping):
            yield from _flat(values, f"{prefix}{key}/")
        else:
            yield prefix + key, np.asarray(values)


def write(folder: Path, episodes: Iterable[Demonstration], spaces: Spaces, name: str, author: str) -> None:
    """Fills an empty folder with a dataset of this `name`, played by this `author`."""
    from minari import __version__
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    for path, part in walk(spaces.observation_space):
        if not any(kind.__name__ in _STORED_SPACES for kind in type(part).__mro__):
            raise UsageError(
                f"{spell('observation', path)} is a {type(part).__name__}, which Minari cannot store. "
                "Give the player as --teacher, which needs no dataset."
            )
    data = folder.absolute() / "data"  # Minari loses its way with a relative path
    storage = MinariStorage.new(data, spaces.observation_space, spaces.action_space, jpeg_encoding=False)
    storage.update_metadata({"dataset_id": name, "minari_version": __version__, "algorithm_name": author})
    for each in episodes:
        truncations = np.arange(len(each.rewards)) == len(each.rewards) - 1
        columns: dict[str, Any] = each._asdict() | {"truncations": truncations > each.terminations}
        storage.update_episodes([EpisodeBuffer(**columns)])
