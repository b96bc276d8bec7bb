"""Env back ends. Only `ProcessVectorEnv` is public."""
