"""Loads the fixed opponents that the user names, and opens a run's league."""

from collections.abc import Mapping
from pathlib import Path

from actorlearner.actor.games.opponents import fixed_opponents, is_saved_policy, name_of
from actorlearner.actor.games.players import ScriptPlayer
from actorlearner.config import imports
from actorlearner.config.schema import GameConfig
from actorlearner.data.spaces import Spaces, is_game
from actorlearner.envs.scripts import RANDOM
from actorlearner.errors import UsageError
from actorlearner.launch.plan import ORIGINAL, Plan
from actorlearner.launch.policies import saved_policies
from actorlearner.policy.policy import Policy
from actorlearner.policy.weights import whole_weights
from actorlearner.runs import checkpoints
from actorlearner.runs.evaluation.scoring import Contest, FixedOpponent
from actorlearner.runs.league import League
from actorlearner.transport.messages import FrozenPolicy


def load_opponent(reference: object, policy_spaces: Mapping[str, Spaces]) -> FixedOpponent:
    """Returns an opponent that is known to exist and, if it is a run, to have policies for the same spaces."""
    if not is_saved_policy(reference):
        if reference != RANDOM:
            ScriptPlayer(reference)
        return FixedOpponent(name_of(reference), reference)
    if not (path := Path(reference).expanduser()).exists():
        raise UsageError(f"there is no opponent at {path}. Give `random`, a run folder, or a function as module:name.")
    checkpoint = checkpoints.chosen(path)[1]
    policies = saved_policies(checkpoint)
    origin = checkpoint.get(ORIGINAL, path)
    for spaces in policy_spaces.values():
        if not any(spaces.plays_like(policy.spaces) for policy in policies.values()):
            raise UsageError(f"the opponent {origin} has no policy for {spaces}. It must come from the same game.")
    return FixedOpponent(name_of(reference), reference, policies)


def to_evaluate(policies: Mapping[str, Policy], config: GameConfig, against: object = None) -> Contest:
    """Returns what evaluation plays. In a run with opponents, `against` is by default the first fixed one."""
    policy_spaces = {name: policy.spaces for name, policy in policies.items()}
    if not is_game(policy_spaces):
        if against is not None:
            raise UsageError("--against needs a game with several agents, and this run's env has one.")
        return Contest(policies)
    if against is None and config.has_opponents:
        against = next(iter(fixed_opponents(config).values()))
    return Contest(policies, None if against is None else load_opponent(against, policy_spaces))


def open_league(plan: Plan) -> League | None:
    config = plan.config.game
    if not config.has_opponents:
        return None
    if config.self_play:
        imports.require_extra("games", "--self-play", "openskill")
    fixed: dict[str, dict[str, FrozenPolicy]] = {}
    for name, reference in fixed_opponents(config).items():
        policies = load_opponent(reference, plan.policy_spaces).policies
        fixed[name] = {
            each: {"blueprint": policy.blueprint.describe(), "weights": whole_weights(policy).snapshot()()}
            for each, policy in (policies or {}).items()
        }
    return League(config, fixed, plan.checkpoint and plan.checkpoint.get("league"))
