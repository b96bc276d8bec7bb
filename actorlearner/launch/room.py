"""Refuses a run whose actions are too many for its memory, before anything is allocated for them."""

from collections.abc import Iterator, Mapping

from actorlearner.algorithms import ReplayFeed, registry
from actorlearner.config import imports
from actorlearner.config.schema import Config
from actorlearner.data.spaces import Spaces
from actorlearner.processes import hardware

_WEIGHT_COPIES = 4  # the weights, their gradient and Adam's two moments
_OUTPUT_COPIES = 5  # the logits in two layouts, their log-probabilities, and the entropy's two steps


def problems(config: Config, policy_spaces: Mapping[str, Spaces], on_cpu: bool) -> Iterator[str]:
    """Estimates what the output layer and one batch of its outputs take. A GPU holds the batch itself."""
    actor = config.actor
    policy = config.policy
    memory = hardware.memory()
    if imports.is_plain_name(policy.distribution):  # or else it sets its own outputs
        width = policy.core_size if policy.core != "none" else (1, *policy.hidden)[-1]
        replays = issubclass(registry.find(config.algorithm.algo).feed, ReplayFeed)
        for spaces in policy_spaces.values():
            steps = actor.envs_per_actor * actor.rollout_length * actor.batch_rollouts * spaces.seats
            rows = (config.algorithm.minibatch_size or 1) if replays else steps
            weights, outputs = (4 * spaces.actions.outputs * n for n in (_WEIGHT_COPIES * width, _OUTPUT_COPIES * rows))
            if (needed := weights + outputs * on_cpu) > memory:
                smaller = "--minibatch-size" if replays else "--envs-per-actor or --rollout-length"
                fix = "Split the action into parts with MultiDiscrete" + f", or lower {smaller}" * (weights < memory)
                yield (
                    f"the action space has {spaces.actions.outputs:,} values, for which the network needs "
                    f"{needed / 1e9:,.1f} GB, and this machine has {memory / 1e9:.1f} GB of memory. {fix}."
                )
