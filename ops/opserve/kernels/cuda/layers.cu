// Layers on (batch, channels, height, width). Sizes are arguments, so a new size compiles nothing.
// Every tensor has fewer than 2^30 elements; the planner leaves larger ones to the reference.

#ifndef WARP
#define WARP 32
#endif
#define KERNEL extern "C" __global__ void
#define EACH(index, count) \
    for (int index = blockIdx.x * blockDim.x + threadIdx.x; index < (count); index += gridDim.x * blockDim.x)
#define MINUS_INFINITY __int_as_float(0xff800000)

// Along one axis, output i reads i * stride - pad + tap * dilation.
#define AXIS(a) int a##_size, int a##_outputs, int a##_taps, int a##_stride, int a##_dilation, int a##_pad
#define SOURCE(a, output, tap) ((output) * a##_stride - a##_pad + (tap) * a##_dilation)
#define INSIDE(a, place) ((unsigned)(place) < (unsigned)a##_size)

// As NumPy's maximum: a NaN on either side wins.
__device__ inline float larger(float a, float b) { return b > a || b != b ? b : a; }

// Each window as a column: (batch, channels, y_taps, x_taps, y_outputs, x_outputs).
KERNEL unfold(float* columns, const float* images, int count, AXIS(y), AXIS(x)) {
    EACH(index, count) {
        int pixel = index % (y_outputs * x_outputs), row = index / (y_outputs * x_outputs);
        int tap = row % (y_taps * x_taps), plane = row / (y_taps * x_taps);
        int y = SOURCE(y, pixel / x_outputs, tap / x_taps), x = SOURCE(x, pixel % x_outputs, tap % x_taps);
        columns[index] = INSIDE(y, y) && INSIDE(x, x) ? images[(plane * y_size + y) * x_size + x] : 0.0f;
    }
}

KERNEL depthwise(float* result, const float* images, const float* weights, int count, int channels, AXIS(y), AXIS(x)) {
    EACH(index, count) {
        int pixel = index % (y_outputs * x_outputs), plane = index / (y_outputs * x_outputs);
        const float* filter = weights + plane % channels * y_taps * x_taps;
        float sum = 0.0f;
        for (int i = 0; i < y_taps; i++) {
            for (int j = 0; j < x_taps; j++) {
                int y = SOURCE(y, pixel / x_outputs, i), x = SOURCE(x, pixel % x_outputs, j);
                if (INSIDE(y, y) && INSIDE(x, x)) sum += filter[i * x_taps + j] * images[(plane * y_size + y) * x_size + x];
            }
        }
        result[index] = sum;
    }
}

enum Pooling { MAXIMUM, SUM, AVERAGE, AVERAGE_WITH_PADDING };

KERNEL pool(float* result, const float* images, int count, int kind, AXIS(y), AXIS(x)) {
    EACH(index, count) {
        int pixel = index % (y_outputs * x_outputs), plane = index / (y_outputs * x_outputs);
        int top = SOURCE(y, pixel / x_outputs, 0), left = SOURCE(x, pixel % x_outputs, 0);
        int y_first = max(top, 0), y_end = min(top + y_taps, y_size);
        int x_first = max(left, 0), x_end = min(left + x_taps, x_size);
        float total = kind == MAXIMUM ? MINUS_INFINITY : 0.0f;
        for (int y = y_first; y < y_end; y++) {
            for (int x = x_first; x < x_end; x++) {
                float value = images[(plane * y_size + y) * x_size + x];
                total = kind == MAXIMUM ? larger(total, value) : total + value;
            }
        }
        if (kind == AVERAGE) total /= (y_end - y_first) * (x_end - x_first);
        if (kind == AVERAGE_WITH_PADDING)
            total /= (min(top + y_taps, y_size + y_pad) - top) * (min(left + x_taps, x_size + x_pad) - left);
        result[index] = total;
    }
}

// The rest give each row to a warp.
#define EACH_ROW(row, rows) \
    for (int row = (blockIdx.x * blockDim.x + threadIdx.x) / WARP; row < (rows); row += gridDim.x * blockDim.x / WARP)
#define IN_ROW(index, row, length) \
    for (int index = (row) * (length) + threadIdx.x % WARP; index < ((row) + 1) * (length); index += WARP)

__device__ inline float across_warp(float value, bool maximum) {
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        float other = __shfl_xor_sync(0xffffffff, value, distance);
        value = maximum ? larger(value, other) : value + other;
    }
    return value;
}

KERNEL softmax(float* result, const float* data, int rows, int length) {
    EACH_ROW(row, rows) {
        float largest = MINUS_INFINITY, sum = 0.0f;
        IN_ROW(index, row, length) largest = larger(largest, data[index]);
        largest = across_warp(largest, true);
        IN_ROW(index, row, length) sum += result[index] = expf(data[index] - largest);
        sum = across_warp(sum, false);
        IN_ROW(index, row, length) result[index] /= sum;
    }
}

// Mean 0 and variance 1. The scale and shift that follow are fused with whatever follows them.
KERNEL standardize(float* result, const float* data, int rows, int length, float eps) {
    EACH_ROW(row, rows) {
        float sum = 0.0f, squares = 0.0f;
        IN_ROW(index, row, length) sum += data[index];
        float mean = across_warp(sum, false) / length;
        IN_ROW(index, row, length) squares += (data[index] - mean) * (data[index] - mean);
        float scale = 1.0f / sqrtf(across_warp(squares, false) / length + eps);
        IN_ROW(index, row, length) result[index] = (data[index] - mean) * scale;
    }
}
