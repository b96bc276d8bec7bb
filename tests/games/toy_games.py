"""Small games whose right rollouts are known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

NUMBER = spaces.Box(-1e6, 1e6, (1,), np.float32)
TWO = spaces.Discrete(2)


class Turns(AECEnv):
    """Keeps PettingZoo's books. A subclass says what a move does."""

    metadata = {}
    possible_agents = ["first", "second"]

    def observation_space(self, agent):
        return NUMBER

    def action_space(self, agent):
        return TWO

    def observe(self, agent):
        return np.array([self.moves], np.float32)

    def reset(self, seed=None, options=None):
        self.agents, self.moves = [], 0
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations, self.infos = {}, {}, {}, {}, {}
        for agent in self.starters():
            self.add(agent)
        self.agent_selection = self.agents[0]

    def starters(self):
        return self.possible_agents

    def add(self, agent):
        self.agents.append(agent)
        self.rewards[agent] = self._cumulative_rewards[agent] = 0
        self.terminations[agent] = self.truncations[agent] = False
        self.infos[agent] = {}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        self._cumulative_rewards[agent] = 0
        self._clear_rewards()
        self.moves += 1
        self.agent_selection = self.agents[(self.agents.index(agent) + 1) % len(self.agents)]
        self.play(agent, action)
        self._accumulate_rewards()
        self._deads_step_first()

    def win(self, winner):
        self.rewards = {agent: 1 if agent == winner else -1 for agent in self.agents}
        self.terminations = dict.fromkeys(self.agents, True)


class Race(Turns):
    """Is won by whoever makes move number `length`. Agents see how many moves have been made."""

    def __init__(self, length=5):
        self.length = length

    def lengthen(self, length):
        self.length = length

    def play(self, agent, action):
        if self.moves == self.length:
            self.win(agent)


class Higher(Turns):
    """Each agent sees its seat and picks 0 or 1. The higher pick wins."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def render(self):
        return np.full((8, 8, 3), 100 * self.moves, np.uint8)

    def play(self, agent, action):
        if agent == "first":
            self.pick = action
        elif self.pick == action:
            self.terminations = dict.fromkeys(self.agents, True)
        else:
            self.win("first" if self.pick else "second")


def zero(observation):
    return 0


def one_if_first(observation, agent):
    return int(agent == "first")


class Nim(Turns):
    """Agents take one to three of ten stones, and whoever takes the last wins. The mask is in the info."""

    def observation_space(self, agent):
        return spaces.Discrete(11)

    def action_space(self, agent):
        return spaces.Discrete(3, start=1)

    def observe(self, agent):
        return self.stones

    def reset(self, seed=None, options=None):
        super().reset()
        self.stones = 10
        self.infos["first"] = {"action_mask": np.ones(3, np.int8)}

    def play(self, agent, action):
        assert 1 <= action <= min(3, self.stones)
        self.stones -= action
        self.infos = {each: {"action_mask": np.arange(3) < self.stones} for each in self.agents}
        if not self.stones:
            self.win(agent)


class Ledger:
    """Notes each true transition of a random game. Every observation is a number that no other has."""

    def __init__(self, env_index, books):
        self.rng = np.random.default_rng(env_index)
        self.count = 10_000 * env_index
        self.books = books  # by observation: action, reward, successor, ending, and whether it is a life's first

    def begin(self):
        self.open, self.shown, self.born = {}, {}, 0

    def newborn(self):
        self.born += 1
        return f"agent_{self.born}"

    def show(self, agent):
        self.count += 1
        self.shown[agent] = self.count

    def moved(self, agent, action):
        if agent in self.open:
            self.open[agent]["next"] = self.shown[agent]
        entry = {"action": int(action), "reward": 0, "next": None, "ending": None, "first": agent not in self.open}
        self.open[agent] = self.books[self.shown[agent]] = entry

    def fate(self, agent):
        """Returns an agent's reward, and whether it is terminated and truncated."""
        reward, luck = int(self.rng.integers(-3, 4)), self.rng.random()
        terminated, truncated = luck < 0.12, 0.08 < luck < 0.2
        self.show(agent)
        if entry := self.open.get(agent):
            entry["reward"] += reward
            entry["ending"] = "terminated" if terminated else "truncated" if truncated else None
            entry["next"] = self.shown[agent] if entry["ending"] == "truncated" else None
        return reward, terminated, truncated


class TurnCrowd(Turns):
    """Has up to three agents, which are born, paid, ended and given the turn at random. It lists none."""

    possible_agents = None

    def __init__(self, books, env_index=0):
        self.ledger = Ledger(env_index, books)

    def starters(self):
        self.ledger.begin()
        return [self.ledger.newborn() for _ in range(2)]

    def add(self, agent):
        super().add(agent)
        self.ledger.show(agent)

    def observe(self, agent):
        return np.array([self.ledger.shown[agent]], np.float32)

    def play(self, agent, action):
        self.ledger.moved(agent, action)
        for each in self.agents:
            self.rewards[each], self.terminations[each], self.truncations[each] = self.ledger.fate(each)
        if len(self.agents) < 3 and self.ledger.rng.random() < 0.3:
            self.add(self.ledger.newborn())
        if living := [each for each in self.agents if not (self.terminations[each] or self.truncations[each])]:
            self.agent_selection = living[self.ledger.rng.integers(len(living))]


class Together(ParallelEnv):
    metadata = {}

    def observation_space(self, agent):
        return NUMBER

    def action_space(self, agent):
        return TWO


class Crowd(Together):
    """Is `TurnCrowd` with all agents moving at once, and one buffer for each observation."""

    def __init__(self, books, env_index=0):
        self.ledger = Ledger(env_index, books)
        self.buffer = np.zeros((8, 1), np.float32)

    def reset(self, seed=None, options=None):
        self.ledger.begin()
        self.agents = [self.ledger.newborn() for _ in range(2)]
        for agent in self.agents:
            self.ledger.show(agent)
        return self.seen(self.agents) | {"common": None}, {}

    def seen(self, agents):
        self.buffer[: len(agents), 0] = [self.ledger.shown[agent] for agent in agents]
        return dict(zip(agents, self.buffer, strict=False))

    def step(self, actions):
        assert list(actions) == self.agents
        for agent, action in actions.items():
            self.ledger.moved(agent, action)
        fates = {agent: self.ledger.fate(agent) for agent in self.agents}
        self.agents = [agent for agent, fate in fates.items() if not any(fate[1:])]
        if len(self.agents) < 3 and self.ledger.rng.random() < 0.3:
            self.agents.append(born := self.ledger.newborn())
            self.ledger.show(born)
            fates[born] = 0, False, False
        return self.seen(list(fates)), *({agent: fate[i] for agent, fate in fates.items()} for i in range(3)), {}


class Shifts(Together):
    """Pays 1 a step. The early agent is truncated after two steps, and the late one terminated after four."""

    possible_agents = ["early", "late"]

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, np.zeros(1, np.float32)), {}

    def step(self, actions):
        self.steps += 1
        terminated, truncated = {"late": self.steps == 4}, {"early": self.steps == 2}
        self.agents = [agent for agent in self.agents if not (terminated.get(agent) or truncated.get(agent))]
        seen = dict.fromkeys(actions, np.array([self.steps], np.float32))
        return seen, dict.fromkeys(actions, 1.0), terminated, truncated, {}


class Hunt(Together):
    """Pays each agent for naming its cue: two hunters by a choice of three, and the prey by a number."""

    possible_agents = ["hunter_0", "hunter_1", "prey_0"]

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (2,)) if agent == "prey_0" else spaces.Discrete(3, start=4)

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,)) if agent == "prey_0" else spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.cues = {agent: int(self.rng.integers(4, 7)) for agent in self.agents[:2]}
        self.cues["prey_0"] = self.rng.uniform(-1, 1, 2).astype(np.float32)
        return self.cues, {}

    def step(self, actions):
        rewards = {agent: float(actions[agent] == self.cues[agent] - 4) for agent in self.agents[:2]}
        rewards["prey_0"] = -abs(actions["prey_0"][0] - self.cues["prey_0"][0])
        self.agents = []
        return self.cues, rewards, dict.fromkeys(actions, True), {}, {}


class Secret(Together):
    """Pays each of two agents a coin that only the other one sees."""

    possible_agents = ["a", "b"]

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.coins = self.rng.choice([-1, 1], (2, 1)).astype(np.float32)
        return dict(zip(self.agents, self.coins[::-1], strict=True)), {}

    def step(self, actions):
        self.agents = []
        return {}, dict(zip(actions, self.coins[:, 0], strict=True)), dict.fromkeys(actions, True), {}, {}


class SecretWithState(Secret):
    """Shows the coins in its state alone."""

    def state(self):
        return self.coins[:, 0]

    def reset(self, seed=None, options=None):
        return dict.fromkeys(super().reset(seed)[0], np.zeros(1, np.float32)), {}


class Pair(gym.Env):
    """Has a Tuple of two agents, and pays each its own action plus its number for three steps."""

    observation_space = spaces.Tuple([NUMBER, NUMBER])
    action_space = spaces.Tuple([TWO, TWO])

    def reset(self, seed=None, options=None):
        self.steps = 0
        return tuple(np.array([[0], [1]], np.float32)), {}

    def step(self, action):
        self.steps += 1
        return tuple(np.array([[0], [1]], np.float32)), [action[0], action[1] + 1], False, self.steps == 3, {}
