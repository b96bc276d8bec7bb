// The activation functions and their slopes, on `count` lines of a block.

#define LEAK 0.01f

#define EACH_UNIT for (Size n = 0; n < count; n++) EACH_ROW(r, rows)

// Returns whether the slope needs the function's input. The others' slopes follow from their outputs.
static bool keeps_input(int activation) { return activation == GELU || activation == SILU; }

// `x` and `y` are the same lines, unless the activation keeps its input.
static void activate(int activation, const Line *x, Line *y, Size count, const Rows *rows) {
    switch (activation) {
    case TANH: EACH_UNIT y[n][r] = hyperbolic_tangent(x[n][r]); break;
    case RELU: EACH_UNIT y[n][r] = at_least(x[n][r], 0); break;
    case ELU: EACH_UNIT y[n][r] = x[n][r] > 0 ? x[n][r] : exponential(x[n][r]) - 1; break;
    case GELU: EACH_UNIT y[n][r] = x[n][r] * normal_cdf(x[n][r]); break;
    case SILU: EACH_UNIT y[n][r] = x[n][r] * sigmoid(x[n][r]); break;
    case LEAKY_RELU: EACH_UNIT y[n][r] = x[n][r] > 0 ? x[n][r] : LEAK * x[n][r]; break;
    }
}

INLINE float gelu_slope(float x) { return normal_cdf(x) + x * 0.398942280f * exponential(-0.5f * x * x); }
INLINE float silu_slope(float x) { return sigmoid(x) * (1 + x * (1 - sigmoid(x))); }

// Turns the gradient of the outputs into that of the inputs. `kept` is the inputs if they are kept, or the outputs.
static void activate_backward(int activation, const Line *kept, Line *gradient, Size count, const Rows *rows) {
    switch (activation) {
    case TANH: EACH_UNIT gradient[n][r] *= 1 - kept[n][r] * kept[n][r]; break;
    case RELU: EACH_UNIT gradient[n][r] *= kept[n][r] > 0 ? 1.0f : 0.0f; break;
    case ELU: EACH_UNIT gradient[n][r] *= at_most(kept[n][r], 0) + 1; break;
    case GELU: EACH_UNIT gradient[n][r] *= gelu_slope(kept[n][r]); break;
    case SILU: EACH_UNIT gradient[n][r] *= silu_slope(kept[n][r]); break;
    case LEAKY_RELU: EACH_UNIT gradient[n][r] *= kept[n][r] > 0 ? 1.0f : LEAK; break;
    }
}
