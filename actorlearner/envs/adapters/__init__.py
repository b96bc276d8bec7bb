"""Adapters step each kind of env from and into `StepArrays`, and are the only code that knows its rules.

An actor's `EnvBatch` drives one directly. The worker pool is an adapter too, and runs another in each of its processes.
"""
