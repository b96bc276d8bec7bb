"""sb3-contrib's RecurrentPPO, with one LSTM for policy and critic. It has no GRU."""

from typing import Any

import torch
import trial
from network import MLP_WIDTH, cartpole_layers
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from with_sb3 import STEPS, Count, Pool


class Trunk(BaseFeaturesExtractor):
    """Puts the MLP before the LSTM, where the other trainers have it."""

    def __init__(self, observation_space: Any) -> None:
        super().__init__(observation_space, MLP_WIDTH)
        self.layers = torch.nn.Sequential(*cartpole_layers())

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return self.layers(observations)


def main() -> None:
    torch.backends.mkldnn.enabled = False  # it calls the LSTM one step at a time, at which oneDNN is slower
    if trial.SETTING == "one thread":
        torch.set_num_threads(1)
    network = {"features_extractor_class": Trunk, "net_arch": [], "lstm_hidden_size": trial.CORE_SIZE}
    network |= {"shared_lstm": True, "enable_critic_lstm": False}
    update = {"n_steps": 64, "n_epochs": 4, "batch_size": 256}
    envs = Pool("CartPole-v1", 16, threads=1)
    model = RecurrentPPO("MlpLstmPolicy", envs, policy_kwargs=network, seed=trial.SEED, device=trial.DEVICE, **update)
    model.learn(STEPS, Count(), log_interval=None)


if __name__ == "__main__":
    main()
