"""Real actors, queuer and learner in one process, over inproc sockets."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from actorlearner.actor.loop import Actor
from actorlearner.algorithms.registry import BUILT_IN
from actorlearner.config import loading
from actorlearner.launch.api import start
from tests.commands import accounted_for, metrics, same_weights, summary
from tests.envs.test_spaces import REPLAY

JITTERY = {
    "env": "CartPole-v1",
    "wrappers": ["tests.toys:Jitter"],
    "envs_per_actor": 4,
    "rollout_length": 8,
    "steps": 640,
}


def with_threads(run_dir, count, source=None, **options):
    address = f"inproc://{uuid.uuid4()}"
    with ThreadPoolExecutor(count) as threads:
        actors = [threads.submit(Actor(address, give_up=30).run) for _ in range(count)]
        start(
            loading.gather(source, {"bind": address, "run_dir": run_dir, "actors": count, "device": "cpu", **options}),
            "learner",
        )
    assert [actor.result() for actor in actors] == [None] * count
    return summary(run_dir)


def scalars(run):
    return EventAccumulator(str(run / "tensorboard"), {"scalars": 0}).Reload()


def test_impala_learns_and_accounts_for_every_rollout(tmp_path):
    result = with_threads(tmp_path, 2, "cartpole", envs_per_actor=64, batch_rollouts=2, stop_at_return=150)
    assert result["stop_reason"] == "return"
    assert accounted_for(result)
    assert result["rollouts"]["trained"] == 2 * result["updates"]
    assert 0 < result["max_policy_lag"] <= 64


def test_the_run_folder_holds_every_promised_figure(tmp_path):
    with_threads(tmp_path, 1, env="tests.toys:Counting", steps=2048, report_seconds=1e-6)
    names = {"episode/return", "episode/length", "info/depth", "learner/gradient_norm", "policy_lag/mean"}
    names |= {f"loss/{term}" for term in ("total", "policy", "value", "entropy")}
    names |= {f"queuer/{name}" for name in ("depth", "learner_wait_share", "full_share", "bytes_per_second", "dropped")}
    names |= {"actor_steps_per_second/0", "actor/env_microseconds", "actor/inference_microseconds"}
    tags = scalars(tmp_path).Tags()
    assert names <= set(tags["scalars"])
    assert names | {"env_steps", "seconds"} <= metrics(tmp_path)[0].keys()
    assert "parameters/network.output.weight" in tags["histograms"]
    assert tags["tensors"] == ["config/text_summary"]


@pytest.mark.parametrize("lag", [0, 1])
def test_a_fixed_lag_is_exact(tmp_path, lag):
    with_threads(tmp_path, 2, **JITTERY, lag=lag, report_seconds=1e-6)
    assert [row["policy_lag/mean"] for row in metrics(tmp_path)] == [0] + [lag] * 9


def test_weights_go_out_on_the_set_period(tmp_path):
    result = with_threads(tmp_path, 1, **JITTERY | {"steps": 1280}, publish_every=10, credits=1, report_seconds=1e-6)
    used = {row["updates"] - 1 - row["policy_lag/mean"] for row in metrics(tmp_path)}
    assert used == {0, 10, 20, 30}
    assert result["rollouts"]["dropped"] == 0


@pytest.mark.parametrize(("algo", "lag"), [(algo, 1) for algo in BUILT_IN] + [("ppo", 0)])
def test_threads_and_processes_give_identical_weights_under_any_timing(train, tmp_path, algo, lag):
    options = JITTERY | {"algo": algo, "lag": lag, "batch_rollouts": 4}
    options |= REPLAY if "replay_start" in BUILT_IN[algo].feed.options else {"core": "gru"}
    if algo == "sac":
        options |= {"env": "Pendulum-v1", "updates_per_step": 0.25}
    with_threads(tmp_path / "threads", 2, **options)
    assert same_weights(tmp_path / "threads", train(**options, actors=2).run_dir)


def test_another_seed_gives_other_weights_and_inline_equals_one_actor(train):
    first = train(**JITTERY, lag=0).run_dir
    assert not same_weights(first, train(**JITTERY, lag=0, seed=1).run_dir)
    assert same_weights(first, train(**JITTERY, lag=0, actors=1).run_dir)
