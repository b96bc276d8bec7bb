"""Collects rollouts from games, for the same actor loop and inline learner as plain envs have."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import deepcopy
from heapq import heapify

import numpy as np

from actorlearner.actor.acting import LearningPolicies
from actorlearner.actor.collector import Collecting, Collector
from actorlearner.actor.games.arena import Arena, Match, opened_games
from actorlearner.actor.games.lineup import Lineup
from actorlearner.actor.games.opponents import Matchmaker, OpponentMaker
from actorlearner.actor.games.players import Agent, ObservationRows, PolicyPlayer, Team
from actorlearner.config.schema import Config
from actorlearner.data.rollout import Rollout, Rollouts, RolloutSpec, join
from actorlearner.data.spaces import Spaces, is_game
from actorlearner.data.spaces.conversion import as_array
from actorlearner.data.spaces.observations import MASK
from actorlearner.envs import calls
from actorlearner.envs.adapters.infos import MOST_SUMS, numbers_in
from actorlearner.envs.calls import EnvCall
from actorlearner.envs.games import Event, Status
from actorlearner.envs.identity import ActorIdentity
from actorlearner.policy.runner import Runner
from actorlearner.transport.messages import Opponents


def open_collector(
    policies: LearningPolicies, config: Config, identity: ActorIdentity, on_progress: Callable[[], None]
) -> Collecting:
    """Opens the envs or the games that `policies` are to play."""
    return (GameCollector if is_game(policies.spaces) else Collector)(config, identity, policies, on_progress)


class GameCollector:
    def __init__(
        self,
        config: Config,
        identity: ActorIdentity,
        policies: LearningPolicies,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        envs = config.actor.envs_per_actor
        self.policy_spaces = dict(policies.spaces)  # the lineup refuses an agent that does not have them
        self.specs = {name: policies.rollout_spec(name, config.actor.rollout_length, envs) for name in policies.spaces}
        self._seed = identity.first_seed(config)
        self._calls_made = 0
        self._players: dict[str, RecordingPlayer] = {}
        for number, (name, spec) in enumerate(self.specs.items()):
            slots = identity.actor_id * spec.width + np.arange(spec.width)
            runner = policies.runner(name, slots, self._seed + (number << 30))
            self._players[name] = RecordingPlayer(name, policies.spaces[name], runner, spec, slots, self._seed)
        lineup = Lineup(policies.spaces, config.game.policy_map)
        self._team = Team(self._players, lineup)
        self._matchmaker = None
        if config.game.has_opponents and isinstance(policies, OpponentMaker):
            self._matchmaker = Matchmaker(config, policies, self._team, self._seed)
        with ExitStack() as opened:
            self._games = opened.enter_context(
                opened_games(config.env, config.game.tuple_agents, envs, identity.offered(config), on_progress)
            )
            self._games[0].reset(self._seed)
            lineup.require_all(self._games[0])
            self._opened = opened.pop_all()
        for game in self._games:
            game.with_state = config.game.central_critic
        next_match = self._matchmaker.next_match if self._matchmaker else lambda env: Match(self._team)
        self._arena = Arena(self._games, next_match, self._record, on_progress)

    def close(self) -> None:
        self._opened.close()

    def call_envs(self, so_far: Sequence[EnvCall]) -> None:
        for call in so_far[self._calls_made :]:
            calls.apply_to_each(call, [game.env for game in self._games])
        self._calls_made = len(so_far)

    def set_opponents(self, opponents: Opponents) -> None:
        if self._matchmaker:
            self._matchmaker.update(opponents)

    def rollouts(self, version: int, enough: Callable[[int], bool] = lambda steps: False) -> Rollouts:
        """Plays until a column of some policy is full, or until `enough` says so of the longest."""
        players, arena = self._players.values(), self._arena
        if not arena.matches:
            arena.start(self._seed)
        start, arena.env_seconds = time.perf_counter(), 0.0
        self._team.begin()
        while not any(player.is_full for player in players):
            for player in players:
                player.clock += 1
            arena.step()
            if (longest := max(player.longest for player in players)) and enough(longest):
                break
        rollouts = Rollouts({player.name: player.finish(version) for player in players})
        # What belongs to no one policy goes with the rollout that has the most steps.
        fullest = max(rollouts.values(), key=lambda rollout: rollout.valid.sum())
        fullest.env_seconds = arena.env_seconds
        fullest.inference_seconds = max(0.0, time.perf_counter() - start - arena.env_seconds)
        if self._matchmaker:
            fullest.results, self._matchmaker.results = self._matchmaker.results, []
        return rollouts

    def _record(self, match: Match) -> None:
        if self._matchmaker:
            self._matchmaker.record(match)
        learners = [agent for agent in match.ended if isinstance(agent.player, RecordingPlayer)]
        # Its last agent's episode has gone already if that was over before an opponent's.
        if learners and isinstance(player := learners[-1].player, RecordingPlayer):
            for episode in reversed(player.episodes):
                if episode["slot"] == match.env:
                    episode["team_return"] = sum(agent.total for agent in learners)
                    break


class RecordingPlayer(PolicyPlayer):
    """Writes the moves of a policy that learns into rollouts. Each slot has a column, which has no gaps.

    A step runs from an agent's move to its next one, or to its end. A rollout ends when some column is full. The
    others are then padded with invalid rows, and a move whose outcome is still open starts the next rollout's column.

    What an agent is paid after it has ended belongs to its last step. Once the game has paid so, that step stays open
    until the game ends or the slot is needed. In other games it does not, since it would be stale by then.
    """

    def __init__(self, name: str, spaces: Spaces, runner: Runner, spec: RolloutSpec, slots: np.ndarray, seed: int):
        super().__init__(spaces, runner, spec.width)
        self.name = name
        self.episodes: list[dict[str, float]] = []  # of this rollout
        self.clock = 0  # the arena's steps in this rollout, by which all policies' episodes are put in order
        self._spec = spec
        self._learners_slots = slots
        self._first_steps = np.full(spec.width, seed << 32)
        self._truncated = ObservationRows(spaces, spec.width)
        self._rows = [0] * spec.width  # the finished steps of each column, and so the row of its present move
        self._states = np.zeros((spec.width, spec.state_size), np.float32)  # that meet the observation in that row
        self._rollout = self._blank()
        self._info_sums: dict[int, dict[str, float]] = {}  # over the episode so far, by slot
        self._pays_late = False
        self._waiting: dict[Agent, Event] = {}  # the agents that have ended, and whose last step is open
        self._closed: dict[Agent, tuple[int, dict[str, float]]] = {}  # the others' last rows and episodes

    @property
    def longest(self) -> int:
        return max(self._rows)

    @property
    def is_full(self) -> bool:
        return any(self._rows[agent.slot] == self._spec.length for agent in self._movers)

    def ask(self, agent: Agent, event: Event) -> None:
        if agent.moves:
            self._finish_step(agent.slot, event)
        elif self._waiting and not self._free:
            self.settle(next(iter(self._waiting)))
        super().ask(agent, event)

    def release(self, agent: Agent, event: Event) -> None:
        if not (self._pays_late and agent.moves):
            self._close(agent, event)
            return
        # The env may write over its final observation.
        observation, state = (
            deepcopy((event.observation, event.state)) if event.status is Status.TRUNCATED else (None, None)
        )
        self._waiting[agent] = event._replace(info=dict(event.info), observation=observation, state=state)

    def pay(self, agent: Agent, reward: float) -> None:
        self._pays_late = True
        if event := self._waiting.get(agent):
            self._waiting[agent] = event._replace(reward=event.reward + reward)
        elif agent in self._closed:
            row, episode = self._closed[agent]
            episode["return"] = agent.total
            if agent.moves:
                self._rollout.reward[row, agent.slot] += reward

    def settle(self, agent: Agent) -> None:
        if agent in self._waiting:
            self._close(agent, self._waiting.pop(agent))

    def _close(self, agent: Agent, event: Event) -> None:
        """Writes an agent's last step and its episode, and frees its slot."""
        if agent.moves:
            self._finish_step(agent.slot, event)
            self._states[agent.slot] = 0
            ends = self._rollout.terminated if event.status is Status.TERMINATED else self._rollout.truncated
            ends[self._rows[agent.slot] - 1, agent.slot] = True
            if event.status is Status.TRUNCATED:
                self._truncated.add(agent, event)
        episode = {"step": self.clock, "slot": agent.env, "return": agent.total, "length": agent.moves}
        sums = {f"info/{key}/sum": total for key, total in self._info_sums.pop(agent.slot, {}).items()}
        self.episodes.append(episode | numbers_in(event.info, "info/") | sums)
        self._closed[agent] = self._rows[agent.slot] - 1, self.episodes[-1]
        super().release(agent, event)

    def prepare(self) -> None:
        if self._truncated.agents:  # first, since new agents may have taken their slots
            agents, raw = self._truncated.take(final=True)
            slots = np.array([agent.slot for agent in agents])
            final, core = self.acting.final(raw, slots)
            index = np.stack([np.take(self._rows, slots) - 1, slots], 1)
            self._finals.append(({key: array.copy() for key, array in final.items()}, as_array(core), index))
        if self._asked.agents:
            super().prepare()
            place = self._place()
            for key, array in self._rollout.obs.items():
                array[place] = self._obs[key]
            if self._spec.state_size:
                self._states[self._slots] = as_array(self.acting.core[self._slots])

    def move(self) -> None:
        if self._movers:
            place = self._place()
            super().move()
            self._rollout.log_prob[place] = as_array(self._choice.log_prob)
            for name, array in self._actions.items():
                self._rollout.actions[name][place] = array

    def finish(self, version: int) -> Rollout:
        """Returns the rollout, and starts the next with each slot's newest observation and move."""
        done, rows, columns = self._rollout, np.array(self._rows), np.arange(self._spec.width)
        done.final_obs, done.final_state, done.final_index = map(join, zip(*self._finals, strict=True))
        done.episodes = _table(self.episodes[-done.valid.size :])
        done.version = version
        self._first_steps += rows
        self._rollout = fresh = self._blank()
        for key, array in done.obs.items():
            fresh.obs[key][0] = array[rows, columns]
        moved = np.minimum(rows, self._spec.length - 1), columns
        fresh.log_prob[0] = done.log_prob[moved]
        for name, array in done.actions.items():
            fresh.actions[name][0] = array[moved]
        self._pad(done)
        self.episodes = []
        self._closed = {}
        self.clock = 0
        self._rows = [0] * self._spec.width
        self._free = [(0, slot) for _, slot in self._free]
        heapify(self._free)
        return done

    def _rank(self, slot: int) -> int:
        return self._rows[slot]  # so that the columns fill evenly

    def _place(self) -> tuple[list[int], np.ndarray]:
        return [self._rows[agent.slot] for agent in self._movers], self._slots

    def _finish_step(self, slot: int, event: Event) -> None:
        row = self._rows[slot]
        self._rollout.reward[row, slot] = event.reward
        self._rollout.valid[row, slot] = True
        self._rows[slot] = row + 1
        if event.info:
            sums = self._info_sums.setdefault(slot, {})
            for key, number in numbers_in(event.info).items():
                if (key in sums or len(sums) < MOST_SUMS) and not math.isnan(number):
                    sums[key] = sums.get(key, 0.0) + number

    def _blank(self) -> Rollout:
        """Returns a rollout of invalid steps, whose observations lie in their spaces."""
        rollout = self._spec.allocate()
        for each in self._spec.arrays:
            each.of(rollout)[...] = 0
        for leaf in self._spec.leaves:
            if leaf.sizes or leaf.key == MASK:
                rollout.obs[leaf.key][...] = np.reshape(leaf.starts, leaf.shape) if leaf.sizes else True
        rollout.policy = self.name
        rollout.state[:] = self._states
        rollout.slots[:] = self._learners_slots
        rollout.first_step[:] = self._first_steps
        self._finals = [(rollout.final_obs, rollout.final_state, rollout.final_index)]
        return rollout

    def _pad(self, rollout: Rollout) -> None:
        """Gives the invalid rows legal actions, so that whatever is computed for them is finite."""
        padding = ~rollout.valid
        rollout.log_prob[padding] = 0
        if MASK in rollout.obs:
            masks = rollout.obs[MASK][:-1][padding]
            legal = [masks[:, choice].argmax(1) for choice in self._spec.actions.choices]
            rollout.actions["discrete"][padding] = np.stack(legal, 1)


def _table(rows: list[dict[str, float]]) -> dict[str, np.ndarray]:
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: np.array([row.get(key, np.nan) for row in rows]) for key in keys}
