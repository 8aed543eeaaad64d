#include "deepnorm/model.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "deepnorm/error.hpp"
#include "support/names.hpp"

namespace deepnorm {
namespace {

template <class Count>
std::int64_t sum_over_sublayers(const Stack& stack, Count count) {
  const std::int64_t cycle = std::ssize(stack.pattern);
  std::int64_t total = 0;
  std::int64_t position = 0;
  for (const Layer& layer : stack.pattern) {
    const std::int64_t repeats = stack.layers / cycle + (position++ < stack.layers % cycle ? 1 : 0);
    for (const Sublayer& sublayer : layer) total += repeats * count(sublayer);
  }
  return total;
}

Model paper_model(Arch arch, std::int64_t encoder_layers, std::int64_t decoder_layers) {
  Model model;
  if (arch != Arch::decoder) {
    model.stacks[Side::encoder] = Stack{paper_pattern(arch, Side::encoder), encoder_layers};
  }
  if (arch != Arch::encoder) {
    model.stacks[Side::decoder] = Stack{paper_pattern(arch, Side::decoder), decoder_layers};
  }
  model.validate();
  return model;
}

bool has_empty_part(const Pattern& pattern) {
  return pattern.empty() || std::any_of(pattern.begin(), pattern.end(), [](const Layer& layer) {
           return layer.empty() || std::count(layer.begin(), layer.end(), Sublayer{}) > 0;
         });
}

}  // namespace

std::int64_t Stack::sublayers() const {
  return sum_over_sublayers(*this, [](const Sublayer&) { return 1; });
}

std::int64_t Stack::count(Branch branch) const {
  return sum_over_sublayers(*this,
                            [=](const Sublayer& s) { return std::ranges::count(s, branch); });
}

Model Model::encoder_only(std::int64_t layers) { return paper_model(Arch::encoder, layers, 0); }

Model Model::decoder_only(std::int64_t layers) { return paper_model(Arch::decoder, 0, layers); }

Model Model::encoder_decoder(std::int64_t encoder_layers, std::int64_t decoder_layers) {
  return paper_model(Arch::encdec, encoder_layers, decoder_layers);
}

Arch Model::arch() const {
  if (!stacks[Side::decoder]) return Arch::encoder;
  return stacks[Side::encoder] ? Arch::encdec : Arch::decoder;
}

std::vector<Side> Model::sides() const {
  std::vector<Side> present;
  for (const Side side : both_sides) {
    if (stacks[side]) present.push_back(side);
  }
  return present;
}

std::int64_t Model::depth() const {
  std::int64_t deepest = 0;
  for (const Side side : sides()) deepest = std::max(deepest, stack(side).layers);
  return deepest;
}

std::int64_t Model::sublayers() const {
  std::int64_t total = 0;
  for (const Side side : sides()) total += stack(side).sublayers();
  return total;
}

std::int64_t Model::count(Branch branch) const {
  std::int64_t total = 0;
  for (const Side side : sides()) total += stack(side).count(branch);
  return total;
}

std::int64_t Model::longest_cycle() const {
  std::int64_t longest = 1;
  for (const Side side : sides()) longest = std::max(longest, std::ssize(stack(side).pattern));
  return longest;
}

bool Model::has_paper_patterns() const {
  return std::ranges::all_of(sides(), [this](Side side) {
    const Pattern& pattern = stack(side).pattern;
    return pattern == Pattern(pattern.size(), paper_pattern(arch(), side).front());
  });
}

Model Model::at_depth(std::int64_t layers) const {
  if (layers == depth()) return *this;
  Model scaled = *this;
  for (const Side side : sides()) {
    const Stack& own = stack(side);
    const std::int64_t cycle = std::ssize(own.pattern);
    const double cycles = static_cast<double>(own.layers) * static_cast<double>(layers) /
                          static_cast<double>(depth() * cycle);
    scaled.stacks[side]->layers =
        own.layers == depth() ? layers : cycle * std::max<std::int64_t>(1, std::llround(cycles));
  }
  return scaled;
}

void Model::validate() const {
  if (sides().empty()) throw InputError("the model has no stack. Give it an encoder or a decoder.");
  for (const Side side : sides()) {
    const Stack& own = stack(side);
    if (own.layers < 1 || own.layers > max_layers) {
      throw InputError(fmt::format("the {} has {} layers. Give a whole number from 1 to {}.",
                                   name_of(side), own.layers, max_layers));
    }
    if (has_empty_part(own.pattern)) {
      throw InputError(fmt::format("the {}'s pattern has an empty part.", name_of(side)));
    }
    const bool needs_cross = arch() == Arch::encdec && side == Side::decoder;
    const bool has_cross = own.count(Branch::cross_attention) > 0;
    if (has_cross && !needs_cross) {
      throw InputError(fmt::format(
          "the {}'s pattern {} has cross-attention, but no encoder below it. Use --arch encdec "
          "with --decoder-pattern, or leave cross out.",
          name_of(side), pattern_text(own.pattern)));
    }
    if (needs_cross && !has_cross) {
      throw InputError(
          fmt::format("with {} layers of {}, the decoder never reads the encoder. Put cross in "
                      "--decoder-pattern, or give a whole cycle of layers.",
                      own.layers, pattern_text(own.pattern)));
    }
  }
}

}  // namespace deepnorm
