"""Options that were changed, but that nothing in this run reads."""

from collections.abc import Iterator
from dataclasses import fields

from actorlearner.config.schema import OPTIONS, Config, ReplayConfig, flag


def _marked(prefix: str) -> list[str]:
    return [name for name, entry in OPTIONS.items() if entry.metadata["help"].startswith(prefix)]


def notices(config: Config, defaults: Config, ppo: bool, replays: bool, atari: bool) -> Iterator[str]:
    options, usual = config.options(), defaults.options()
    own = options["policy"] is not None or options["encoders"] or not str(options["encoder"]).isalpha()
    critics = "lam advantages rho_max c_max normalise_advantages advantage_floor value_coef entropy_coef entropy_floor"
    needs = {
        "ppo or appo": (ppo, _marked("PPO:")),
        "ppo, appo or dqn": (ppo or replays, _marked("PPO and DQN:")),
        "dqn": (replays, _marked("DQN:") + [entry.name for entry in fields(ReplayConfig)]),
        "an actor-critic": (not replays, critics.split()),
        "an ALE env": (atari, _marked("Atari:")),
        "a network of your own": (own, ["policy_kwargs"]),
        "--core": (options["core"] != "none", ["core_size", "core_layers"]),
        "--eval-every": (options["eval_every"], ["eval_episodes"]),
        "--eval-every or --test-episodes": (config.evaluation.wanted, ["eval_envs", "eval_stochastic", "eval_video"]),
    }
    for need, (met, names) in needs.items():
        if not met and (changed := [flag(name) for name in names if options[name] != usual[name]]):
            yield f"{', '.join(changed)} will have no effect without {need}"
    if replays and config.run.steps <= config.replay.replay_start:
        yield f"nothing will be learned: --steps ends before --replay-start ({config.replay.replay_start:,})"
