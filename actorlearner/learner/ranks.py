"""Joins several learner ranks through torch.distributed, and names one that is missing, dead or stuck."""

import logging
import os
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn

import msgpack
import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist

from actorlearner.algorithms.group import Group, RankLost, Summable
from actorlearner.errors import RunFailed
from actorlearner.processes.liveness import Silence, Watchdog
from actorlearner.transport import routes, wire

log = logging.getLogger(__name__)
_BUCKET_BYTES = 2**24
_BEAT_SECONDS = 0.5
_FIRST_BYTES = 2048  # what `gather` carries without a second round
_GRACE_SECONDS = 10.0  # for a stuck rank that has been interrupted to get going again


class Ranks(Group):
    """Sums by NCCL if each rank has a card of its own, and else by gloo. The store tells who has failed."""

    def __init__(self, store: dist.Store, host: str, rank: int, size: int, timeout: float) -> None:
        """Waits for all ranks and connects to them. `host` is rank 0's, as this rank knows it."""
        self.rank = rank
        self.size = size
        self._store = store
        self._timeout = timeout
        self._silence = Silence()  # of this rank
        self._others_gave_up = ""  # their reason
        self._last_beat = 0.0
        self._last_asked = 0.0
        self._round = 0
        self._long_tasks = 0
        self._by_nccl = False
        self._summing = False  # stays set if a sum is given up
        store.set(f"host/{rank}", routes.resolve(host))
        self._await_all()
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
        # By default, and as torchrun sets it, an error of NCCL's ends the process before rank 0 can save.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
        with routes.gloo_interface([store.get(f"host/{each}").decode() for each in range(size)]):
            # A slow rank is waited for as long as it makes progress, so the back ends' own limit is out of the way.
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(days=1))

    def use_device(self, device: torch.device) -> None:
        # NCCL refuses two ranks on one card, and gloo takes no tensor that is on MPS.
        usable = device.type == "cuda" and dist.is_nccl_available()
        cards = self.gather(usable and f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}")
        self._by_nccl = all(cards) and len(set(cards)) == self.size

    def gather(self, value: object) -> list[Any]:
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

    def broadcast(self, value: object) -> Any:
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
            self._silence.beat()
            self._count(f"beats/{self.rank}", 1)

    @contextmanager
    def without_timeout(self) -> Iterator[None]:
        self._long_tasks += 1
        try:
            yield
        finally:
            self._long_tasks -= 1

    def watchdog(self) -> Watchdog:
        """Returns what interrupts this rank once the others have given up on it, so that rank 0 saves."""

        def interrupt(frame: object) -> NoReturn:
            raise RankLost(self._others_gave_up)

        def end_process() -> NoReturn:
            log.error(f"{self._others_gave_up} It cannot be interrupted, and ends without saving.")
            os._exit(1)

        return Watchdog("watchdog", self._is_given_up, interrupt, _GRACE_SECONDS, end_process)

    def _is_given_up(self) -> bool:
        """Returns whether this rank has stopped making progress, and another has failed or said so."""
        with suppress(RuntimeError):
            if self._long_tasks:
                self.beat()
        with suppress(RuntimeError):
            try:
                if self._silence.seconds() > self._timeout:
                    self._pass_on_failures()
            except RankLost as error:
                self._others_gave_up = str(error)
                return True
        return False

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
        """Leaves word for the others of why this rank is ending."""
        with suppress(RuntimeError, OSError):
            self._store.set(f"failed/{self.rank}", reason)

    def await_rank_0(self, patience: float) -> None:
        """Waits until rank 0 has left, or has been silent for `patience` seconds."""
        silence = Silence()
        with suppress(RuntimeError), self.without_timeout():
            while not self._store.check(["left/0"]) and silence.seconds(self._count("beats/0")) < patience:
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

    def _await_all(self) -> None:
        self.beat()
        waited = Silence()
        told = False
        while missing := [rank for rank, beats in self._beats().items() if not beats]:
            self._pass_on_failures()
            if waited.seconds() > self._timeout:
                raise RankLost(
                    f"{_named(missing)} of {self.size} is missing after {self._timeout:g} s. Start as many tasks as "
                    "--learners, or raise --rank-timeout."
                )
            if waited.seconds() > 5 and not told:
                log.info(f"waiting for {_named(missing)} of {self.size} to start")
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

    def _wait(self, work: dist.Work, tensor: Tensor) -> None:
        silences: dict[int, Silence] = defaultdict(Silence)
        self._summing = True
        while True:
            self.beat()
            if _completes(work, tensor):
                work.wait()  # which raises its error, if it has one
                self._summing = False
                return
            self._pass_on_failures()
            beats = self._beats()
            if stuck := [rank for rank in beats if silences[rank].seconds(beats[rank]) > self._timeout]:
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


def _completes(work: dist.Work, tensor: Tensor) -> bool:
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
