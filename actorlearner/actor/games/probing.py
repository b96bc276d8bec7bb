"""Finds out before a run whether its env is a game, which policies that needs, and whether the options suit it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from actorlearner.actor.games.arena import opened_games
from actorlearner.actor.games.lineup import Lineup, policies_for, sides_of
from actorlearner.config import combinations, imports
from actorlearner.config.schema import Config, EnvConfig, GameConfig, flag, names_where, options_of
from actorlearner.data.rollout import POLICY
from actorlearner.data.spaces import Spaces
from actorlearner.envs import backends
from actorlearner.envs.games import Game
from actorlearner.envs.make import IsAGame


def probe(
    env: EnvConfig, config: GameConfig, seed: int, offered: Mapping[str, object] | None = None
) -> dict[str, Spaces]:
    """Returns the spaces of each policy that an env needs, by name. Only those of a game have a `role`."""
    if not config.tuple_agents:
        with suppress(IsAGame):
            return {POLICY: backends.probe(env, seed, offered)}
    with _one_game(env, config, seed, offered) as game:
        return policies_for(game, config, env)


def require_playable(env: EnvConfig, config: GameConfig, policy_spaces: Mapping[str, Spaces]) -> None:
    """Refuses another game unless the policies can play all its agents, however many those are."""
    with _one_game(env, config, 0) as game:
        Lineup(policy_spaces, config.policy_map).require_all(game)


def problems(config: Config, policy_spaces: Mapping[str, Spaces]) -> Iterator[str]:
    game, name = config.game, imports.name_of(config.env.env)
    agents = [agent for spaces in policy_spaces.values() if spaces.role for agent in spaces.role.agents]
    if not agents:
        if given := list(map(flag, combinations.changed(config, list(options_of(GameConfig))))):
            yield (
                f"{', '.join(given)} needs several agents, and env {name} has one. Give a PettingZoo env or, for a "
                "Gymnasium env whose spaces are Tuples of agents, add --tuple-agents."
            )
        return
    if config.env.env_backend not in ("auto", "sync"):
        yield f"actors step their games themselves: drop --env-backend {config.env.env_backend}, and raise --actors."
    for option in combinations.changed(config, names_where(lambda each: not each.with_games)):
        yield f"{flag(option)} does not work with several agents. Drop it."
    if game.self_play and len(policy_spaces) > 1:
        yield (
            f"--self-play needs one policy for all agents, and this run has {', '.join(policy_spaces)}. "
            "Drop --policy-map, or give the agents equal spaces. Without --self-play they learn against each other."
        )
    if game.has_opponents and len(sides_of(agents)) < 2:
        yield f"--self-play and --opponents need two sides or more, and env {name} starts with {agents[0]} alone."


@contextmanager
def _one_game(
    env: EnvConfig, config: GameConfig, seed: int, offered: Mapping[str, object] | None = None
) -> Iterator[Game]:
    with backends.starting(env), opened_games(env, config.tuple_agents, 1, offered) as (game,):
        game.reset(seed)
        yield game
