"""Makes tensor envs. A run makes its env once, since a simulator takes long to start and may allow no second copy."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager

import torch

from actorlearner import processes
from actorlearner.config.schema import Config, EnvConfig
from actorlearner.data.spaces import Spaces
from actorlearner.envs import backends
from actorlearner.envs.adapters.adapter import Closers
from actorlearner.envs.adapters.vector import VectorAdapter
from actorlearner.envs.identity import ActorIdentity
from actorlearner.envs.stalls import close_in_time
from actorlearner.envs.tensor.batch import TensorBatch
from actorlearner.envs.tensor.interfaces import adapted, require_factory
from actorlearner.errors import UsageError

# One entry for each open `keeping_probe`: the batch that was probed in it, under the number of envs and their device.
_kept: list[dict[tuple[int, str], TensorBatch]] = []


@contextmanager
def keeping_probe() -> Iterator[None]:
    """Has `probe` leave its envs open for this process to train on, and closes them if it does not."""
    _kept.append({})
    try:
        yield
    finally:
        for batch in _kept.pop().values():
            batch.close()


def probe(config: Config, device: torch.device) -> Spaces:
    """Returns the spaces of the envs that rank 0 would make."""
    identity, size = ActorIdentity(device=str(device)), config.actor.envs_per_actor
    offered = {"device": identity.device, "env_index": identity.first_env_index(config)}
    processes.seed_globals(seed := identity.first_seed(config))  # a simulator may randomise itself as it is made
    with backends.starting(config.env), ExitStack() as opened:
        batch = opened.enter_context(closing(_make(config.env, size, offered)))
        batch.reset(seed)
        if _kept:
            _kept[-1][size, identity.device] = batch
            opened.pop_all()
    return batch.spaces


def open_batch(config: EnvConfig, size: int, offered: Mapping[str, object]) -> TensorBatch:
    """Returns `size` envs on the device in `offered`: those of the probe, or else new ones."""
    probed = _kept[-1].pop((size, str(offered["device"])), None) if _kept else None
    return probed or _make(config, size, offered)


def _make(config: EnvConfig, size: int, offered: Mapping[str, object]) -> TensorBatch:
    require_factory(config)
    maker = backends.maker_for(config, offered)
    env = maker.vector(size)
    closers: Closers = [env.close] if hasattr(env, "close") else []
    try:
        if getattr(env, "num_envs", size) != size:
            raise UsageError(
                f"env {maker.name} was asked for num_envs={size}, and has {env.num_envs}. "
                f"Make as many as are asked for, or give --envs-per-actor {env.num_envs}."
            )
        adapter = VectorAdapter(adapted(env), size, for_training=True)
        device = torch.device(str(offered["device"]))
        return TensorBatch(adapter, backends.spaces_of(adapter, maker, config), closers, device)
    except BaseException:
        close_in_time(closers)
        raise
