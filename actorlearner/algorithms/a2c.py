"""A2C, the synchronous form of Mnih et al. 2016."""

from actorlearner.algorithms.impala import IMPALA


class A2C(IMPALA):
    """The same gradient. Its defaults take away the lag, and with it the need for V-trace."""

    defaults = "a2c"
