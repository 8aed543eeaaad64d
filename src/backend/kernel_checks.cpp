#include "backend/kernel_checks.hpp"

#include <algorithm>
#include <cmath>
#include <functional>

#include "backend/backend.hpp"
#include "backend/philox.hpp"
#include "backend/reference/reference.hpp"
#include "support/numbers.hpp"

namespace deepnorm {
namespace {

/// The operands of one case on one back end.
class Operands {
 public:
  explicit Operands(Backend& on) : backend(on) {}

  /// Values uniform between `low` and `high`, the same on every back end.
  Matrix random(Index rows, Index columns, double low = -1, double high = 1) {
    constexpr Index guard = 3;
    constexpr Index trials = 2;
    const Index stride = columns + guard;
    const Index each = rows * stride + guard;
    memory_.push_back(backend.allocate(trials * each));
    const Matrix whole{memory_.back().get(), 0, 1, each, each, trials, each};
    std::vector<double> values(trials * each);
    for (Index i = 0; i < trials * each; ++i) {
      constexpr Index levels = 1 << 20;
      const auto level = static_cast<double>(philox::uniform_index(memory_.size(), 0, i, levels));
      values[i] = static_cast<float>(low + (high - low) * level / levels);
    }
    backend.upload(whole, values.data());
    wholes_.push_back(whole);
    return whole.view(guard, rows, stride).block(0, 0, rows, columns);
  }

  Matrix random_if(bool wanted, Index rows, Index columns) {
    return wanted ? random(rows, columns) : Matrix{};
  }

  std::vector<double> all_memory() {
    std::vector<double> all;
    for (const Matrix& whole : wholes_) {
      const std::vector<double> values = values_of(backend, whole);
      all.insert(all.end(), values.begin(), values.end());
    }
    return all;
  }

  Backend& backend;

 private:
  std::vector<Memory> memory_;
  std::vector<Matrix> wholes_;
};

/// A case's size, and its number, whose bits choose among a kernel's options.
struct Size {
  Index rows;
  Index columns;
  int number;

  [[nodiscard]] bool option(int bit) const { return (number >> bit) % 2 == 1; }
};

// Operands are made in separate statements, since the order of a call's arguments is not defined.

void check_multiply(Operands& o, const Size& s) {
  for (const Index depth : {s.number + 1, s.number % 3 == 0 ? 133 : 16}) {
    Product p{.transpose_a = s.option(0), .transpose_b = s.option(1), .scale = 0.7};
    p.a = p.transpose_a ? o.random(depth, s.rows) : o.random(s.rows, depth);
    p.b = p.transpose_b ? o.random(s.columns, depth) : o.random(depth, s.columns);
    p.bias = o.random_if(s.option(2), 1, s.rows);
    const Matrix out = o.random(s.rows, s.columns);
    p.addend = depth == 16 ? out : o.random_if(s.option(3), s.rows, s.columns);
    p.addend_scale = -1.5;
    o.backend.multiply(out, p);
    const Matrix gated = o.random(s.rows, s.columns);
    p.gate = s.option(0) == s.option(2) ? gated : o.random(s.rows, s.columns);
    o.backend.multiply(gated, p);
  }
  const Index side = std::min<Index>(s.columns, 70);
  const Matrix x = o.random(s.rows, side);
  o.backend.multiply(o.random(side, side), {.a = x, .b = x, .transpose_a = true});
  const Slices left{o.random(s.rows, 80), o.random(s.rows, s.number + 1)};
  const Slices right{o.random(s.columns, 80), o.random(s.columns, s.number + 1)};
  o.backend.multiply_slices(o.random(s.rows, s.columns), 0.7, left, right);
}

void check_elementwise(Operands& o, const Size& s) {
  const Matrix x = o.random(s.rows, s.columns);
  const Matrix y = o.random(s.rows, s.columns);
  const Matrix gain = o.random(1, s.rows);
  const Matrix shift = o.random_if(s.option(1), 1, s.rows);
  const Matrix addend = o.random_if(s.option(0), s.rows, s.columns);
  o.backend.fill(o.random(s.rows, s.columns), 0.25);
  o.backend.combine(o.random(s.rows, s.columns), 2, x, -3, addend);
  o.backend.hadamard(o.random(s.rows, s.columns), x, y, addend);
  o.backend.scale_rows(o.random(s.rows, s.columns), x, gain, shift, addend);
  o.backend.combine(y, 0.5, x, 1, y);
}

void check_sums(Operands& o, const Size& s) {
  const Matrix x = o.random(s.rows, s.columns);
  const Matrix y = o.random(s.rows, s.columns);
  const Matrix addend = o.random_if(s.option(1), 1, s.rows);
  o.backend.sum_rows(o.random(1, s.rows), 0.5, x, s.option(0) ? y : Matrix{}, addend);
  o.backend.add_dot(o.random(1, 1), -0.5, x, y);
  o.backend.sum_slices(o.random(1, s.rows - s.rows / 2), 0.5, {x, y},
                       s.option(0) ? Slices{y, y} : Slices{}, s.rows / 2, s.option(1));
}

void check_norms(Operands& o, const Size& s) {
  const Matrix x = o.random(s.rows, s.columns, -1, 3);
  const Matrix normalized = o.random(s.rows, s.columns);
  const Matrix factors = o.random(1, s.columns);
  const Matrix v = o.random(s.rows, s.columns);
  const Matrix addend = o.random_if(s.option(1), s.rows, s.columns);
  o.backend.normalize(normalized, factors, x, s.option(0), 0.01);
  o.backend.normalize_derivative(o.random(s.rows, s.columns), v, normalized, factors, s.option(0),
                                 addend);
}

void check_activations(Operands& o, const Size& s) {
  const double reach = s.option(0) ? 4 : 120;
  const Matrix x = o.random(s.rows, s.columns, -reach, reach);
  const Matrix v = o.random(s.rows, s.columns);
  for (const Nonlinearity kind : {Nonlinearity::relu, Nonlinearity::gelu, Nonlinearity::silu}) {
    o.backend.activate(o.random(s.rows, s.columns), x, kind);
    o.backend.activate_derivative(o.random(s.rows, s.columns), v, x, kind);
  }
}

void check_attention_at(Operands& o, const Size& s, Index length) {
  const Index shared_heads = 1 + s.number % 3;
  const Index heads = shared_heads * (s.option(2) ? 3 : 1);
  const Index tokens = length * (s.option(1) ? 3 : 1);
  const auto activation = [&] { return o.random(heads * (1 + s.rows % 19), tokens, -2, 2); };
  const auto shared = [&] { return o.random(shared_heads * (1 + s.rows % 19), tokens, -2, 2); };
  const auto three = [&] { return QueryKeyValue{activation(), shared(), shared()}; };
  const auto packed = [&] {
    return o.random(1, heads * length * tokens).view(0, heads * length, tokens);
  };
  const Attention attention{three(), packed(), heads, length, s.option(0)};
  const Matrix scratch = packed();
  const Matrix upstream = activation();
  const QueryKeyValue tangents = three();
  o.backend.attend(activation(), attention);
  o.backend.attend_backward(three(), upstream, attention, scratch);
  o.backend.attend_tangent(activation(), tangents, attention, scratch);
  o.backend.fill(scratch, 0);
  o.backend.fill(attention.weights, 0);
}

void check_attention(Operands& o, const Size& s) {
  check_attention_at(o, s,
                     s.rows == 64 || s.columns == 65 ? s.columns + 3 : 1 + (s.columns - 1) % 37);
  check_attention_at(o, s, 8);  // It has a kernel of its own.
}

void check_rotation(Operands& o, const Size& s) {
  const Index size = 2 * (1 + s.rows % 7);
  const Matrix x = o.random(size * (1 + s.number % 3), s.columns * (s.option(1) ? 2 : 1));
  o.backend.rotate(o.random(x.rows, x.columns), x,
                   {size, s.columns, 0.3, s.option(0) ? -1.0 : 1.0});
}

void check_loss(Operands& o, const Size& s) {
  const Matrix logits = o.random(s.rows, s.columns, -40, 40);
  const Matrix targets = o.random(s.rows, s.columns);
  const Matrix loss = o.random(1, 1);
  o.backend.draw_one_hot(targets, {7, 1, 2});
  o.backend.fill(targets.block(0, 0, s.rows, 1), 0);
  o.backend.cross_entropy(loss, o.random(s.rows, s.columns), logits, targets, 0.5);
  std::vector<int> rows(targets.trials * s.columns);
  for (Index i = 0; i < std::ssize(rows); ++i) rows[i] = static_cast<int>(i % (s.rows + 1)) - 1;
  o.backend.upload_one_hot(o.random(s.rows, s.columns), rows.data());
}

void check_optimizers(Operands& o, const Size& s) {
  o.backend.adam_first_direction(o.random(s.rows, s.columns), 0.1);
  const Matrix weights = o.random_if(s.option(0), s.rows, s.columns);
  const Matrix first = o.random(s.rows, s.columns);
  const Matrix second = o.random(s.rows, s.columns, 0.1, 1);
  o.backend.adam_update(weights, first, second, o.random(s.rows, s.columns),
                        {0.9, 0.98, 3, 7, 0.05, 0.3});
  const Matrix norms = o.random(1, 2, 0.5, 2);
  if (s.option(1)) o.backend.fill(norms.block(0, s.option(2) ? 1 : 0, 1, 1), 0);
  o.backend.match_norm(o.random(s.rows, s.columns), norms.block(0, 0, 1, 1),
                       norms.block(0, 1, 1, 1));
}

void check_cholesky(Operands& o, const Size& s) {
  const Index side = std::min<Index>(s.columns, 40);
  const Matrix x = o.random(8 * side, side);
  if (s.option(0)) o.backend.fill(x.block(0, side / 2, x.rows, 1), 0);
  const Matrix gram = o.random(side, side);
  const Matrix lower = o.random(side, side);
  o.backend.multiply(gram, {.a = x, .b = x, .transpose_a = true});
  o.backend.cholesky(lower, o.random(side, side), gram);
}

void check_random(Operands& o, const Size& s) {
  const RandomStream stream{0x9E3779B97F4A7C15 * static_cast<std::uint64_t>(s.number),
                            5,
                            3,
                            7,
                            Index{8} * (s.number % 3),
                            s.number % 5};
  o.backend.draw_normal(o.random(s.rows, s.columns), stream, 1.5);
  o.backend.draw_one_hot(o.random(s.rows, s.columns), stream);
}

double worst_difference(const std::vector<double>& got, const std::vector<double>& wanted,
                        double worst) {
  for (std::size_t i = 0; i < got.size(); ++i) {
    const double error = std::abs(got[i] - wanted[i]) / std::max(1.0, std::abs(wanted[i]));
    worst = worse(worst, error);
  }
  return worst;
}

}  // namespace

std::vector<KernelCheck> check_kernels(Backend& backend) {
  const std::vector<std::pair<const char*, void (*)(Operands&, const Size&)>> kernels{
      {"matrix product", check_multiply},
      {"elementwise", check_elementwise},
      {"sums", check_sums},
      {"norms", check_norms},
      {"activations", check_activations},
      {"attention", check_attention},
      {"rotary positions", check_rotation},
      {"cross-entropy", check_loss},
      {"optimizers", check_optimizers},
      {"Cholesky", check_cholesky},
      {"random numbers", check_random}};
  const std::vector<std::pair<Index, Index>> shapes{
      {1, 1},  {5, 3},  {8, 4},  {3, 5},   {14, 7},  {20, 8},  {7, 9},   {16, 15},   {17, 16},
      {6, 17}, {4, 31}, {9, 32}, {13, 33}, {12, 63}, {64, 64}, {10, 65}, {330, 110}, {3, 300}};
  const std::unique_ptr<Backend> reference = make_reference_backend(Precision::float64);
  std::vector<KernelCheck> checks;
  for (const auto& [name, run] : kernels) {
    KernelCheck& check = checks.emplace_back(KernelCheck{.kernel = name});
    for (const auto& [rows, columns] : shapes) {
      const Size size{rows, columns, check.cases++};
      Operands candidate(backend);
      Operands truth(*reference);
      run(candidate, size);
      run(truth, size);
      check.worst_error =
          worst_difference(candidate.all_memory(), truth.all_memory(), check.worst_error);
    }
  }
  return checks;
}

}  // namespace deepnorm
