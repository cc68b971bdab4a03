// Training-mode BatchNorm and SiLU on a CPU, fused: y = silu(gain * (x - mean) / deviation + shift).
//
// Tensors are channels-last, seen as [rows, channels], in float32 or bfloat16. Narrow layers would leave most of a
// vector idle, so the loops run over blocks of several rows, against per-channel constants repeated to that length.
// Each direction is two passes over memory. Sums are added in a fixed order, so results repeat for a thread count.

#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <vector>

namespace {

using Index = std::int64_t;
using Bfloat16 = std::uint16_t;
using Floats = std::vector<float>;

constexpr Index kLanes = 32;
constexpr Index kBlockLength = 256;
constexpr Index kBlocksPerFloatSum = 64;  // then the sum moves to double precision

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

float load(float value) { return value; }
float load(Bfloat16 value) { return bit_cast<float>(std::uint32_t{value} << 16); }
void store(float& to, float value) { to = value; }
void store(Bfloat16& to, float value) {
  const auto bits = bit_cast<std::uint32_t>(value);
  to = static_cast<Bfloat16>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// 1 / (1 + 2^t) with t = -z log2(e), to about 3e-6. The library's exp would stop the loops from being vectorized.
inline float sigmoid(float z) {
  constexpr float kRounder = 12582912.f;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
  float t = z * -1.44269504f;
  t = t < -60.f ? -60.f : t;
  t = t > 60.f ? 60.f : t;
  const float rounded = t + kRounder, f = t - (rounded - kRounder);
  const float fraction = 1.f + f * (0.69314718f + f * (0.24022651f + f * (0.05550411f + f * (0.00961813f + f * 0.00133336f))));
  return 1.f / (1.f + fraction * bit_cast<float>((bit_cast<std::uint32_t>(rounded) + 127) << 23));
}

struct Blocks {
  Index rows, channels, block_rows;
  int threads;

  Blocks(Index rows, Index channels, int threads) : rows(rows), channels(channels), threads(threads) {
    const Index whole_vectors = kLanes / std::gcd(channels, kLanes);
    block_rows = whole_vectors * std::max<Index>(1, kBlockLength / (whole_vectors * channels));
  }

  Index length() const { return block_rows * channels; }
  Index count() const { return (rows + block_rows - 1) / block_rows; }
  Index length_of(Index block) const { return std::min(block_rows, rows - block * block_rows) * channels; }

  template <class Value>
  Floats repeat(Value value_of_channel) const {
    Floats values(length());
    for (Index c = 0; c < channels; ++c) values[c] = static_cast<float>(value_of_channel(c));
    for (Index i = channels; i < length(); ++i) values[i] = values[i - channels];
    return values;
  }

  // Calls body(offset, length) for each block.
  template <class Body>
  void each(Body body) const {
#pragma omp parallel for schedule(static) num_threads(threads)
    for (Index block = 0; block < count(); ++block) body(block * length(), length_of(block));
  }

  // Calls body(offset, length, first, second), which adds to two rows of sums. Returns their means as [2, channels].
  template <class Body>
  std::vector<double> means(Body body) const {
    std::vector<double> partial(threads * 2 * length());
#pragma omp parallel num_threads(threads)
    {
      Floats sums(2 * length());
      double* mine = &partial[omp_get_thread_num() * sums.size()];
#pragma omp for schedule(static)
      for (Index first = 0; first < count(); first += kBlocksPerFloatSum) {
        for (Index block = first; block < std::min(count(), first + kBlocksPerFloatSum); ++block)
          body(block * length(), length_of(block), &sums[0], &sums[length()]);
        for (std::size_t i = 0; i < sums.size(); ++i) mine[i] += sums[i], sums[i] = 0;
      }
    }
    std::vector<double> means(2 * channels);
    for (Index row = 0; row < threads * 2 * block_rows; ++row)
      for (Index c = 0; c < channels; ++c) means[row / block_rows % 2 * channels + c] += partial[row * channels + c] / rows;
    return means;
  }
};

// `saved` receives [mean, 1 / deviation, scale, offset], each of `channels` values, where z = scale * x + offset.
template <class T>
void forward(const Blocks& blocks, const T* x, T* y, const float* gain, const float* shift, float* running_mean,
             float* running_variance, float* saved, float epsilon, float momentum) {
  const Index channels = blocks.channels;
  // Moments about the first row lose no precision when the mean is far larger than the deviation.
  const Floats pivot = blocks.repeat([&](Index c) { return load(x[c]); });
  const auto moments = blocks.means([x, pivot = pivot.data()](Index at, Index length, float* sum, float* squares) {
#pragma omp simd
    for (Index i = 0; i < length; ++i) {
      const float value = load(x[at + i]) - pivot[i];
      sum[i] += value;
      squares[i] += value * value;
    }
  });
  for (Index c = 0; c < channels; ++c) {
    const double mean = pivot[c] + moments[c], variance = std::max(moments[channels + c] - moments[c] * moments[c], 0.0);
    const double inverse = 1 / std::sqrt(variance + epsilon);
    running_mean[c] += momentum * (mean - running_mean[c]);
    running_variance[c] += momentum * (variance * blocks.rows / std::max<Index>(blocks.rows - 1, 1) - running_variance[c]);
    saved[c] = mean;
    saved[channels + c] = inverse;
    saved[2 * channels + c] = gain[c] * inverse;
    saved[3 * channels + c] = shift[c] - mean * gain[c] * inverse;
  }
  const Floats scale = blocks.repeat([&](Index c) { return saved[2 * channels + c]; });
  const Floats offset = blocks.repeat([&](Index c) { return saved[3 * channels + c]; });
  blocks.each([x, y, scale = scale.data(), offset = offset.data()](Index at, Index length) {
#pragma omp simd
    for (Index i = 0; i < length; ++i) {
      const float z = load(x[at + i]) * scale[i] + offset[i];
      store(y[at + i], z * sigmoid(z));
    }
  });
}

// The rows of `dy` lie `pitch` elements apart, because a concatenation hands back a slice of its own gradient.
template <class T>
void backward(const Blocks& blocks, const T* x, const T* dy, Index pitch, const float* saved, T* dx, float* dgain,
              float* dshift) {
  const Index channels = blocks.channels;
  const auto saved_row = [&](Index row) { return blocks.repeat([&](Index c) { return saved[row * channels + c]; }); };
  const Floats mean = saved_row(0), inverse = saved_row(1), scale = saved_row(2), offset = saved_row(3);
  const auto means = blocks.means([=, mean = mean.data(), scale = scale.data(), offset = offset.data()](
                                      Index at, Index length, float* sum, float* products) {
    const T* incoming = dy + at / channels * pitch;
    if (pitch != channels && length > channels) {
      for (Index i = 0; i < length; i += channels, incoming += pitch) std::memcpy(dx + at + i, incoming, channels * sizeof(T));
      incoming = dx + at;
    }
#pragma omp simd
    for (Index i = 0; i < length; ++i) {
      const float value = load(x[at + i]), z = value * scale[i] + offset[i], s = sigmoid(z);
      const float dz = load(incoming[i]) * s * (1.f + z * (1.f - s));
      store(dx[at + i], dz);
      sum[i] += dz;
      products[i] += dz * (value - mean[i]);
    }
  });
  for (Index c = 0; c < channels; ++c) {
    dshift[c] = means[c] * blocks.rows;
    dgain[c] = means[channels + c] * inverse[c] * blocks.rows;
  }
  const Floats slope = blocks.repeat([&](Index c) { return -scale[c] * inverse[c] * inverse[c] * means[channels + c]; });
  const Floats level = blocks.repeat([&](Index c) { return -scale[c] * means[c] - slope[c] * mean[c]; });
  blocks.each([x, dx, scale = scale.data(), slope = slope.data(), level = level.data()](Index at, Index length) {
#pragma omp simd
    for (Index i = 0; i < length; ++i) store(dx[at + i], load(dx[at + i]) * scale[i] + load(x[at + i]) * slope[i] + level[i]);
  });
}

}  // namespace

extern "C" void norm_silu_forward(bool half, int threads, Index rows, Index channels, const void* x, void* y,
                                  const float* gain, const float* shift, float* running_mean, float* running_variance,
                                  float* saved, float epsilon, float momentum) {
  const auto run = [&](auto* out) {
    forward(Blocks(rows, channels, threads), static_cast<const std::decay_t<decltype(*out)>*>(x), out, gain, shift,
            running_mean, running_variance, saved, epsilon, momentum);
  };
  half ? run(static_cast<Bfloat16*>(y)) : run(static_cast<float*>(y));
}

extern "C" void norm_silu_backward(bool half, int threads, Index rows, Index channels, const void* x, const void* dy,
                                   Index pitch, const float* saved, void* dx, float* dgain, float* dshift) {
  const auto run = [&](auto* out) {
    using Input = const std::decay_t<decltype(*out)>*;
    backward(Blocks(rows, channels, threads), static_cast<Input>(x), static_cast<Input>(dy), pitch, saved, out, dgain, dshift);
  };
  half ? run(static_cast<Bfloat16*>(dx)) : run(static_cast<float*>(dx));
}
