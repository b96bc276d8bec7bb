"""Training in a real Jupyter kernel."""

import os
import re
import sys

import psutil
import pytest

from tests.commands import ROOT, alive, checkpoint, summary, until

manager = pytest.importorskip("jupyter_client.manager")
pytest.importorskip("ipykernel")

ENV = """
import gymnasium as gym
import actorlearner

class Guess(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return [0.5], {}

    def step(self, action):
        return [0.5], float(action == answer), True, False, {}
"""


class Notebook:
    def __init__(self, kernel, client):
        self.kernel, self._client = kernel, client

    def run(self, cell, on_progress=lambda line: None):
        """The name of the cell's exception, what it printed, and what it leaves on display."""
        printed, shown = [], {}

        def take(message):
            content = message["content"]
            if message["msg_type"] == "stream":
                printed.append(content["text"])
            elif message["msg_type"] == "error":
                printed.append("\n".join(content["traceback"]))
            elif "display_data" in message["msg_type"]:
                shown[content["transient"]["display_id"]] = line = content["data"]["text/plain"]
                on_progress(line)

        reply = self._client.execute_interactive(cell, output_hook=take, timeout=150)["content"]
        return reply.get("ename"), "".join(printed), list(shown.values())


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    kernel = manager.KernelManager(ip="127.0.0.1", connection_file=str(folder / "kernel.json"))
    kernel.kernel_spec.argv[0] = sys.executable
    variables = {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "IPYTHONDIR": str(folder)}
    # Without this name, the kernel captures what its children print, as it does for users.
    variables = {name: text for name, text in (os.environ | variables).items() if name != "PYTEST_CURRENT_TEST"}
    kernel.start_kernel(cwd=folder, env=variables)
    client = kernel.client()
    try:
        client.start_channels()
        client.wait_for_ready(100)
        opened = Notebook(kernel, client)
        assert opened.run(ENV)[0] is None
        yield opened
        family = psutil.Process(kernel.provisioner.pid).children(recursive=True)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel()
    until(lambda: not alive(family), lambda: f"the end of {alive(family)}", 20)


def test_an_env_from_a_cell_trains_twice_and_its_policy_predicts(notebook):
    for answer in (0, 1):  # actors must see the notebook as it is now
        error, printed, shown = notebook.run(
            f"answer = {answer}\n"
            "result = actorlearner.train(env=Guess, actors=2, envs_per_actor=8, steps=3000, report_seconds=0.01)\n"
            "print('it guesses', actorlearner.load_policy(result).predict([0.5])[0])"
        )
        assert error is None and printed.endswith(f"it guesses {answer}\n"), printed
        assert "steps  " not in printed and "\x1b" not in printed, printed
        assert len(shown) == 1 and re.match(r"3\S*k/3k steps .* return [01]\.", shown[0])


def test_an_interrupt_saves_and_leaves_the_kernel_usable(notebook, tmp_path):
    sent = []

    def interrupt(line):
        if "steps" in line and not line.startswith("0/") and not sent:
            sent.append(notebook.kernel.interrupt_kernel())

    options = f"env=Guess, actors=1, run_dir={str(tmp_path)!r}, report_seconds=0.1"
    error, printed, _ = notebook.run(f"answer = 1; actorlearner.train({options}, steps='1e9')", interrupt)
    assert error == "KeyboardInterrupt" and "stopped (signal)" in printed, printed
    steps = summary(tmp_path)["env_steps"]
    assert checkpoint(tmp_path)["run"]["env_steps"] == steps > 0
    error, printed, _ = notebook.run(f"actorlearner.train({options}, steps={steps + 1}, resume_if_exists=True)")
    assert error is None and summary(tmp_path)["env_steps"] > steps, printed


def test_a_second_interrupt_spares_the_kernel(notebook):
    error, printed, _ = notebook.run(
        "import signal, time\n"
        "def impatient(report):\n"
        "    for _ in range(2):\n"
        "        signal.raise_signal(signal.SIGINT)\n"
        "        time.sleep(0.1)\n"
        "answer = 1\n"
        "actorlearner.train(env=Guess, actors=0, steps='1e9', report_seconds=0.01, callbacks=[impatient])"
    )
    assert error == "KeyboardInterrupt" and "stopped (signal)" in printed, printed
