"""The learner ranks. Every rank makes the same calls in the same order. A group of one does nothing."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any, TypeVar

import msgpack
import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist

from actorlearner.errors import RunFailed
from actorlearner.transport import wire

_BUCKET_BYTES = 2**24
_BEAT_SECONDS = 0.5
_FIRST_BYTES = 2048  # what `gather` carries without a second round
Summable = TypeVar("Summable", np.ndarray, Tensor)


class Group:
    """A group of one, which is also the interface of several."""

    rank = 0
    size = 1

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's value, which is plain data and NumPy arrays."""
        return [value]

    def all_reduce_sum(self, local: Summable) -> Summable:
        """Returns the sum of an array or a tensor over the ranks."""
        return local

    def all_reduce_in_place(self, tensors: Sequence[Tensor]) -> None:
        """Replaces each tensor by its sum over the ranks."""

    def broadcast_in_place(self, tensors: Iterable[Tensor]) -> None:
        """Gives each tensor the value that it has on rank 0."""

    def beat(self) -> None:
        """Tells the other ranks of progress. Cheap enough to call after every env step."""

    def broadcast(self, value: Any) -> Any:
        """Returns rank 0's value."""
        return value

    def finish_rollout(self, needed: int) -> None:
        """Says that this rank has its rollout of this round. Once `needed` ranks have, the others are late."""

    def is_late(self) -> bool:
        return False

    def fail(self, reason: str) -> None:
        """Leaves word for the others of why this rank is ending."""

    def without_timeout(self) -> AbstractContextManager:
        """Marks work that may take long without being stuck, such as reading or writing a checkpoint."""
        return nullcontext()

    def close(self) -> None:
        """Leaves the group."""


class RankLost(RunFailed):
    """Another rank is missing, dead or stuck."""


class Ranks(Group):
    """Tensors on a GPU are summed by NCCL, and all else by gloo. The store tells who is to blame for a failure."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float, waiting: Callable[[str], None]) -> None:
        self.rank = rank
        self.size = size
        self._store = store
        self._timeout = timeout
        self._last_beat = 0.0
        self._last_asked = 0.0
        self._round = 0
        self._long_tasks = 0
        self._await_all(waiting)
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
        # A slow rank is waited for as long as it makes progress, so gloo's own limit is out of the way.
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(days=1))

    def gather(self, value: Any) -> list[Any]:
        data = msgpack.packb(wire.encode(value))
        heads = self._all_gather(len(data).to_bytes(8, "little") + data[:_FIRST_BYTES], 8 + _FIRST_BYTES)
        sizes = [int.from_bytes(head[:8], "little") for head in heads]
        tails = [b""] * self.size
        if max(sizes) > _FIRST_BYTES:
            tails = self._all_gather(data[_FIRST_BYTES:], max(sizes) - _FIRST_BYTES)
        return [
            wire.decode(msgpack.unpackb((head[8:] + tail)[:size]))
            for head, tail, size in zip(heads, tails, sizes, strict=True)
        ]

    def broadcast(self, value: Any) -> Any:
        data = bytearray(msgpack.packb(wire.encode(value)) if self.rank == 0 else b"")
        size = self.gather(len(data))[0]
        block = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(size, dtype=torch.uint8)
        with self._blaming():
            self._wait(dist.broadcast(block, 0, async_op=True), block)
        return value if self.rank == 0 else wire.decode(msgpack.unpackb(block.numpy().data))

    def all_reduce_sum(self, local: Summable) -> Summable:
        summed = torch.as_tensor(local).detach().clone(memory_format=torch.contiguous_format)
        with self._blaming():
            self._wait(dist.all_reduce(summed, async_op=True), summed)
        return summed.numpy() if isinstance(local, np.ndarray) else summed

    @torch.no_grad()
    def broadcast_in_place(self, tensors: Iterable[Tensor]) -> None:
        tensors = [tensor for tensor in tensors if tensor.numel()]
        if len(set(self.gather(str([(each.shape, each.dtype) for each in tensors])))) > 1:
            raise RunFailed("the ranks have built different networks. Use the same code on every rank.")
        for tensor in tensors:
            data = tensor.detach().flatten().clone().view(torch.uint8)
            with self._blaming():
                self._wait(dist.broadcast(data, 0, async_op=True), data)
            tensor.copy_(data.view(tensor.dtype).view(tensor.shape))

    def all_reduce_in_place(self, tensors: Sequence[Tensor]) -> None:
        buckets: list[list[Tensor]] = [[]]
        for tensor in tensors:
            if sum(each.nbytes for each in buckets[-1]) >= _BUCKET_BYTES:
                buckets.append([])
            buckets[-1].append(tensor)
        flats = [torch.cat([tensor.flatten() for tensor in bucket]) for bucket in buckets]
        with self._blaming():
            works = [dist.all_reduce(flat, async_op=True) for flat in flats]
            for bucket, flat, work in zip(buckets, flats, works, strict=True):
                self._wait(work, flat)
                for tensor, summed in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
                    tensor.copy_(summed.view(tensor.shape))

    def beat(self) -> None:
        if time.monotonic() - self._last_beat >= _BEAT_SECONDS:
            self._last_beat = time.monotonic()
            self._count(f"beats/{self.rank}", 1)

    @contextmanager
    def without_timeout(self) -> Iterator[None]:  # type: ignore[override]
        self._long_tasks += 1
        try:
            yield
        finally:
            self._long_tasks -= 1

    def verdict(self) -> str | None:
        """Says why the others have given up, if this rank has stopped making progress. Another thread polls it."""
        with suppress(RankLost, RuntimeError):
            if self._long_tasks:
                self.beat()
        if time.monotonic() - self._last_beat > self._timeout:
            try:
                self._pass_on_failures()
            except RuntimeError as error:
                return str(error) if isinstance(error, RankLost) else None
        return None

    def finish_rollout(self, needed: int) -> None:
        if self._count("finished", 1) == self._round * self.size + needed:
            self._store.set(f"enough/{self._round}", "")
            self._store.delete_key(f"enough/{self._round - 1}")
        self._round += 1

    def is_late(self) -> bool:
        if time.monotonic() - self._last_asked < 1e-3:
            return False
        self._last_asked = time.monotonic()
        return self._store.check([f"enough/{self._round}"])

    def _count(self, name: str, add: int = 0) -> int:
        try:
            return self._store.add(name, add)
        except (RuntimeError, OSError):
            raise RankLost("rank 0 has died, or the launcher that holds the ranks' store has.") from None

    def fail(self, reason: str) -> None:
        with suppress(RuntimeError, OSError):
            self._store.set(f"failed/{self.rank}", reason)

    def close(self) -> None:
        if dist.is_initialized():
            # It waits for pending sums, which never end while another rank is stuck.
            closing = threading.Thread(target=dist.destroy_process_group, name="leaving the ranks", daemon=True)
            closing.start()
            closing.join(3)

    def _await_all(self, waiting: Callable[[str], None]) -> None:
        self.beat()
        start, told = time.monotonic(), False
        while missing := [rank for rank, beats in self._beats().items() if not beats]:
            self._pass_on_failures()
            if time.monotonic() - start > self._timeout:
                raise RankLost(
                    f"{_named(missing)} of {self.size} is missing after {self._timeout:g} s. Start as many tasks as "
                    "--learners, or raise --rank-timeout."
                )
            if time.monotonic() - start > 5 and not told:
                waiting(f"waiting for {_named(missing)} of {self.size} to start")
                told = True
            time.sleep(0.02)

    def _all_gather(self, data: bytes, size: int) -> list[bytes]:
        mine = torch.frombuffer(bytearray(data.ljust(size, b"\0")), dtype=torch.uint8)
        everyone = [torch.empty_like(mine) for _ in range(self.size)]
        with self._blaming():
            self._wait(dist.all_gather(everyone, mine, async_op=True), mine)
        return [each.numpy().tobytes() for each in everyone]

    def _wait(self, work: Any, tensor: Tensor) -> None:
        if not tensor.is_cpu:
            work.wait()  # only the GPU's stream waits
            return
        seen: dict[int, tuple[int, float]] = {}
        while True:
            if time.monotonic() - self._last_beat > 4 * _BEAT_SECONDS:  # the whole job was paused
                seen.clear()
            self.beat()
            try:
                work.wait(timedelta(seconds=_BEAT_SECONDS))
                return
            except RuntimeError:
                if work.is_completed():
                    work.wait()
                    return
            self._pass_on_failures()
            for rank, beats in self._beats().items():
                if rank not in seen or seen[rank][0] != beats:
                    seen[rank] = beats, time.monotonic()
            if stuck := [rank for rank, (_, since) in seen.items() if self._last_beat - since > self._timeout]:
                raise RankLost(f"{_named(stuck)} is stuck: no progress for {self._timeout:g} s (--rank-timeout).")

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except RankLost:
            raise
        except RuntimeError as error:  # a connection broke: those who still beat are not the cause
            before, until = self._beats(), time.monotonic() + 4 * _BEAT_SECONDS
            while time.monotonic() < until:
                self._pass_on_failures()
                self.beat()
                time.sleep(0.05)
            dead = [rank for rank, beats in self._beats().items() if beats == before[rank]]
            raise RankLost(f"{_named(dead)} has died." if dead else f"the ranks lost touch: {error}") from None

    def _beats(self) -> dict[int, int]:
        return {rank: self._count(f"beats/{rank}") for rank in range(self.size) if rank != self.rank}

    def _pass_on_failures(self) -> None:
        for rank in self._beats():
            if self._store.check([f"failed/{rank}"]):
                raise RankLost(self._store.get(f"failed/{rank}").decode())


def _named(ranks: Sequence[int]) -> str:
    return f"rank {', '.join(map(str, ranks))}"
