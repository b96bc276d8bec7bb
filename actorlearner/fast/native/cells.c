// The GRU's and the LSTM's cell as torch defines them, on `count` units.
//
// Each array has several parts, which lie `stride` floats apart. The state is the output, and then an LSTM's cell.
// `gates` comes with the sums of the inputs and `recurrent` with those of the state, one part for each gate. `gates`
// is left with the gates' values, and with one more part that the backward pass needs.

static Size gate_count(int cell) { return cell == LSTM ? 4 : 3; }
static Size state_parts(int cell) { return cell == LSTM ? 2 : 1; }

// Returns the sigmoid to within 3e-7, in half of its time.
INLINE float gate(float x) { return 0.5f + 0.5f * hyperbolic_tangent(0.5f * x); }

INLINE void gru_cell(float *gates, const float *recurrent, const float *before, float *after, Size stride, Size count) {
    SIMD for (Size n = 0; n < count; n++) {
        float reset = gate(gates[n] + recurrent[n]);
        float keep = gate(gates[stride + n] + recurrent[stride + n]);
        float recalled = recurrent[2 * stride + n];
        float fresh = hyperbolic_tangent(gates[2 * stride + n] + reset * recalled);
        after[n] = fresh + keep * (before[n] - fresh);
        gates[n] = reset;
        gates[stride + n] = keep;
        gates[2 * stride + n] = fresh;
        gates[3 * stride + n] = recalled;
    }
}

INLINE void lstm_cell(
    float *gates, const float *recurrent, const float *before, float *after, Size stride, Size count
) {
    SIMD for (Size n = 0; n < count; n++) {
        float write = gate(gates[n] + recurrent[n]);
        float keep = gate(gates[stride + n] + recurrent[stride + n]);
        float fresh = hyperbolic_tangent(gates[2 * stride + n] + recurrent[2 * stride + n]);
        after[stride + n] = keep * before[stride + n] + write * fresh;
        gates[n] = write;
        gates[stride + n] = keep;
        gates[2 * stride + n] = fresh;
    }
    SIMD for (Size n = 0; n < count; n++) {
        float show = gate(gates[3 * stride + n] + recurrent[3 * stride + n]);
        float squashed = hyperbolic_tangent(after[stride + n]);
        after[n] = show * squashed;
        gates[3 * stride + n] = show;
        gates[4 * stride + n] = squashed;
    }
}

// `before` and `after` may be the same.
static void cell_forward(
    int cell, float *gates, const float *recurrent, const float *before, float *after, Size stride, Size count
) {
    if (cell == LSTM) lstm_cell(gates, recurrent, before, after, stride, count);
    else gru_cell(gates, recurrent, before, after, stride, count);
}

// The backward passes take parts of `size` units that follow each other. They write the gradients of the sums, and
// turn `d_state` from that of the state after the step into that of the state before it, but for what goes through
// the recurrent sums. `d_output` is what the layer above adds.

static void gru_backward(
    const float *gates, const float *before, const float *d_output, float *d_state, float *d_gates, float *d_recurrent,
    Size size
) {
    SIMD for (Size n = 0; n < size; n++) {
        float reset = gates[n], keep = gates[size + n], fresh = gates[2 * size + n], recalled = gates[3 * size + n];
        float d_after = d_state[n] + d_output[n];
        float d_fresh = d_after * (1 - keep) * (1 - fresh * fresh);
        d_gates[n] = d_recurrent[n] = d_fresh * recalled * reset * (1 - reset);
        d_gates[size + n] = d_recurrent[size + n] = d_after * (before[n] - fresh) * keep * (1 - keep);
        d_gates[2 * size + n] = d_fresh;
        d_recurrent[2 * size + n] = d_fresh * reset;
        d_state[n] = d_after * keep;
    }
}

// Both kinds of sums have the same gradient.
static void lstm_backward(
    const float *gates, const float *before, const float *d_output, float *d_state, float *d_gates, Size size
) {
    SIMD for (Size n = 0; n < size; n++) {
        float write = gates[n], keep = gates[size + n], fresh = gates[2 * size + n], show = gates[3 * size + n];
        float squashed = gates[4 * size + n], d_after = d_state[n] + d_output[n];
        float d_cell = d_state[size + n] + d_after * show * (1 - squashed * squashed);
        d_gates[n] = d_cell * fresh * write * (1 - write);
        d_gates[size + n] = d_cell * before[size + n] * keep * (1 - keep);
        d_gates[2 * size + n] = d_cell * write * (1 - fresh * fresh);
        d_gates[3 * size + n] = d_after * squashed * show * (1 - show);
        d_state[n] = 0;
        d_state[size + n] = d_cell * keep;
    }
}
