"""Holds the algorithms, one to a file, and the public names for writing another: see docs/own-algorithm.md."""

from actorlearner.algorithms.a2c import A2C
from actorlearner.algorithms.actor_critic import ActorCritic
from actorlearner.algorithms.appo import APPO
from actorlearner.algorithms.base import Algorithm
from actorlearner.algorithms.dqn import DQN
from actorlearner.algorithms.feeds.replay import ReplayFeed
from actorlearner.algorithms.impala import IMPALA
from actorlearner.algorithms.ppo import PPO
from actorlearner.algorithms.sac import SAC
from actorlearner.algorithms.task import Task
from actorlearner.config.schema import option

__all__ = ["A2C", "APPO", "DQN", "IMPALA", "PPO", "SAC", "ActorCritic", "Algorithm", "ReplayFeed", "Task", "option"]
