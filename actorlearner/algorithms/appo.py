"""Implements APPO, the asynchronous form of PPO."""

from actorlearner.algorithms.actor_critic import ENTROPY_TARGET
from actorlearner.algorithms.ppo import PPO, SELF_PLAY_RATE
from actorlearner.algorithms.task import Task, for_reuse, shared_defaults


class APPO(PPO):
    """Makes PPO's update. Its defaults let the actors run ahead, and V-trace makes up for that."""

    @classmethod
    def default_options(cls, task: Task) -> dict[str, object]:
        fine = task.continuous and not task.images  # a Gaussian's mean needs more, smaller steps
        batch = task.batch((8, 32), (32, 32))
        flat: dict[str, object] = {**batch, "entropy_target": ENTROPY_TARGET, "lr": 1e-3}
        flat |= {"epochs": task.count(4 if task.images else 8, 4 if fine else 2)}
        flat |= {"minibatch_size": task.minibatch(batch, 128, 256 if fine else 512), "separate_critic": fine}
        if task.largeness < 1:
            flat |= {"separate_critic": True, "advantage_floor": task.advantage_floor}
        screens = {"rollout_length": 32, "epochs": 1, "minibatch_size": 256}
        return shared_defaults(task, flat | for_reuse(task, 32, 32), self_play={"lr": SELF_PLAY_RATE}, screens=screens)
