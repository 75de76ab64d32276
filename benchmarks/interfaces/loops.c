/* C, H and W are macros, so the compiler knows the extents, as an export does. */
#include <math.h>

#include "loops.h"

#define FOR(i, n) for (long i = 0; i < (n); i++)

void planes(float *restrict out, const uint8_t *restrict in) {
    FOR(p, H * W) FOR(c, 3) out[c * H * W + p] = in[p * 3 + c];
}

void any_planes(float *restrict out, const uint8_t *restrict in, long h, long w) {
    FOR(p, h * w) FOR(c, 3) out[c * h * w + p] = in[p * 3 + c];
}

void nhwc(float *restrict out, const float *restrict in) {
    FOR(p, H * W) FOR(c, C) out[p * C + c] = in[c * H * W + p];
}

void blocked(float *restrict out, const float *restrict in) {
    FOR(b, C / 16) FOR(p, H * W) FOR(c, 16)
        out[(b * H * W + p) * 16 + c] = in[(b * 16 + c) * H * W + p];
}

void quantise(int8_t *restrict out, const float *restrict in) {
    FOR(i, C * H * W) {
        float q = rintf(in[i] / 0.125f);
        out[i] = q < -128 ? -128 : q > 127 ? 127 : q;
    }
}

void swish(float *restrict out, const float *restrict in) {
    FOR(i, C * H * W) out[i] = in[i] / (1 + expf(-in[i]));
}

void pool(float *restrict out, const float *restrict in) {
    FOR(c, C) {
        float sum = 0;
        FOR(p, H * W) sum += in[c * H * W + p];
        out[c] = sum / (H * W);
    }
}

void softmax(float *restrict out, const float *restrict in, long rows) {
    for (; rows--; in += H * W, out += H * W) {
        float top = in[0], sum = 0;
        FOR(i, H * W) top = in[i] > top ? in[i] : top;
        FOR(i, H * W) sum += out[i] = expf(in[i] - top);
        FOR(i, H * W) out[i] *= 1 / sum;
    }
}

void normalise(float *restrict out, const uint8_t *restrict in) {
    FOR(p, H * W) FOR(c, 3) out[c * H * W + p] = in[p * 3 + c] * (2 / 255.f) - 1;
}

/* Bilinear, to three quarters of each side. */
void shrink(float *restrict out, const uint8_t *restrict in) {
    enum { ROWS = H * 3 / 4, COLUMNS = W * 3 / 4 };
    int left[COLUMNS];
    float across[COLUMNS];
    FOR(x, COLUMNS) {
        float at = (x + 0.5f) * W / COLUMNS - 0.5f;
        left[x] = 3 * (int)at, across[x] = at - (int)at;
    }
    FOR(y, ROWS) {
        float at = (y + 0.5f) * H / ROWS - 0.5f, down = at - (int)at, row[W * 3];
        const uint8_t *above = in + (int)at * W * 3, *below = above + W * 3;
        FOR(i, W * 3) row[i] = (above[i] + (below[i] - above[i]) * down) * (1 / 255.f);
        FOR(c, 3) FOR(x, COLUMNS) {
            float a = row[left[x] + c], b = row[left[x] + c + 3];
            out[(c * ROWS + y) * COLUMNS + x] = a + (b - a) * across[x];
        }
    }
}
