"""Stores a Graph as two padded arrays: one with a row for each node, and one with a row for each edge."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from actorlearner.data.spaces import description
from actorlearner.data.spaces.conversion import as_array
from actorlearner.data.spaces.description import Path, spell
from actorlearner.data.spaces.observations import Leaf, leaves_of, sample_observations
from actorlearner.data.spaces.storage import Room
from actorlearner.data.spaces.storage.sequence import SequenceLeaf
from actorlearner.errors import EnvFault

SPACE = spaces.Graph
_LINKS = Leaf("links", (2,), np.dtype(np.int64), ("links",), low=0, high=2**24)


def describe(space: spaces.Graph) -> dict[str, object]:
    edge = None if space.edge_space is None else description.describe(space.edge_space)
    return {"node": description.describe(space.node_space), "edge": edge}


def rebuild(data: Mapping[str, Any]) -> spaces.Graph:
    node: Any = description.rebuild(data["node"])
    edge: Any = data["edge"] and description.rebuild(data["edge"])
    return spaces.Graph(node, edge)


def leaves(space: spaces.Graph, path: Path, room: Room) -> tuple[list[Leaf], list[str]]:
    name = spell("observation", path)
    nodes = NodesLeaf.of(leaves_of(space.node_space, None, f"{name}.nodes[i]")[0], path, room.entities)
    parts = [] if space.edge_space is None else leaves_of(space.edge_space, None, f"{name}.edges[i]")[0]
    parts = [_LINKS, *(replace(part, path=("features", *part.path)) for part in parts)]
    return [nodes, replace(EdgesLeaf.of(parts, path, room.edges), nodes=nodes)], []


class GraphLeaf(SequenceLeaf):
    padding = (
        "A graph has a row for each node: its features, and then a 1. Its edges have a row each: the numbers of the "
        "two nodes, its features, and then a 1. The other rows are zeros."
    )

    def batch_of(self, value: Any) -> tuple[int, ...]:
        return (len(value),) if isinstance(value, list | tuple) and not hasattr(value, "nodes") else ()

    def _require_graph(self, value: object) -> None:
        if not all(hasattr(value, name) for name in spaces.GraphInstance._fields):
            raise EnvFault(f"{spell('observation', self.path)} is a {type(value).__name__}, and no GraphInstance.")


class NodesLeaf(GraphLeaf):
    def _columns(self, value: Any) -> list[np.ndarray]:
        self._require_graph(value)
        return super()._columns(value.nodes)

    def sample(self, count: int, rng: np.random.Generator) -> list[spaces.GraphInstance]:
        """Returns graphs without edges."""
        return [spaces.GraphInstance(nodes, None, None) for nodes in super().sample(count, rng)]


@dataclass(frozen=True, kw_only=True)
class EdgesLeaf(GraphLeaf):
    suffix = ("edges",)
    rows = "edges"

    nodes: NodesLeaf | None = field(default=None, compare=False)

    def _columns(self, value: Any) -> list[np.ndarray]:
        self._require_graph(value)
        if value.edge_links is None or not len(value.edge_links):
            return super()._columns([])
        assert self.nodes
        columns = super()._columns({"links": as_array(value.edge_links), "features": value.edges})
        links, count = columns[0], self.nodes.count(value)
        if (wrong := (links < 0) | (links >= count) | (links != links.round())).any():
            raise EnvFault(f"{self.name} link to node {links[wrong][0]:g}, but the graph has {count} nodes.")
        return columns

    def with_at_most(self, entities: int) -> Self:
        return replace(self, nodes=self.nodes and self.nodes.with_at_most(entities))

    def sample(self, count: int, rng: np.random.Generator) -> list[spaces.GraphInstance]:
        assert self.nodes
        graphs = []
        for graph in self.nodes.sample(count, rng):
            edges: Any = sample_observations(self.parts, size := int(rng.integers(self.shape[0] + 1)), rng)
            links = rng.integers(self.nodes.count(graph), size=(size, 2))
            graphs.append(graph._replace(edges=edges.get("features"), edge_links=links))
        return graphs
