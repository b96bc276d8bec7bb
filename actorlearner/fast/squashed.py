"""Describes an MLP with a squashed Gaussian head to the native kernels."""

from actorlearner.fast import structs
from actorlearner.fast.native.binding import STRUCTS, Struct
from actorlearner.fast.native_inputs import NativeInputs
from actorlearner.fast.native_network import Offsets, activation_of, hidden_layers, layer_struct, mlp_struct
from actorlearner.policy.encoders import MLP
from actorlearner.policy.heads import LOG_STD_RANGE, SquashedGaussian
from actorlearner.policy.network import Branch, Tower
from actorlearner.policy.policy import Policy


def obstacle(policy: Policy) -> str | None:
    """Returns why the kernels cannot run the policy, if they cannot."""
    if found := structs.network_obstacle(policy, heads=(SquashedGaussian,)):
        return found
    towers = [each for each in policy.network.modules() if isinstance(each, Tower)]
    if towers[1:]:
        return "the network has a separate critic"
    is_one_mlp = len(towers[0].branches) == 1 and type(_branch(policy).encoder) is MLP and not towers[0].mixer
    return None if is_one_mlp and not policy.state_size else "the network is more than an MLP"


def policy_struct(policy: Policy, inputs: NativeInputs, offsets: Offsets | None = None) -> Struct:
    branch = _branch(policy)
    hidden = list(branch.encoder.children())
    layers = [*hidden_layers(hidden, offsets), layer_struct(policy.network.get_submodule("output"), offsets)]
    return STRUCTS["SquashedPolicy"](
        inputs=inputs.struct(branch.keys),
        mlp=mlp_struct(layers, activation_of(hidden)),
        actions=policy.spaces.actions.continuous,
        log_std_offset=policy.head.log_std_offset,
        log_std_min=LOG_STD_RANGE[0],
        log_std_max=LOG_STD_RANGE[1],
    )


def _branch(policy: Policy) -> Branch:
    return next(each for each in policy.network.modules() if isinstance(each, Branch))
