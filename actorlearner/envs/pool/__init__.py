"""The pool steps batches of envs in worker processes.

Each `worker` serves one adapter. Arrays pass through shared memory, and all else is pickled over a pipe.
"""
