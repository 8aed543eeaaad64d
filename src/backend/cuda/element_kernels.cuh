#pragma once

// Kernels with one thread for each element of the result.

#include <cmath>

#include "backend/backend.hpp"
#include "backend/cholesky.hpp"
#include "backend/cuda/launch.cuh"
#include "backend/philox.hpp"

namespace deepnorm::gpu {

struct Fill {
  View out;
  float value;

  __device__ void operator()(Index r, Index c) const { out(r, c) = value; }
};

/// a·x + b·y + bias_scale·bias[row], where any operand may be absent.
struct Combine {
  View out;
  float a;
  View x;
  float b;
  View y;
  float bias_scale;
  View bias;

  __device__ void operator()(Index r, Index c) const {
    out(r, c) = a * x.or_zero(r, c) + b * y.or_zero(r, c) + bias_scale * bias.or_zero(0, r);
  }
};

struct Hadamard {
  View out, x, y, addend;

  __device__ void operator()(Index r, Index c) const {
    out(r, c) = x(r, c) * y(r, c) + addend.or_zero(r, c);
  }
};

struct ScaleRows {
  View out, x, gain, shift, addend;

  __device__ void operator()(Index r, Index c) const {
    out(r, c) = gain(0, r) * x(r, c) + shift.or_zero(0, r) + addend.or_zero(r, c);
  }
};

struct SumRows {
  View out;
  float scale;
  View x, y, addend;

  __device__ void operator()(Index /*only_row*/, Index r) const {
    float sum = 0;
    for (Index c = 0; c < x.columns; ++c) sum += y.present() ? x(r, c) * y(r, c) : x(r, c);
    out(0, r) = scale * sum + addend.or_zero(0, r);
  }
};

/// x·gate(x) if v is absent, and otherwise its derivative times v.
struct Activate {
  View out, v, x;
  Nonlinearity kind;

  __device__ void operator()(Index r, Index c) const {
    const float z = x(r, c);
    float gate = z > 0 ? 1.0F : 0.0F;
    float slope = 0;
    if (kind == Nonlinearity::gelu) {
      gate = 0.5F * erfcf(-0.70710678F * z);
      slope = 0.39894228F * expf(-0.5F * z * z);
    } else if (kind == Nonlinearity::silu) {
      gate = 1 / (1 + expf(-z));
      slope = gate / (1 + expf(z));
    }
    out(r, c) = v.present() ? (gate + z * slope) * v(r, c) : z * gate;
  }
};

struct Rotate {
  View out, x;
  Rotation rotation;

  __device__ void operator()(Index r, Index c) const {
    const Index half = rotation.head_size / 2;
    // In double precision, since float32 loses a late position's angle.
    const double angle = rotation.direction * static_cast<double>(c % rotation.sequence_length) *
                         pow(rotation.ratio, static_cast<double>(r % half));
    const float partner = r % rotation.head_size < half ? -x(r + half, c) : x(r - half, c);
    out(r, c) = static_cast<float>(cos(angle)) * x(r, c) + static_cast<float>(sin(angle)) * partner;
  }
};

__device__ inline std::uint32_t trial_of(const RandomStream& stream) {
  return (stream.first_trial + blockIdx.y * stream.trial_step) % stream.trial_period;
}

/// One thread for each counter.
struct DrawNormal {
  View out;
  RandomStream stream;
  float deviation;

  __device__ void operator()(Index row_group, Index c) const {
    const philox::Words words = philox::words_for(
        stream.key, trial_of(stream), stream.first_row / philox::rows_per_counter + row_group,
        stream.first_column + c);
    Index r = row_group * philox::rows_per_counter;
    for (const std::uint32_t word : words.at) {
      float first = 0;
      float second = 0;
      philox::normal_pair(word, first, second);
      if (r < out.rows) out(r, c) = deviation * first;
      if (r + 1 < out.rows) out(r + 1, c) = deviation * second;
      r += 2;
    }
  }
};

struct DrawOneHot {
  View out;
  RandomStream stream;

  __device__ void operator()(Index r, Index c) const {
    out(r, c) = r == philox::uniform_index(stream.key, trial_of(stream), c, out.rows) ? 1.0F : 0.0F;
  }
};

struct AdamFirstDirection {
  View gradient;
  float epsilon;

  __device__ void operator()(Index r, Index c) const {
    gradient(r, c) /= fabsf(gradient(r, c)) + epsilon;
  }
};

struct AdamUpdate {
  View weights, first, second, gradient;
  /// Each is 1 − decay.
  float first_uptake, second_uptake;
  float first_correction, second_correction, epsilon, learning_rate;

  __device__ void operator()(Index r, Index c) const {
    const float g = gradient(r, c);
    const float m = first(r, c) += first_uptake * (g - first(r, c));
    const float v = second(r, c) += second_uptake * (g * g - second(r, c));
    const float direction = first_correction * m / (sqrtf(second_correction * v) + epsilon);
    if (weights.present()) {
      weights(r, c) -= learning_rate * direction;
    } else {
      gradient(r, c) = direction;
    }
  }
};

struct Cholesky {
  View lower, inverse, gram;

  __device__ void operator()(Index /*only_row*/, Index /*only_column*/) const {
    factor_rows(gram.rows, lower, inverse, gram);
  }
};

struct MatchNorm {
  View x, wanted, own;

  __device__ void operator()(Index r, Index c) const {
    if (wanted(0, 0) != 0 && own(0, 0) != 0) x(r, c) *= sqrtf(wanted(0, 0)) / sqrtf(own(0, 0));
  }
};

}  // namespace deepnorm::gpu
