import getpass
import os
import shlex
import shutil
import signal
import socket
import subprocess

import pytest

from actorlearner.cli import main
from tests.commands import metrics, summary, until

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
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def stand_in(folder, name, body):
    (folder / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / name).chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


@pytest.mark.parametrize(
    ("number", "calls"), [(signal.SIGUSR1, ["requeue 42"]), pytest.param(signal.SIGTERM, [], marks=pytest.mark.slow)]
)
def test_all_ranks_stop_and_the_job_is_requeued_once_on_a_warning_alone(commands, tmp_path, number, calls):
    (tmp_path / "calls").touch()
    job = {"PATH": stand_in(tmp_path, "scontrol", 'echo "$@" >>calls'), "SLURM_JOB_ID": "42"}
    line = f"train {SLOW} --learners 2 --actors 1 --env-backend process --env-workers 1 --steps 3200 --run-dir run"
    command = commands.start(line, **job)
    until(lambda: metrics(tmp_path / "run"))
    for process in [*command.family(), command]:
        process.send_signal(number)
    command.ends(128 + number)
    assert (tmp_path / "calls").read_text().splitlines() == calls
    assert number == signal.SIGTERM or summary(tmp_path / "run")["actor_restarts"] == 0
    assert "resuming from" in commands.run(line, **job, SLURM_RESTART_COUNT="1")
    assert summary(tmp_path / "run")["env_steps"] == 3200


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


@pytest.mark.slow
def test_a_real_slurm_runs_requeues_and_finishes_a_job(commands, machines, tmp_path, tmp_path_factory):
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        pytest.skip("needs slurmctld, slurmd, slurm-client and munge")
    (node, _), home, run = machines, tmp_path_factory.mktemp("s"), tmp_path / "my run"
    names = {"host": socket.gethostname().partition(".")[0], "user": getpass.getuser()}
    (home / "slurm.conf").write_text(CONFIG.format(home=home, address=node.address, **names))
    (home / "key").write_bytes(os.urandom(128))
    variables = {"SLURM_CONF": str(home / "slurm.conf"), "GLOO_SOCKET_IFNAME": "wire"}

    def ask(*words):
        return subprocess.run([*node.prefix, *words], env=os.environ | variables, capture_output=True, text=True).stdout

    files = [f"--{name}-file={home}/{name}" for name in ("key", "pid", "seed", "log")]
    commands.program(*node.prefix, "munged", "--foreground", "--force", f"--socket={home}/munge", *files)
    until((home / "munge").exists)
    daemons = [commands.program(*node.prefix, name, "-D", **variables) for name in ("slurmctld", "slurmd")]
    until(lambda: "idle" in ask("sinfo"), lambda: [daemon.output for daemon in daemons], 40)
    line = f"train {SLOW} --learners 2 --actors 1 --steps 16000 --launcher slurm --run-dir"
    assert "submitted job 1" in commands.start(line, run, prefix=node.prefix, **variables).ends()
    try:
        until(lambda: metrics(run), lambda: (run / "slurm.log").read_text())
        ask("scancel", "--signal=USR1", "1")
        until(
            lambda: "JobState=COMPLETED" in ask("scontrol", "show", "job", "1"), lambda: (run / "slurm.log").read_text()
        )
    finally:
        ask("scancel", "1")
    assert "Restarts=1" in ask("scontrol", "show", "job", "1")
    assert (run / "slurm.log").read_text().count("resuming from") == 1
    assert (summary(run)["stop_reason"], summary(run)["env_steps"]) == ("steps", 16000)
    steps = [row["env_steps"] for row in metrics(run)]
    assert steps == sorted(set(steps))
