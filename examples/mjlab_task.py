"""Makes any of mjlab's tasks as a tensor env. It needs `pip install mjlab`, and also runs on a CPU.

actorlearner train --env examples/mjlab_task.py:make --env-backend tensor --algo ppo --envs-per-actor 64
"""


def make(num_envs, device, task="Mjlab-Cartpole-Balance"):
    import mjlab.tasks  # noqa: F401  (registers the tasks)
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.rl import RslRlVecEnvWrapper
    from mjlab.tasks.registry import load_env_cfg

    config = load_env_cfg(task)
    config.scene.num_envs = num_envs
    return RslRlVecEnvWrapper(ManagerBasedRlEnv(config, device=device))
