#pragma once

#include <array>
#include <optional>
#include <vector>

#include "experiment/reversal_task.hpp"
#include "model/head.hpp"
#include "model/passes.hpp"

namespace deepnorm {

/// A network with embeddings, a head and an optimizer's state.
class Trainer {
 public:
  Trainer(Arena& arena, const Network& network, Optimizer optimizer, Trained trained, Tape tape);

  void initialize(Backend& backend, const Draw& run, const Passes::Visit& on_block);
  /// The forward pass alone. Returns the last stack's output, [feature][token].
  const Matrix& evaluate(Backend& backend, const ReversalBatch& batch,
                         const Passes::Visit& on_block);
  /// The mean loss of the batch that evaluate() was last given.
  double score(Backend& backend, const ReversalBatch& batch);
  /// After score(): the backward pass, which updates each block as it goes. `gradient_squares`
  /// names a 1 × 1 matrix to add a block's squared gradient to, or an absent one.
  void descend(Backend& backend, std::int64_t step, double learning_rate,
               const std::function<Matrix(const Block&)>& gradient_squares);

  /// Every parameter: the blocks', and each table outside them.
  StoredWeights& weights() { return weights_; }
  [[nodiscard]] std::vector<Matrix> tables() const;

 private:
  /// A tensor with its two moments, which SGD leaves absent.
  struct Tensor {
    Matrix value{};
    std::array<Matrix, 2> moments{};
  };
  /// A stack's input is the sum of tables times one-hot columns: one for symbols, one for places.
  struct Embedding {
    Side side;
    bool is_position;
    Tensor table;
    Matrix one_hot;
  };

  Tensor with_moments(Arena& arena, const Matrix& value) const;
  Tensor tensor_of(Backend& backend, const Block& block, int unit, Part part);
  static void clear_moments(Backend& backend, const Tensor& tensor);
  void update(Backend& backend, const Tensor& tensor, const Matrix& gradient,
              const AdamStep& step) const;
  void update_table(Backend& backend, const Tensor& table, Product gradient,
                    const AdamStep& step) const;

  const Network& network_;
  Optimizer optimizer_;
  Trained trained_;
  StoredWeights weights_;
  std::array<std::optional<StoredWeights>, 2> moments_;
  Passes passes_;
  Head head_;
  Tensor head_tensor_;
  std::vector<Embedding> embeddings_;
  Matrix gradient_room_;
  Matrix sums_;
};

}  // namespace deepnorm
