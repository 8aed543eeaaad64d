// Attention for one head of one sequence.
// Compiled once for each instruction set, so the include guard toggles.
#if defined(DEEPNORM_SIMD_ATTENTION) == defined(HWY_TARGET_TOGGLE)
#ifdef DEEPNORM_SIMD_ATTENTION
#undef DEEPNORM_SIMD_ATTENTION
#else
#define DEEPNORM_SIMD_ATTENTION
#endif

#include "backend/backend.hpp"
#include "backend/simd/columns-inl.hpp"
#include "backend/simd/product-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace deepnorm::simd::HWY_NAMESPACE {

/// It takes the queries in strips, each with its weights in one piece of memory. A long sequence
/// then works in the cache, and a causal one skips the keys that a strip cannot see.
class Head {
 public:
  Head(const Attention& attention, Index trial, Index head, Index sequence)
      : attention_(attention),
        trial_(trial),
        length_(attention.sequence_length),
        features_{head * width(), (head + 1) * width()},
        shared_features_{head / attention.group() * width(),
                         (head / attention.group() + 1) * width()},
        adds_(head % attention.group() > 0),
        first_token_(sequence * length_),
        first_weight_((head * attention.weights.columns + first_token_) * length_),
        scale_(1 / std::sqrt(static_cast<float>(width()))) {}

  void forward(const Matrix& out) const {
    for_each_strip([&](const Strip& s) HWY_ATTR {
      multiply(s.weights, product_of(s.key, true, s.query, false), scale_);
      softmax_in_place(s.weights, attention_.causal ? s.queries.begin : length_);
      multiply(of(out, s), product_of(s.value, false, s.weights, false));
    });
  }

  void backward(const QueryKeyValue& cotangents, const Matrix& out_cotangent,
                const Matrix& scratch) const {
    for_each_strip([&](const Strip& s) HWY_ATTR {
      const Tile upstream = of(out_cotangent, s);
      const Tile scores = piece(scratch, 0, s);
      const bool adds = adds_ || s.queries.end < length_;
      multiply(seen(cotangents.value, s), product_of(upstream, false, s.weights, true), 1, adds);
      multiply(scores, product_of(s.value, true, upstream, false), scale_);
      softmax_derivative_in_place(scores, s.weights);
      multiply(of(cotangents.query, s), product_of(s.key, false, scores, false));
      multiply(seen(cotangents.key, s), product_of(s.query, false, scores, true), 1, adds);
    });
  }

  void tangent(const Matrix& out, const QueryKeyValue& tangents, const Matrix& scratch) const {
    for_each_strip([&](const Strip& s) HWY_ATTR {
      const Tile scores = piece(scratch, 0, s);
      multiply(scores, product_of(seen(tangents.key, s), true, s.query, false), scale_);
      multiply(scores, product_of(s.key, true, of(tangents.query, s), false), scale_, true);
      softmax_derivative_in_place(scores, s.weights);
      multiply(of(out, s), product_of(seen(tangents.value, s), false, s.weights, false));
      multiply(of(out, s), product_of(s.value, false, scores, false), 1, true);
    });
  }

 private:
  struct Strip {
    /// Within the sequence, and how many keys they see.
    Range queries;
    Index keys;
    Tile query{}, key{}, value{}, weights{};
  };

  /// From the last, which sees every key, and so is the first to write their cotangents.
  template <class Visit>
  HWY_INLINE void for_each_strip(const Visit& visit) const {
    for (Index first = (length_ - 1) / block_columns * block_columns; first >= 0;
         first -= block_columns) {
      const Index end = std::min(first + block_columns, length_);
      Strip s{{first, end}, attention_.causal ? end : length_};
      s.query = of(attention_.inputs.query, s);
      s.key = seen(attention_.inputs.key, s);
      s.value = seen(attention_.inputs.value, s);
      s.weights = piece(attention_.weights, first * length_, s);
      visit(s);
    }
  }

  [[nodiscard]] Index width() const { return attention_.head_size(); }
  [[nodiscard]] Tile of(const Matrix& m, const Strip& s) const {
    return Tile(m, trial_).part(features_,
                                {first_token_ + s.queries.begin, first_token_ + s.queries.end});
  }
  [[nodiscard]] Tile seen(const Matrix& m, const Strip& s) const {
    return Tile(m, trial_).part(shared_features_, {first_token_, first_token_ + s.keys});
  }
  [[nodiscard]] Tile piece(const Matrix& m, Index skip, const Strip& s) const {
    assert(m.stride == m.columns);
    return {m.data<float>(trial_) + first_weight_ + skip, s.keys, s.queries.size(),
            s.queries.size()};
  }

  const Attention& attention_;
  Index trial_;
  Index length_;
  Range features_;
  /// Of its key and value, whose cotangents the later heads of a group add to.
  Range shared_features_;
  bool adds_;
  Index first_token_;
  Index first_weight_;
  float scale_;
};

}  // namespace deepnorm::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
