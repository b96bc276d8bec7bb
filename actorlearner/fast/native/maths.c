// Elementary functions without branches or calls, so that loops over them are vectorised. NaN goes through them all.

INLINE Size least(Size a, Size b) { return a < b ? a : b; }
INLINE Size most(Size a, Size b) { return a > b ? a : b; }
INLINE Size divide_up(Size a, Size b) { return (a + b - 1) / b; }
INLINE Size round_up(Size a, Size b) { return divide_up(a, b) * b; }

INLINE float at_most(float x, float limit) { return limit < x ? limit : x; }
INLINE float at_least(float x, float limit) { return limit > x ? limit : x; }
INLINE float clamp(float x, float low, float high) { return at_most(at_least(x, low), high); }

INLINE uint32_t to_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE float from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

// Returns 2^n e^r, where x = n ln 2 + r. It is exactly 0 below -87, and stops growing at 88.
INLINE float exponential(float x) {
    const float rounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    float inside = clamp(x, -87.0f, 88.0f);
    float shifted = inside * 1.44269504f + rounder;
    float n = shifted - rounder;
    float r = inside - n * 0.693359375f + n * 2.12194440e-4f;
    float tail = 1 / 24.0f + r * (1 / 120.0f + r * (1 / 720.0f + r * (1 / 5040.0f)));
    float series = 1 + r * (1 + r * (0.5f + r * (1 / 6.0f + r * tail)));
    return x < -87.0f ? 0.0f : series * from_bits((to_bits(shifted) + 127) << 23);
}

// Returns n ln 2 + 2 atanh((m - 1) / (m + 1)), where x = 2^n m is positive and m is near 1.
INLINE float logarithm(float x) {
    uint32_t exponent = (to_bits(x) - to_bits(0.70710678f)) & 0xff800000u;
    float m = from_bits(to_bits(x) - exponent);
    float s = (m - 1) / (m + 1);
    float z = s * s;
    float series = s * (2 + z * (2 / 3.0f + z * (2 / 5.0f + z * (2 / 7.0f + z * (2 / 9.0f)))));
    return (float)(int32_t)exponent * (0.693147181f / 0x1p23f) + series + (x - x);
}

// Returns tanh(x) to within 5e-7, as a ratio of polynomials that were fitted on -8 to 8.
INLINE float hyperbolic_tangent(float x) {
    x = clamp(x, -8, 8);
    float z = x * x;
    float above = 1 + z * (0.129303577f + z * (0.00295581089f + z * 1.14751479e-5f));
    float below = 1 + z * (0.462636119f + z * (0.0238357984f + z * (2.39315376e-4f + z * 2.47324351e-7f)));
    return x * above / below;
}

INLINE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

// Returns the standard normal distribution function to within 1e-7 (Abramowitz and Stegun 1964, 7.1.26).
INLINE float normal_cdf(float x) {
    float t = 1 / (1 + 0.231641888f * fabsf(x));
    float high = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
    float series = t * (0.254829592f + t * (-0.284496736f + t * high));
    float tail = 0.5f * series * exponential(-0.5f * x * x);
    return x < 0 ? tail : 1 - tail;
}
