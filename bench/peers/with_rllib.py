"""RLlib's IMPALA, and its APPO for solving. Run it only where there is no route out: see Peer.offline."""

import os
from typing import Any

import ray
import trial
from network import Network
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.impala.torch.impala_torch_learner import IMPALATorchLearner
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.tune.registry import register_env

# Runners, the envs of each, and the batch.
SETTINGS = {"cartpole": (2, 128, 4096), "pong": (1, 16, 512), "solve": (1, 32, 1024)}


class Module(TorchRLModule, ValueFunctionAPI):
    """Takes frames as bytes, where RLlib's own CNN would have them sent as floats."""

    def setup(self) -> None:
        self.network = Network()

    def _forward(self, batch: dict, **kwargs: Any) -> dict:
        return {Columns.ACTION_DIST_INPUTS: self.network(batch[Columns.OBS])[0]}

    def _forward_train(self, batch: dict, **kwargs: Any) -> dict:
        logits, values = self.network(batch[Columns.OBS])
        return {Columns.ACTION_DIST_INPUTS: logits, Columns.EMBEDDINGS: values}

    def compute_values(self, batch: dict, embeddings: Any = None) -> Any:
        return (self.network(batch[Columns.OBS])[1] if embeddings is None else embeddings).squeeze(-1)


class Counting(IMPALATorchLearner):
    """RLlib's own count arrives late, and includes the rows that it adds to bootstrap from."""

    steps = 0

    def compute_loss_for_module(self, *, batch: dict, **kwargs: Any) -> Any:
        self.steps += int(batch[Columns.LOSS_MASK].sum())
        trial.trained(self.steps)
        return super().compute_loss_for_module(batch=batch, **kwargs)


def main() -> None:
    runners, envs, batch = SETTINGS[trial.WORKLOAD]
    ray.init(num_cpus=max(os.cpu_count(), runners + 1), include_dashboard=False)
    register_env("trial", lambda _: trial.make_env())
    if trial.WORKLOAD == "solve":
        config = APPOConfig().training(lr=1e-3, gamma=0.98, vf_loss_coeff=0.05, entropy_coeff=0.0)
        config.rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[64, 64], vf_share_layers=True))
    else:
        config = IMPALAConfig().learners(learner_class=Counting)
        config.rl_module(rl_module_spec=RLModuleSpec(module_class=Module))
    config.environment("trial").debugging(seed=trial.SEED)
    config.env_runners(num_env_runners=runners, num_envs_per_env_runner=envs, rollout_fragment_length=32)
    config.learners(num_learners=0, num_gpus_per_learner=int(trial.DEVICE == "cuda"))
    # With no timeout, the driver spins while it waits for samples, and takes a core from the rest.
    config.training(train_batch_size_per_learner=batch, timeout_s_sampler_manager=0.05)
    algorithm = config.build_algo()
    while True:
        algorithm.train()


if __name__ == "__main__":
    main()
