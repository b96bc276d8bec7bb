"""Describes an MLP with a squashed Gaussian head to the native kernels."""

from typing import Any

from actorlearner.fast import structs
from actorlearner.fast.native.binding import STRUCTS, Struct
from actorlearner.policy.heads import LOG_STD_RANGE, SquashedGaussian


def obstacle(policy: Any) -> str | None:
    """Returns why the kernels cannot run the policy, if they cannot."""
    found = structs.network_obstacle(policy, heads=(SquashedGaussian,))
    return found or ("the network has a separate critic" if len(policy.network.towers) > 1 else None)


def policy_struct(policy: Any, inputs: structs.NativeInputs, offsets: structs.Offsets | None = None) -> Struct:
    network = policy.network
    last = structs.layer_struct(network.output, offsets)
    return STRUCTS["SquashedPolicy"](
        inputs=inputs.struct,
        mlp=structs.mlp_struct(list(network.towers[0].branches[0].encoder), last, offsets),
        actions=policy.spaces.actions.continuous,
        log_std_offset=policy.head.log_std_offset,
        log_std_min=LOG_STD_RANGE[0],
        log_std_max=LOG_STD_RANGE[1],
    )
