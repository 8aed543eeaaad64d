#include "model/weights.hpp"

#include <algorithm>
#include <utility>

#include "backend/philox.hpp"

namespace deepnorm {
namespace {

RandomStream named(RandomStream stream, std::uint64_t name) {
  stream.key = philox::subkey(stream.key, name);
  return stream;
}

// The name leaves out the norms, so every scheme and every set of trained tensors draws the same.
RandomStream stream_of_matrix(const RandomStream& root, const Block& block, int module) {
  const std::vector<Module>& modules = block.graph().modules;
  const auto matrices_before = std::count_if(modules.begin(), modules.begin() + module,
                                             [](const Module& u) { return !u.is_norm(); });
  const auto sublayer =
      static_cast<std::uint64_t>(2 * block.position + static_cast<int>(block.side));
  return named(root, sublayer << 16U | static_cast<std::uint64_t>(matrices_before));
}

double deviation_of(const Block& block, const Module& own) {
  return block.constants->gain_at(own.role.value(), block.layer) *
         xavier_deviation(own.rows, own.columns);
}

}  // namespace

RandomStream stream_for(const RandomStream& root, TaskTensor tensor, Side side) {
  return named(root, ~(static_cast<std::uint64_t>(tensor) + static_cast<std::uint64_t>(side)));
}

void initialize(Backend& backend, const Parameters& out, const Block& block, int module,
                const RandomStream& root) {
  const Module& own = block.graph().modules[module];
  if (!out.bias.absent()) backend.fill(out.bias, 0);
  if (own.is_norm()) return backend.fill(out.weight, 1);
  backend.draw_normal(out.weight, stream_of_matrix(root, block, module), deviation_of(block, own));
}

void Weights::multiply(Backend& backend, const Block& block, int module, const Matrix& out,
                       Product product, bool with_bias) {
  const Parameters parameters = get(backend, block, module);
  product.a = parameters.weight;
  if (with_bias) product.bias = parameters.bias;
  backend.multiply(out, product);
}

StoredWeights::StoredWeights(Arena& arena, const Network& network, bool keeps)
    : keeps_(keeps),
      layout_(network, &Graph::parameter_size),
      buffer_(arena.reserve(keeps ? layout_.total() : static_cast<double>(layout_.largest()))) {}

Parameters StoredWeights::get(Backend& /*backend*/, const Block& block, int module) {
  const Module& own = block.graph().modules[module];
  return own.in((keeps_ ? stored(block) : buffer_).view(own.offset, 0, 0));
}

Matrix StoredWeights::stored(const Block& block) const {
  return keeps_ ? buffer_.view(layout_.offset(block), 1, block.graph().parameter_size) : Matrix{};
}

Parameters DrawnWeights::get(Backend& backend, const Block& block, int module) {
  const Parameters parameters = StoredWeights::get(backend, block, module);
  // The first pass is upward, and asks for every module.
  if (keeps_ && block.number < block_held_) return parameters;
  if (std::exchange(block_held_, block.number) != block.number) {
    module_held_.assign(block.graph().modules.size(), false);
  }
  if (!module_held_[module]) initialize(backend, parameters, block, module, root_);
  module_held_[module] = true;
  return parameters;
}

TiledWeights::TiledWeights(Arena& arena, const Network& network, const RandomStream& root,
                           int threads)
    : root_(root),
      tiles_(arena, threads),
      norm_(arena.take(
          1, network.largest_module([](const Module& m) { return m.is_norm() ? m.size() : 0; }))) {}

Parameters TiledWeights::get(Backend& backend, const Block& block, int module) {
  const Module& own = block.graph().modules[module];
  assert(own.is_norm());
  initialize(backend, own.in(norm_), block, module, root_);
  return own.in(norm_);
}

void TiledWeights::multiply(Backend& backend, const Block& block, int module, const Matrix& out,
                            Product product, bool /*with_bias: it is 0*/) {
  const Module& own = block.graph().modules[module];
  const RandomStream whole = stream_of_matrix(root_, block, module);
  const double deviation = deviation_of(block, own);
  const bool back = product.transpose_a;
  tiles_.for_each(backend, own, back, [&](Backend& kernels, const WeightTile& tile, bool is_first) {
    RandomStream stream = whole;
    stream.first_row = tile.row;
    stream.first_column = tile.column;
    kernels.draw_normal(tile.values, stream, deviation);
    const auto strip_of = [&](const Matrix& y) { return back ? tile.inputs(y) : tile.outputs(y); };
    const bool has_bias = is_first && !product.bias.absent();
    const bool is_last = back ? tile.row + tile.values.rows == own.rows
                              : tile.column + tile.values.columns == own.columns;
    kernels.multiply(
        strip_of(out),
        {.a = tile.values,
         .b = back ? tile.outputs(product.b) : tile.inputs(product.b),
         .transpose_a = back,
         .scale = product.scale,
         .bias = has_bias ? product.bias.block(0, tile.row, 1, tile.values.rows) : Matrix{},
         .addend = strip_of(is_first ? product.addend : out),
         .addend_scale = is_first ? product.addend_scale : 1,
         .gate = is_last ? strip_of(product.gate) : Matrix{}});
  });
}

}  // namespace deepnorm
