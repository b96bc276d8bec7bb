"""Defines the LSTM and GRU cores, whose state is one flat row for each slot."""

from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from actorlearner.policy.encoders import require_memory
from actorlearner.processes import hardware

_KEEP_BIASES = (-2.0, 4.0)


class Core(nn.Module):
    def __init__(self, kind: str, inputs: int, size: int, layers: int) -> None:
        super().__init__()
        require_memory((4 if kind == "lstm" else 3) * size * max(inputs, size))
        self.rnn = (nn.LSTM if kind == "lstm" else nn.GRU)(inputs, size, layers)
        self._shape = (2 if kind == "lstm" else 1, layers, size)
        self.features = size
        self.state_size = self._shape[0] * layers * size

    @torch.no_grad()
    def spread_memory_spans(self) -> None:
        """Biases the gates, so that units keep their state for one step to about fifty (Tallec and Ollivier 2018).

        With no bias each would halve its state at every step, and no gradient would reach a cue from long ago.
        """
        keep = torch.linspace(*_KEEP_BIASES, self.features)
        for layer in range(self.rnn.num_layers):
            gates = getattr(self.rnn, f"bias_hh_l{layer}").view(-1, self.features)
            gates[1] = keep  # the LSTM's forget gate, and the GRU's update gate
            if isinstance(self.rnn, nn.LSTM):
                gates[0] = -keep

    def train(self, mode: bool = True) -> Self:
        """Keeps the layers in training mode, which changes no result. In eval mode cuDNN has no backward pass."""
        super().train(mode).rnn.train()
        return self

    def forward(self, x: Tensor, state: Tensor, resets: Tensor | None) -> tuple[Tensor, Tensor]:
        """Unrolls `x` [T * B, inputs] from `state` [B, S], which is cleared after the steps in `resets` [T, B].

        On a GPU, `resets` should be on the host. Otherwise each step is a call of its own, since asking would stall.
        """
        if torch.compiler.is_exporting():
            return self._step(x, state)
        parts = state.reshape(len(state), *self._shape).permute(1, 2, 0, 3).contiguous()
        if resets is not None and resets.is_cpu and not x.is_cpu:
            outputs, parts = self._packed(x.float(), parts, resets.numpy())
        else:
            outputs, parts = self._in_stretches(x.float().view(-1, len(state), x.shape[-1]), parts, resets)
        return outputs, parts.permute(2, 0, 1, 3).flatten(1)

    def _run(self, inputs: Tensor | PackedSequence, parts: Tensor) -> tuple[Any, Tensor]:
        outputs, after = self.rnn(inputs, tuple(parts) if len(parts) == 2 else parts[0])
        return outputs, torch.stack(after) if len(parts) == 2 else after[None]

    def _in_stretches(self, steps: Tensor, parts: Tensor, resets: Tensor | None) -> tuple[Tensor, Tensor]:
        """Makes a call for each stretch of time in which no column is cleared."""
        ends = [] if resets is None else list(range(1, len(steps)))
        if resets is not None and resets.is_cpu:
            ends = (resets[:-1].any(1).nonzero()[:, 0] + 1).tolist()
        outputs = []
        for start, end in pairwise([0, *ends, len(steps)]):
            output, parts = self._run(steps[start:end], parts)
            if resets is not None:
                parts = parts.masked_fill(resets[end - 1, :, None], 0)
            outputs.append(output)
        return torch.cat(outputs).flatten(0, 1), parts

    def _packed(self, x: Tensor, parts: Tensor, resets: np.ndarray) -> tuple[Tensor, Tensor]:
        """Makes one call, in which each piece of a column between two resets is a sequence of its own."""
        length, width = resets.shape
        begins = np.concatenate([np.ones((1, width), bool), resets[:-1]]).T.ravel()  # column by column
        starts, piece = np.flatnonzero(begins), begins.cumsum() - 1
        longest_first = np.argsort(-np.bincount(piece), kind="stable")
        rank = longest_first.argsort()[piece]
        age = np.arange(len(piece)) - starts[piece]
        rows = np.arange(len(x)).reshape(length, width).T.ravel()[np.lexsort((rank, age))]
        columns, times = np.divmod(starts[longest_first], length)

        placed = partial(hardware.tensor, where=x.device)
        packed = PackedSequence(x.index_select(0, placed(rows)), torch.from_numpy(np.bincount(age)))
        first = parts.index_select(2, placed(columns)).masked_fill(placed(times > 0)[:, None], 0)
        outputs, after = self._run(packed, first)
        last = after.index_select(2, placed(rank[length - 1 :: length].copy()))
        return outputs.data.index_select(0, placed(rows.argsort())), last.masked_fill(placed(resets[-1])[:, None], 0)

    def _step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Takes one step with plain cells, since tracing a whole RNN fixes its batch size."""
        layers, parts = self.rnn.num_layers, list(state.split(self.features, 1))
        for layer in range(layers):
            weights = [getattr(self.rnn, f"{kind}_{of}_l{layer}") for kind in ("weight", "bias") for of in ("ih", "hh")]
            if isinstance(self.rnn, nn.LSTM):
                parts[layer::layers] = torch.lstm_cell(x, parts[layer::layers], *weights)
            else:
                parts[layer] = torch.gru_cell(x, parts[layer], *weights)
            x = parts[layer]
        return x, torch.cat(parts, 1)
