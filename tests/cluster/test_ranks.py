"""Several learner ranks on this machine."""

import os
import signal
import sys
from functools import partial

import pytest
import torch

from actorlearner import UsageError
from tests import toys
from tests.cluster.ranks import Lopsided, Telling
from tests.commands import accounted_for, checkpoint, free_port, metrics, summary, until, weights

SMALL = {"envs_per_actor": 4, "rollout_length": 8, "steps": 640}
ENDLESS = "--env tests.toys:Toy --algo tests.cluster.ranks:Telling --algo-kwargs folder=. --actors 0 --steps 1G"


def told(folder, size=2):
    ranks = [torch.load(folder / f"rank-{rank}.pt") for rank in range(size)]
    for other in ranks[1:]:
        assert other["updates"] == ranks[0]["updates"] > 0
        for name, value in ranks[0]["weights"].items():
            assert (
                torch.equal(value, other["weights"][name])
                if torch.is_tensor(value)
                else value == other["weights"][name]
            )
    return ranks


@pytest.mark.parametrize(
    "options",
    [
        {"algo": "a2c", "rank_data": "split"},
        {"algo": "ppo", "rank_data": "split", "epochs": 2, "minibatch_size": None, "core": "gru"},
        {"algo": "ppo", "rank_data": "shared", "epochs": 2, "minibatch_size": None},
    ],
)
def test_two_ranks_on_uneven_parts_of_a_batch_make_the_update_of_one_on_the_whole(train, options):
    options = {"env": "CartPole-v1", "envs_per_actor": 5, "rollout_length": 32, "steps": 300, **options}
    options |= {"novelty": 0}  # each rank counts its own visits
    one, two = (train(**options, learners=size) for size in (1, 2))
    torch.testing.assert_close(weights(two.run_dir), weights(one.run_dir), atol=1e-4, rtol=1e-4)
    assert (two.env_steps, two.mean_return_100, two.rollouts) == (one.env_steps, one.mean_return_100, one.rollouts)
    assert metrics(two.run_dir)[-1]["loss/total"] == pytest.approx(metrics(one.run_dir)[-1]["loss/total"], rel=1e-3)


def test_an_error_of_nccls_is_raised_though_torchrun_asks_for_an_exit(train, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    train(env="CartPole-v1", learners=2, steps=1, test_episodes=0)
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "2"


def test_ranks_with_their_own_actors_agree_and_rank_0_reports_for_all(train, tmp_path):
    options = {"algo": Telling, "algo_kwargs": {"folder": str(tmp_path)}, "target_kl": 1e-4, "minibatch_size": 8}
    result = train(env="CartPole-v1", learners=2, actors=1, lag="free", **options, **SMALL)
    assert result.env_steps == sum(rank["steps"] for rank in told(tmp_path))
    assert accounted_for(result.summary)
    assert result.rollouts["trained"] == 2 * result.updates
    assert {"rank0/queuer/depth", "rank1/queuer/depth", "rank1/steps_per_second"} <= metrics(result.run_dir)[-1].keys()
    assert len(list(result.run_dir.glob("checkpoints/*"))) == len(list(result.run_dir.glob("tensorboard/*"))) == 1


def test_parameters_without_a_gradient_on_some_rank_do_no_harm(train, tmp_path):
    train(env="CartPole-v1", algo=Telling, algo_kwargs={"folder": str(tmp_path)}, encoder=Lopsided, learners=2, **SMALL)
    assert told(tmp_path)


def test_a_slow_rank_is_cut_short_but_keeps_a_quarter_of_its_steps(train, tmp_path):
    options = {"env": partial(toys.Slow, 0.002, slow_rank=1), "algo": Telling, "algo_kwargs": {"folder": str(tmp_path)}}
    result = train("ddppo", **options, envs_per_actor=2, rollout_length=32, minibatch_size=16, steps=400)
    fast, slow = told(tmp_path)
    assert set(fast["lengths"]) == {32}
    assert 8 <= min(slow["lengths"]) < 32
    assert result.env_steps == fast["steps"] + slow["steps"]


@pytest.mark.parametrize("name", ["multi-impala", "allreduce-a2c", "decoupled-ppo", "decoupled-ppo-shared", "ddppo"])
def test_each_preset_learns(train, name):
    actors = int(name.startswith(("multi", "decoupled")))
    assert train(name, actors=actors, stop_at_return=60).stop_reason == "return"


@pytest.mark.parametrize(
    ("number", "named"), [(signal.SIGKILL, "rank 1 has died"), (signal.SIGSTOP, "rank 1 is stuck")]
)
def test_a_dead_or_stuck_rank_ends_the_job_by_name(commands, tmp_path, number, named):
    command = commands.start(f"train {ENDLESS} --learners 2 --rank-timeout 8 --run-dir run")
    until(lambda: metrics(tmp_path / "run"))
    os.kill(int((tmp_path / "rank-1.pid").read_text()), number)
    assert named in command.ends(1, seconds=40)
    assert checkpoint(tmp_path / "run")["run"]["env_steps"] == summary(tmp_path / "run")["env_steps"]


def test_another_ranks_error_is_shown(commands):
    said = commands.run("train --env tests.toys:Faulty --actors 0 --learners 2 --env-kwargs", "victim=rank 1", status=1)
    assert "rank 1 failed" in said
    assert "the simulator broke" in said


def test_slurm_variables_alone_start_no_ranks_and_a_missing_rank_is_named(commands, tmp_path):
    job = {"SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_JOB_ID": "1"}
    commands.run("train --env tests.toys:Toy --actors 0 --steps 1 --run-dir alone", **job)
    assert summary(tmp_path / "alone")["updates"] == 1
    said = commands.run(f"train {ENDLESS} --learners 2 --rank-timeout 1", status=1, **job | {"SLURM_NTASKS": "2"})
    assert "rank 1 of 2 is missing" in said


@pytest.mark.slow
def test_a_stuck_rank_ends_a_job_whose_ranks_were_started_apart(commands, machines, tmp_path):
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": machines[0].address, "MASTER_PORT": "29500"}
    line = f"train {ENDLESS} --rank-timeout 8 --run-dir run"
    first, second = (commands.start(line, prefix=each.prefix, RANK=str(n), **job) for n, each in enumerate(machines))
    until(lambda: metrics(tmp_path / "run"), lambda: first.output)
    second.send_signal(signal.SIGSTOP)
    assert "rank 1 is stuck" in first.ends(1, seconds=40)


@pytest.mark.slow
def test_torchrun_restarts_a_job_from_its_checkpoint(commands, machines, tmp_path):
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --max-restarts 1 --master-port {free_port()}"
    line = f"{torchrun} -m actorlearner train {ENDLESS} --checkpoint-seconds 0.2 --report-seconds 0.2 --run-dir run"
    command = commands.program(*machines[0].prefix, sys.executable, *line.split())
    until(lambda: list(tmp_path.glob("run/checkpoints/step-*")), lambda: command.output)
    os.kill(int((tmp_path / "rank-1.pid").read_text()), signal.SIGKILL)
    command.says("resuming from")
    steps = metrics(tmp_path / "run")[-1]["env_steps"]
    until(lambda: max((row["env_steps"] for row in metrics(tmp_path / "run")), default=0) > steps)


@pytest.mark.slow
def test_a_stuck_rank_0_is_interrupted_and_saves(commands, tmp_path):
    line = "train allreduce-a2c --env tests.toys:Faulty --rank-timeout 8 --run-dir run --env-kwargs fault=block"
    assert "rank 0 is stuck" in commands.run(line, "victim=rank 0", status=1)
    assert checkpoint(tmp_path / "run")["run"]["env_steps"] > 0


def test_a_restart_by_torchrun_takes_only_the_run_that_it_began(train, monkeypatch, tmp_path):
    options = {"env": toys.Toy, "run_dir": tmp_path, **SMALL}
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", "/logs/first/attempt_0/0/error.json")
    train(**options)
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", "/logs/first/attempt_1/0/error.json")
    assert train(**options).updates == 20
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", "/logs/second/attempt_1/0/error.json")
    with pytest.raises(UsageError, match="already holds a run"):
        train(**options)
