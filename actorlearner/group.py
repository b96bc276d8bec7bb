"""Joins the learner ranks. Every rank makes the same calls in the same order. A group of one does nothing."""

import os
import socket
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
from actorlearner.transport import routes, wire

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

    def use_device(self, device: torch.device) -> None:
        """Says where this rank learns, before any tensor there is summed."""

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
    """Sums by NCCL if each rank has a card of its own, and else by gloo. The store tells who has failed."""

    def __init__(
        self, store: dist.Store, host: str, rank: int, size: int, timeout: float, waiting: Callable[[str], None]
    ) -> None:
        """Waits for all ranks and connects to them. `host` is rank 0's, as this rank knows it."""
        self.rank = rank
        self.size = size
        self._store = store
        self._timeout = timeout
        self._last_beat = 0.0
        self._last_asked = 0.0
        self._round = 0
        self._long_tasks = 0
        self._by_nccl = False
        self._summing = False  # stays set if a sum is given up
        store.set(f"host/{rank}", routes.resolve(host))
        self._await_all(waiting)
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
        # By default an error of NCCL's ends the process, before rank 0 can save.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
        with routes.gloo_interface([store.get(f"host/{each}").decode() for each in range(size)]):
            # A slow rank is waited for as long as it makes progress, so the back ends' own limit is out of the way.
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(days=1))

    def use_device(self, device: torch.device) -> None:
        # NCCL refuses two ranks on one card, and gloo takes no tensor that is on MPS.
        usable = device.type == "cuda" and dist.is_nccl_available()
        cards = self.gather(usable and f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}")
        self._by_nccl = all(cards) and len(set(cards)) == self.size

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
        with self._naming_dead_rank():
            self._wait(dist.broadcast(block, 0, async_op=True), block)
        return value if self.rank == 0 else wire.decode(msgpack.unpackb(block.numpy().data))

    def all_reduce_sum(self, local: Summable) -> Summable:
        summed = self._staged(torch.as_tensor(local).detach()).clone(memory_format=torch.contiguous_format)
        with self._naming_dead_rank():
            self._wait(dist.all_reduce(summed, async_op=True), summed)
        return summed.numpy() if isinstance(local, np.ndarray) else summed.to(local.device)

    @torch.no_grad()
    def broadcast_in_place(self, tensors: Iterable[Tensor]) -> None:
        tensors = [tensor for tensor in tensors if tensor.numel()]
        if len(set(self.gather(str([(each.shape, each.dtype) for each in tensors])))) > 1:
            raise RunFailed("the ranks have built different networks. Use the same code on every rank.")
        for tensor in tensors:
            data = self._staged(tensor.detach()).flatten().clone().view(torch.uint8)
            with self._naming_dead_rank():
                self._wait(dist.broadcast(data, 0, async_op=True), data)
            tensor.copy_(data.view(tensor.dtype).view(tensor.shape))

    def all_reduce_in_place(self, tensors: Sequence[Tensor]) -> None:
        buckets: list[list[Tensor]] = [[]]
        for tensor in tensors:
            if sum(each.nbytes for each in buckets[-1]) >= _BUCKET_BYTES:
                buckets.append([])
            buckets[-1].append(tensor)
        flats = [self._staged(torch.cat([tensor.flatten() for tensor in bucket])) for bucket in buckets]
        with self._naming_dead_rank():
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

    def reason_others_gave_up(self) -> str | None:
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

    def await_rank_0(self, patience: float) -> None:
        """Waits until rank 0 has left, or has been silent for `patience` seconds."""
        heard = (0, time.monotonic())
        with suppress(RuntimeError), self.without_timeout():
            while not self._store.check(["left/0"]) and time.monotonic() - heard[1] < patience:
                if (beats := self._count("beats/0")) != heard[0]:
                    heard = (beats, time.monotonic())
                time.sleep(0.05)

    def close(self) -> None:
        with suppress(RuntimeError, OSError):
            self._store.set(f"left/{self.rank}", "")
        if dist.is_initialized():
            if self._by_nccl and self._summing and dist.group.WORLD:
                dist.group.WORLD.abort()  # or its kernel would go on waiting, and hold the card
            # It waits for pending sums, which never end while another rank is stuck.
            closing = threading.Thread(target=dist.destroy_process_group, name="leaving the ranks", daemon=True)
            closing.start()
            closing.join(3)

    def _await_all(self, waiting: Callable[[str], None]) -> None:
        self.beat()
        start = time.monotonic()
        told = False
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
        with self._naming_dead_rank():
            self._wait(dist.all_gather(everyone, mine, async_op=True), mine)
        return [each.numpy().tobytes() for each in everyone]

    def _staged(self, tensor: Tensor) -> Tensor:
        """Returns a tensor on the device where it can be summed."""
        return tensor if self._by_nccl else tensor.cpu()

    def _wait(self, work: Any, tensor: Tensor) -> None:
        seen: dict[int, tuple[int, float]] = {}
        self._summing = True
        while True:
            if time.monotonic() - self._last_beat > 4 * _BEAT_SECONDS:  # the whole job was paused
                seen.clear()
            self.beat()
            if _completes(work, tensor):
                work.wait()  # which raises its error, if it has one
                self._summing = False
                return
            self._pass_on_failures()
            for rank, beats in self._beats().items():
                if rank not in seen or seen[rank][0] != beats:
                    seen[rank] = beats, time.monotonic()
            if stuck := [rank for rank, (_, since) in seen.items() if self._last_beat - since > self._timeout]:
                raise RankLost(f"{_named(stuck)} is stuck: no progress for {self._timeout:g} s (--rank-timeout).")

    @contextmanager
    def _naming_dead_rank(self) -> Iterator[None]:
        try:
            yield
        except RankLost:
            raise
        except RuntimeError as error:  # a connection broke: those who still beat are not the cause
            before = self._beats()
            until = time.monotonic() + 4 * _BEAT_SECONDS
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


def _completes(work: Any, tensor: Tensor) -> bool:
    """Waits a moment for a collective, and returns whether it is over."""
    if tensor.is_cpu:
        with suppress(RuntimeError):
            work.wait(timedelta(seconds=_BEAT_SECONDS))
        return work.is_completed()
    # Under NCCL a `wait` that times out aborts the group, and one without a limit holds the card's stream for good.
    deadline = time.monotonic() + _BEAT_SECONDS
    while not work.is_completed() and time.monotonic() < deadline:
        time.sleep(5e-5)
    return work.is_completed()


def _named(ranks: Sequence[int]) -> str:
    return f"rank {', '.join(map(str, ranks))}"
