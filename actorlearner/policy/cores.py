"""Defines the LSTM and GRU cores, whose state is one flat row for each slot."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from actorlearner.policy.encoders import require_memory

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

    def forward(self, x: Tensor, state: Tensor, resets: Tensor | None) -> tuple[Tensor, Tensor]:
        """Unrolls `x` [T * B, inputs] from `state` [B, S], which is cleared after the steps in `resets` [T, B]."""
        if torch.compiler.is_exporting():
            return self._step(x, state)
        steps = x.float().view(-1, len(state), x.shape[-1])
        parts = state.reshape(len(state), *self._shape).permute(1, 2, 0, 3).contiguous()
        ends = list(range(1, len(steps)))
        if resets is not None and resets.is_cpu:  # on a GPU, asking would stall it
            ends = (resets[:-1].any(1).nonzero()[:, 0] + 1).tolist()
        outputs = []
        for start, end in pairwise([0, *ends, len(steps)]):
            output, after = self.rnn(steps[start:end], tuple(parts) if len(parts) == 2 else parts[0])
            parts = torch.stack(after) if len(parts) == 2 else after[None]
            if resets is not None:
                parts = parts.masked_fill(resets[end - 1, :, None], 0)
            outputs.append(output)
        return torch.cat(outputs).flatten(0, 1), parts.permute(2, 0, 1, 3).flatten(1)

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
