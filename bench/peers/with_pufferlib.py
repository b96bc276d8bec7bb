"""PufferLib's PuffeRL, with Adam: its default Muon is slower on a CPU.

Its LSTM starts each rollout from zeros and is not reset when an episode ends, which is less work than the others do.
"""

from typing import Any

import torch
import trial
from network import MLP_WIDTH, Network
from pufferlib import emulation, models, pufferl, vector

# Its defaults suit returns of about 1. On CartPole's, its value clip of 0.2 holds the critic back, and the critic's
# loss swamps the shared trunk, so that solving takes several times the steps and varies widely with the seed.
SOLVE = {"vf_clip_coef": 100.0, "vf_coef": 0.03, "prio_alpha": 0.0, "gamma": 0.98, "gae_lambda": 0.95}
SOLVE |= {"learning_rate": 3e-3, "adam_beta1": 0.9, "adam_eps": 1e-5, "total_timesteps": 200_000}  # it anneals to there
# Envs, and what differs from its defaults.
SETTINGS = {
    "cartpole": (256, {"bptt_horizon": 16, "minibatch_size": 4096}),
    "lstm": (16, {"bptt_horizon": 64, "minibatch_size": 256, "update_epochs": 4, "use_rnn": True}),
    "pong": (16, {"bptt_horizon": 32, "minibatch_size": 256}),
    "solve": (32, {"bptt_horizon": 32, "minibatch_size": 512, "update_epochs": 4, **SOLVE}),
}


def make_env(buf: Any = None, seed: int = 0) -> Any:
    return emulation.GymnasiumPufferEnv(trial.make_env(), buf=buf)


def main() -> None:
    size, settings = SETTINGS[trial.WORKLOAD]
    torch.manual_seed(trial.SEED)
    if trial.WORKLOAD == "solve" or trial.SETTING == "one thread":
        torch.set_num_threads(1)
    if trial.ENVS == "c":
        from pufferlib.ocean.cartpole.cartpole import Cartpole

        envs = Cartpole(size, report_interval=128)
        envs.agents_per_batch = size  # its trainer needs this for an LSTM, and only its vector wrappers have it
    else:
        envs = vector.make(make_env, backend=vector.Serial, num_envs=size)
    config = pufferl.load_config("default")["train"] | {"total_timesteps": 10**9} | settings
    config |= {"env": "trial", "optimizer": "adam", "device": trial.DEVICE, "seed": trial.SEED}
    config |= {"torch_deterministic": False}
    pufferl.PuffeRL.print_dashboard = pufferl.PuffeRL.save_checkpoint = lambda *args, **kwargs: None
    network = models.LSTMWrapper(envs, Network(), MLP_WIDTH, trial.CORE_SIZE) if trial.RECURRENT else Network()
    trainer, resets = pufferl.PuffeRL(config, envs, network.to(trial.DEVICE)), 0
    while True:
        trainer.evaluate()
        trainer.train()
        if trial.ENVS == "python":  # a Python env spends the row after each episode's end on its reset
            resets += int(trainer.terminals.sum())
        trial.trained(trainer.global_step - resets)


if __name__ == "__main__":
    main()
