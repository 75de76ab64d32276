/* What a user would write in place of each exported kernel. */
#include <stdint.h>

void planes(float *out, const uint8_t *in);
void any_planes(float *out, const uint8_t *in, long h, long w);
void nhwc(float *out, const float *in);
void blocked(float *out, const float *in);
void quantise(int8_t *out, const float *in);
void swish(float *out, const float *in);
void pool(float *out, const float *in);
void softmax(float *out, const float *in, long rows);
void normalise(float *out, const uint8_t *in);
void shrink(float *out, const uint8_t *in);
