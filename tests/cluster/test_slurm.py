import getpass
import os
import shlex
import shutil
import signal
import socket
import sys

import pytest

from actorlearner.cli import main
from tests.commands import checkpoint, metrics, summary, until

SLOW = "--env tests.toys:Slow --env-kwargs seconds=0.002 --envs-per-actor 4 --rollout-length 8 --report-seconds 0.01"
CONFIG = """ClusterName=test
SlurmctldHost={host}({address})
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge,cred_expire=5
StateSaveLocation={home}
SlurmdSpoolDir={home}
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
NodeName={host} NodeAddr={address} CPUs=8
KillOnBadExit=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=all Nodes=ALL Default=YES State=UP GraceTime=60
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
"""


def stand_in(folder, name, body):
    (folder / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / name).chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "calls"), [(signal.SIGUSR1, ["requeue 42"]), pytest.param(signal.SIGTERM, [], marks=pytest.mark.slow)]
)
def test_all_ranks_stop_and_the_job_is_requeued_once_on_a_warning_alone(commands, tmp_path, number, calls):
    (tmp_path / "calls").touch()
    stand_in(tmp_path, "squeue", "echo COMPLETING N/A")
    job = {"PATH": stand_in(tmp_path, "scontrol", 'echo "$@" >>calls'), "SLURM_JOB_ID": "42"}
    line = f"train {SLOW} --learners 2 --actors 1 --env-backend process --env-workers 1 --steps 3200 --run-dir run"
    command = commands.start(line, **job)
    until(lambda: metrics(tmp_path / "run"))
    for process in [*command.family(), command]:
        process.send_signal(number)
    command.ends(128 + number)
    assert (tmp_path / "calls").read_text().splitlines() == calls
    assert summary(tmp_path / "run")["actor_restarts"] == 0 and "warning" not in command.output
    assert "resuming from" in commands.run(line, **job, SLURM_RESTART_COUNT="1")
    assert summary(tmp_path / "run")["env_steps"] == 3200


@pytest.mark.slow
def test_the_printed_script_runs_and_keeps_text_as_text(commands, tmp_path):
    run = tmp_path / "my $(touch oops) 'runs' 100%"
    options = (
        f"{SLOW} --steps 64 --hidden 8 8 --no-normalise-rewards --transforms stack=2 --launcher slurm --print-script"
    )
    script = commands.run(f"train {options} --run-dir", run, "--sbatch", "time=12:00:00", 'comment=a "b" c')
    assert not run.exists()
    assert "#SBATCH --time=12:00:00\n" in script
    assert shlex.split(script.partition("#SBATCH --comment=")[2].splitlines()[0]) == ['a "b" c']
    commands.program("sh", "-c", script, PATH=stand_in(tmp_path, "srun", 'exec "$@"')).ends()
    assert summary(run)["env_steps"] == 64
    assert not (tmp_path / "oops").exists()
    assert " resume " in commands.run("resume --print-script --steps 128", run)


@pytest.mark.parametrize(
    "words", [["--sbatch", "comment=a\nreboot"], ["--env", "Nowhere-v0"], ["--sbatch", "ntasks=3"]]
)
def test_a_bad_job_is_not_written(tmp_path, monkeypatch, capsys, words):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "cartpole", "--launcher", "slurm", "--print-script", *words]) == 2
    assert "SBATCH" not in capsys.readouterr().out


@pytest.fixture
def slurm(commands, machines, tmp_path_factory):
    """Returns a function that runs a command on the one node of a real SLURM, and gives its output."""
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        pytest.skip("needs slurmctld, slurmd, slurm-client and munge")
    node, home = machines[0], tmp_path_factory.mktemp("s")
    names = {"host": socket.gethostname().partition(".")[0], "user": getpass.getuser()}
    (home / "slurm.conf").write_text(CONFIG.format(home=home, address=node.address, **names))
    (home / "key").write_bytes(os.urandom(128))
    variables = {"SLURM_CONF": str(home / "slurm.conf")}

    def ask(*words):
        command = commands.program(*node.prefix, *words, **variables)
        command.wait()
        return command.output

    files = [f"--{name}-file={home}/{name}" for name in ("key", "pid", "seed", "log")]
    commands.program(*node.prefix, "munged", "--foreground", "--force", f"--socket={home}/munge", *files)
    until((home / "munge").exists)
    daemons = [commands.program(*node.prefix, name, "-D", **variables) for name in ("slurmctld", "slurmd")]
    until(lambda: "idle" in ask("sinfo"), lambda: [daemon.output for daemon in daemons], 40)
    yield ask
    ask("scancel", "--user", names["user"])


@pytest.mark.slow
@pytest.mark.parametrize("event", ["time warning", "preemption", "scancel"])
def test_a_real_slurm_lets_a_slow_save_finish_and_requeues_unless_cancelled(slurm, tmp_path, event):
    run = tmp_path / "my run"

    def log():
        return (run / "slurm.log").read_text()

    line = f"train {SLOW} --env tests.cluster.slow_disk:Slow --learners 2 --actors 1 --steps 16000 --launcher slurm"
    assert "submitted job 1" in slurm(sys.executable, "-m", "actorlearner", *line.split(), "--run-dir", run)
    until(lambda: metrics(run), log)
    if event == "preemption":
        slurm("sbatch", "--partition=urgent", "--exclusive", "--wrap=true")
    else:
        slurm("scancel", *["--signal=USR1"] * (event == "time warning"), "1")
    until(lambda: "stopped (signal)" in log(), log, 60)
    assert checkpoint(run)["run"]["env_steps"] > 0
    if event != "scancel":
        until(lambda: "JobState=COMPLETED" in slurm("scontrol", "show", "job", "1"), log)
        assert "Restarts=1" in slurm("scontrol", "show", "job", "1")
        assert log().count("resuming from") == 1
        assert (summary(run)["stop_reason"], summary(run)["env_steps"]) == ("steps", 16000)
    steps = [row["env_steps"] for row in metrics(run)]
    assert steps == sorted(set(steps))
    assert "warning" not in log()


@pytest.mark.slow
def test_a_real_srun_that_kills_on_a_bad_exit_lets_rank_0_save_after_rank_1_has_failed(slurm, tmp_path):
    line = "train --env tests.cluster.slow_disk:Faulty --learners 2 --actors 0 --run-dir run --env-kwargs at=200"
    said = slurm("srun", "--ntasks=2", sys.executable, "-m", "actorlearner", *line.split(), "victim=rank 1")
    assert "rank 1 failed" in said
    assert checkpoint(tmp_path / "run")["run"]["env_steps"] == summary(tmp_path / "run")["env_steps"] > 0


@pytest.mark.slow
def test_each_seed_is_a_job(commands, tmp_path):
    stand_in(tmp_path, "srun", 'exec "$@"')
    stand_in(tmp_path, "squeue", "ls queue")
    (tmp_path / "queue").mkdir()
    job = 'for last; do :; done; [ -f "$last" ] && cp "$last" job-$$ || cat >job-$$; touch queue/$$'
    path = stand_in(tmp_path, "sbatch", f"{job}; (sh job-$$; rm queue/$$) >/dev/null 2>&1 & echo $$")
    line = "train --env CartPole-v1 --steps 1000 --actors 0 --seeds 2 --launcher slurm --run-dir study"
    assert "over 2 seeds" in commands.run(line, PATH=path)
    assert len(list(tmp_path.glob("job-*"))) == 2
    assert [summary(tmp_path / f"study/seed-{seed}")["test"]["episodes"] for seed in (0, 1)] == [50, 50]
