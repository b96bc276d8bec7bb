"""Reads a Graph by passing messages along its edges, in both directions (Gilmer et al. 2017)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from actorlearner.config.schema import PolicyConfig
from actorlearner.data.spaces.observations import Leaf
from actorlearner.data.spaces.storage.graph import GraphLeaf
from actorlearner.policy.encoders import ACTIVATIONS, MLP, Activation, Encoded, has_free_shapes, pool, trimmed
from actorlearner.policy.inputs.base import InputSpec
from actorlearner.policy.inputs.entities import Entities

_WIDTH = 32  # of a node, for each 64 units of --hidden


@dataclass(frozen=True, kw_only=True)
class Graph(Entities):
    """Is the kind of both of a graph's leaves. That of the nodes builds the encoder."""

    @classmethod
    def claims(cls, leaf: Leaf) -> bool:
        return isinstance(leaf, GraphLeaf)

    @classmethod
    def decide(cls, leaf: Leaf, normalise: bool) -> Self:
        spec = super().decide(leaf, normalise)
        # An edge's first part is the numbers of its nodes.
        return replace(spec, parts_as_given=[True, *spec.parts_as_given[1:]]) if leaf.suffix else spec

    def entity_encoder(self, others: Sequence[InputSpec], context: int, config: PolicyConfig) -> nn.Module:
        node, edge = self.shape[1] - 1 + context, others[0].shape[1] - 3
        return GraphEncoder(node, edge, config.hidden or (64,), ACTIVATIONS[config.activation])

    def explain(self) -> str:
        if self.leaf.suffix:
            return f"up to {self.leaf.shape[0]} edges, {self.treatment}"
        return f"graph of up to {self.leaf.shape[0]} nodes, {self.treatment}, read by message passing"


class Round(nn.Module):
    """Moves each node on by the mean of the messages that come along its edges, and of those that come against them."""

    def __init__(self, width: int, edge: int, activation: Activation) -> None:
        super().__init__()
        self.send = nn.Linear(width, 2 * width)
        self.along = nn.Linear(edge, 2 * width) if edge else None
        self.activation = activation()
        self.update = MLP(3 * width, [width], activation)

    def forward(self, nodes: Tensor, edges: Tensor, senders: Tensor, receivers: Tensor, weights: Tensor) -> Tensor:
        """Takes `nodes` [M, W] and `edges` [E, F]. The rest are [2 * E], and count two ports for each node."""
        ports = self.send(nodes).reshape(-1, nodes.shape[1])
        messages = ports.index_select(0, senders)
        if self.along is not None:
            messages = messages + self.along(edges).reshape(-1, nodes.shape[1])
        messages = (self.activation(messages) * weights[:, None]).to(ports.dtype)
        received = torch.zeros_like(ports).scatter_add(0, receivers[:, None].expand_as(messages), messages)
        return nodes + self.update(torch.cat([nodes, received.reshape(nodes.shape[0], 2 * nodes.shape[1])], 1))


class GraphEncoder(nn.Module):
    """Takes one round more than --hidden has layers, so a node sees as many links far, and then pools the nodes."""

    def __init__(self, node: int, edge: int, hidden: Sequence[int], activation: Activation) -> None:
        super().__init__()
        self.entity_features = width = max(1, hidden[0] * _WIDTH // 64)
        self.first = MLP(node + 2, [width], activation)
        self.rounds = nn.ModuleList(Round(width, edge, activation) for _ in range(len(hidden) + 1))
        self.pooled = MLP(2 * width + 1, hidden[-1:], activation)
        self.features = self.pooled.features

    def forward(self, nodes: Tensor, edges: Tensor, context: Tensor | None = None) -> Encoded:
        nodes, edges = trimmed(nodes), trimmed(edges)
        slots = nodes.shape[1]
        first = torch.arange(nodes.shape[0], device=nodes.device)[:, None, None] * slots
        links = (edges[..., :2].long().clamp(0, slots - 1) + first).flatten(0, 1)
        edges = edges.flatten(0, 1)
        if has_free_shapes(edges):
            real = edges[:, -1].nonzero()[:, 0]
            links, edges = links[real], edges[real]

        # Node i has the port 2 * i for what goes along an edge, and 2 * i + 1 for what goes against one.
        direction = torch.arange(2, device=links.device)
        senders, receivers = (2 * links + direction).flatten(), (2 * links.flip(1) + direction).flatten()
        weights = edges[:, -1:].expand(-1, 2).flatten()
        degrees = nodes.new_zeros(2 * nodes.shape[0] * slots).scatter_add(0, receivers, weights)
        weights = weights / degrees.index_select(0, receivers).clamp(min=1)

        seen = [nodes[..., :-1], (1 + degrees).log().reshape(-1, slots, 2)]
        seen += [] if context is None else [context[:, None].expand(-1, slots, -1)]
        encoded = self.first(torch.cat(seen, 2).flatten(0, 1))
        for step in self.rounds:
            encoded = step(encoded, edges[:, 2:-1], senders, receivers, weights)
        encoded = encoded.reshape(-1, slots, self.entity_features)
        return Encoded(self.pooled(pool(encoded, nodes[..., -1] > 0)), torch.cat([encoded, nodes[..., -1:]], 2))
