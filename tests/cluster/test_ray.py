import secrets
import signal
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec

import psutil
import pytest

from tests.commands import accounted_for, metrics, summary, until

pytestmark = [
    pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra"),
    pytest.mark.timeout(400),
    pytest.mark.slow,
]
VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "3000",
    "RAY_health_check_failure_threshold": "3",
    "RAY_health_check_initial_delay_ms": "5000",
    "RAY_worker_niceness": "0",
    "RAY_prestart_worker_first_driver": "0",
}


def start_node(commands, machine, cpus, words):
    line = f"start --block --node-ip-address {machine.address} --num-cpus {cpus} --object-store-memory 80000000 {words}"
    node = commands.program(
        *machine.prefix, sys.executable, "-u", "-m", "ray.scripts.scripts", *line.split(), **VARIABLES
    )
    node.says("Ray runtime started")
    return node


@pytest.mark.parametrize(
    ("layout", "named"),
    [("--actors 2", "was lost with its Ray worker or node"), ("--actors 1 --learners 2", "rank 1 was lost")],
    ids=["actor", "learner"],
)
def test_a_two_node_cluster_loses_a_node_and_not_the_run(commands, machines, tmp_path, layout, named):
    (head, other), run = machines, tmp_path / "run"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:
        start_node(commands, head, 1, f"--head --port 6379 --include-dashboard=false --temp-dir {short}")
        doomed = start_node(commands, other, 4, f"--address {head.address}:6379")
        line = f"train --env tests.toys:Slow --env-kwargs seconds=0.001 --envs-per-actor 4 --steps 1G {layout}"
        line += " --launcher ray --checkpoint-seconds 0.5 --report-seconds 0.5 --run-dir run"
        job = commands.start(line, prefix=head.prefix, RAY_ADDRESS=f"{head.address}:6379", **VARIABLES)

        def all_at_work(after):
            assert job.poll() is None, job.output
            return [row for row in metrics(run) if row["actors"] == 2 and row["env_steps"] > after]

        until(lambda: all_at_work(0), lambda: job.output)
        for process in [*doomed.family(), doomed]:
            with suppress(psutil.Error):
                process.kill()
        job.says(named)
        start_node(commands, other, 4, f"--address {head.address}:6379")
        steps = metrics(run)[-1]["env_steps"]
        until(lambda: all_at_work(steps), lambda: job.output)
        job.send_signal(signal.SIGINT)
        job.ends(130)
        commands.end()
    assert summary(run)["stop_reason"] == "signal"
    assert accounted_for(summary(run))


def test_each_seed_is_a_job_on_the_cluster(commands, machines, tmp_path):
    head = machines[0]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:
        start_node(commands, head, 4, f"--head --port 6379 --include-dashboard=false --temp-dir {short}")
        line = "train --env CartPole-v1 --steps 1000 --actors 0 --seeds 2 --launcher ray --run-dir study"
        printed = commands.run(line, prefix=head.prefix, RAY_ADDRESS=f"{head.address}:6379", **VARIABLES)
        commands.end()
    assert "over 2 seeds" in printed
