"""Plays envs that have several agents, and turns their moves into ordinary rollouts. It imports no torch.

An adapter reports what happens to each agent, the arena passes that on to the agent's player, and the player of a
policy that learns writes it down.
"""
