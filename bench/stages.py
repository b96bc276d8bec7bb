"""Times each stage of a run alone, in microseconds an env step, and prints the steps per second that they allow.

It takes the options of `actorlearner train`. The last line is JSON.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing

import measure  # noqa: F401  (for what it unsets, before NumPy starts)
import torch
import zmq

from actorlearner import fast
from actorlearner.actor.inference.local import collector_for
from actorlearner.algorithms.feeds.replay import ReplayFeed
from actorlearner.algorithms.group import Group
from actorlearner.cli import flags, train
from actorlearner.config import loading
from actorlearner.config.schema import Config
from actorlearner.data.rollout import stack
from actorlearner.envs.identity import ActorIdentity
from actorlearner.launch.plan import Plan
from actorlearner.launch.policies import first_policy
from actorlearner.launch.resolve import resolve
from actorlearner.learner.trainer import Trainer
from actorlearner.policy.weights import synced_weights
from actorlearner.processes import hardware
from actorlearner.transport import rollouts, wire

SECONDS = 1.5  # for each stage


def repeated(work: Callable[[], object]) -> tuple[float, list]:
    """The mean seconds of a call once it is warm, and what the calls gave."""
    work(), work()
    start, results = time.perf_counter(), []
    while len(results) < 3 or time.perf_counter() - start < SECONDS:
        results.append(work())
    return (time.perf_counter() - start) / len(results), results


def stages(plan: Plan, opened: ExitStack) -> dict[str, float]:
    config, device = plan.config, hardware.device(plan.config.compute.device)
    trainer = Trainer(config, first_policy(plan), device, Group())
    policy = first_policy(plan).to(config.actor.actor_device).eval().requires_grad_(False)
    policy.precision = trainer.policy.precision
    weights = synced_weights(policy, cast=True)
    fast.accelerate_actor(policy, config.compute)
    collector = opened.enter_context(closing(collector_for(policy, config, ActorIdentity())))
    rollout = collector.collect(0)
    batch = stack([collector.collect(0) for _ in range(config.actor.batch_rollouts)])

    for _ in range(config.replay.replay_start // batch.valid.size + 2 if isinstance(trainer.feed, ReplayFeed) else 0):
        trainer.update(batch, 0.0)

    def update() -> None:
        trainer.update(batch, 0.0)
        if device.type == "cuda":
            torch.cuda.synchronize()

    context, folder = opened.enter_context(zmq.Context()), opened.enter_context(tempfile.TemporaryDirectory())
    near, far = (opened.enter_context(context.socket(zmq.PAIR)) for _ in range(2))
    near.bind(f"ipc://{folder}/s")
    far.connect(f"ipc://{folder}/s")

    def cross(message: object, sender: zmq.Socket, receiver: zmq.Socket) -> dict:
        sender.send_multipart(wire.encode(message), copy=False)
        return wire.decode([frame.buffer for frame in receiver.recv_multipart(copy=False)])

    def there_and_back() -> None:
        rollouts.from_message(cross(rollouts.to_message(rollout, collector.spec), far, near), collector.spec, 0)
        weights.load(cross({"weights": trainer.weights.snapshot()()}, near, far)["weights"])

    def collect() -> float:
        return collector.collect(0).env_seconds

    steps = rollout.valid.size * batch.valid.mean()
    with hardware.computing(1 if trainer.update_path.is_all_native else config.compute.threads):
        updating = repeated(update)[0] / config.actor.batch_rollouts
    with hardware.computing(config.actor.actor_threads):
        crossing = repeated(there_and_back)[0]
        collecting, env = repeated(collect)
    seconds = {"env": statistics.fmean(env), "inference": collecting - statistics.fmean(env)}
    return {name: 1e6 * spent / steps for name, spent in (seconds | {"wire": crossing, "update": updating}).items()}


def ceiling(config: Config, times: dict[str, float], cores: int) -> float:
    """The least of what the actors, the learner and all cores together can do."""
    acting = times["env"] + times["inference"]
    learning = times["update"] * config.compute.threads * (hardware.device(config.compute.device).type == "cpu")
    if config.actor.lag == 0:  # they take turns
        return 1e6 / (acting / min(cores, max(1, config.actor.actors)) + times["wire"] + times["update"])
    return 1e6 / max(acting / max(1, config.actor.actors), times["update"], (acting + times["wire"] + learning) / cores)


def main() -> None:
    train.configure(parser := flags.Parser(description=__doc__))
    arguments = parser.parse_args(sys.argv[1:])
    options = loading.gather(arguments.source, flags.options_in(arguments), as_flags=True)
    (config, spaces), cores = resolve(options, "train"), hardware.cpus()
    if (
        config.compute.threads == config.actor.actor_threads == config.env.env_threads == 1
        and config.env.env_backend != "process"
    ):
        # Or an emulator's thread would wake an idle core at each step, and the ceiling come out too low.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with ExitStack() as opened:
        times = stages(Plan(config, spaces, "train"), opened)
    times["ceiling"] = ceiling(config, times, cores)
    print(json.dumps({name: round(value, 3) for name, value in times.items()}))


if __name__ == "__main__":
    main()
