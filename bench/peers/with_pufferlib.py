"""PufferLib's PuffeRL, with Adam: its default Muon is slower on a CPU."""

from typing import Any

import torch
import trial
from network import Network
from pufferlib import emulation, pufferl, vector

# Envs, and what differs from its defaults.
SETTINGS = {
    "cartpole": (256, {"bptt_horizon": 16, "minibatch_size": 4096}),
    "pong": (16, {"bptt_horizon": 32, "minibatch_size": 256}),
    "solve": (
        32,
        {"bptt_horizon": 32, "minibatch_size": 256, "update_epochs": 4, "learning_rate": 3e-3, "gamma": 0.98},
    ),
}


def make_env(buf: Any = None, seed: int = 0) -> Any:
    return emulation.GymnasiumPufferEnv(trial.make_env(), buf=buf)


def main() -> None:
    size, settings = SETTINGS[trial.WORKLOAD]
    torch.manual_seed(trial.SEED)
    if trial.WORKLOAD == "solve":
        torch.set_num_threads(1)
    if trial.ENVS == "c":
        from pufferlib.ocean.cartpole.cartpole import Cartpole

        envs = Cartpole(size, report_interval=128)
    else:
        envs = vector.make(make_env, backend=vector.Serial, num_envs=size)
    config = pufferl.load_config("default")["train"] | settings
    config |= {"env": "trial", "optimizer": "adam", "device": trial.DEVICE, "seed": trial.SEED}
    config |= {"total_timesteps": 10**9, "checkpoint_interval": 10**9, "torch_deterministic": False}
    pufferl.PuffeRL.print_dashboard = lambda *args, **kwargs: None
    trainer, resets = pufferl.PuffeRL(config, envs, Network().to(trial.DEVICE)), 0
    while True:
        trainer.evaluate()
        trainer.train()
        if trial.ENVS == "python":  # a Python env spends the row after each episode's end on its reset
            resets += int(trainer.terminals.sum())
        trial.trained(trainer.global_step - resets)


if __name__ == "__main__":
    main()
