"""Rollouts and weights over ZeroMQ. docs/architecture.md describes the protocol."""
