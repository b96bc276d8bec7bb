"""Batches of envs in worker processes.

In the parent, `vector_env` (and `actorlearner.sb3`) dress a `pool`, which talks to its `workers`.
In each child, `worker` serves one host: a `loop` of plain envs, a `native` batch or an SB3 `vec_env`.
Arrays pass between the two in a `table`; all else is pickled over a pipe.
"""
