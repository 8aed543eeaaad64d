#include "planning/comparison.hpp"

#include <algorithm>

#include "formats/depths.hpp"

namespace deepnorm {
namespace {

std::array<double, 2> both_of(const JsonField& list) {
  const std::vector<JsonField> items = list.items();
  return {items.at(0).number(), items.at(1).number()};
}

Match read_pair(const JsonField& field) {
  Match pair{.name = field["name"].text(),
             .like = field["like"].text(),
             .kind = field["kind"].text(),
             .fan_in = both_of(field["fan_in"]),
             .multiplier = both_of(field["multiplier"]),
             .on_matrix = field["on_matrix"].number(),
             .layers = both_of(field["layers"]),
             .layer = field.whole_at("layer", 0, max_layers),
             .is_looked_up = field["looked_up"].boolean(),
             .is_head = field["head"].boolean(),
             .is_depthwise = field["depthwise"].boolean(),
             .writes_stream = field["writes_stream"].boolean(),
             .is_sliced = field["sliced"].boolean()};
  if (const auto tuned = field.optional("tuned")) {
    pair.tuned = read_tuned(*tuned);
    pair.takes_muon = (*tuned)["use_muon"].boolean();
  }
  if (const auto old = field.optional("inherited")) {
    pair.inherited = read_multipliers(*old);
    pair.inherited_absorbed = (*old)["absorbed"].number();
  }
  return pair;
}

/// One entry for the parameter, in a stack of one sublayer.
SeenTensor by_use(SeenTensor tensor, const Match& pair) {
  const bool is_inner = pair.layer && !pair.is_looked_up && !pair.is_head;
  if (pair.is_looked_up || pair.is_head) {
    tensor.purpose = pair.is_looked_up ? Purpose::embedding : Purpose::head;
  } else if (pair.writes_stream) {
    tensor.purpose = tensor.is_vector() ? Purpose::last_bias : Purpose::matrix;
  } else if (tensor.is_gain()) {
    tensor.purpose = is_inner ? Purpose::norm : Purpose::outer_norm;
  } else {
    tensor.purpose = is_inner ? Purpose::unknown : Purpose::outside;
  }
  tensor.matrix.role = Role::output;
  tensor.role = tensor.purpose == Purpose::matrix ? "out" : name_of(tensor.purpose);
  tensor.side = Side::decoder;
  tensor.layer = pair.layer.value_or(0);
  tensor.is_in_layer = is_inner || pair.writes_stream;
  tensor.places.assign(tensor.is_in_layer ? 1 : 0, {});
  tensor.axis.reset();
  return tensor;
}

}  // namespace

Comparison::Comparison(const JsonField& document)
    : model(read_observation(document["model"])),
      has_named_ends(document["named_ends"].boolean()),
      has_base_stepped(document["base_has_stepped"].boolean()),
      layers_without_end_(texts_of(document["layers_without_end"])) {
  if (const auto seen = document.optional("base")) base = read_observation(*seen);
  for (const JsonField& field : document["pairs"].items()) pairs.push_back(read_pair(field));
  const std::vector<std::int64_t> widths = read_stored_shape(document["stream_widths"]);
  stream_widths_ = {widths.at(0), widths.at(1)};
  index();
}

void Comparison::index() {
  for (const Entries entries : parameters_in(model)) own_[entries.front().name] = entries;
  for (const Entries entries : parameters_in(tuned())) like_[entries.front().name] = entries;
}

Entries Comparison::like(const Match& pair) const {
  // A base's tied table serves an untied head too, and the head's own entry then has the role.
  const Entries entries = like_.at(pair.like);
  const bool is_untied = pair.is_head && entries.front().purpose == Purpose::embedding;
  return is_untied && !pair.is_looked_up ? own(pair) : entries;
}

bool Comparison::has_stacks() const {
  const auto is_read = [](const Observation& seen) {
    const auto hides_ends = [](const Puzzle& one) {
      return one.cause == "foreign_term" || one.cause == "outside_stack" ||
             one.cause == "unknown_operation";
    };
    return seen.model && std::ranges::none_of(seen.puzzles, hides_ends);
  };
  return is_read(model) && is_read(tuned()) && model.stacks.size() == tuned().stacks.size();
}

void Comparison::use_streams(bool depth_may_differ) {
  const auto differs = [](const Match& pair) { return pair.layers[0] != pair.layers[1]; };
  const bool has_none = std::ranges::none_of(pairs, &Match::writes_stream);
  if ((depth_may_differ || std::ranges::any_of(pairs, differs)) &&
      (has_none || !layers_without_end_.empty())) {
    throw InputError(fmt::format(
        "no matrix was found that ends a residual branch{}, and those take the depth's factor. If "
        "a residual connection is missing there, mend that. Otherwise name them, as in "
        "last_matrices=['*.o_proj.weight', '*.down_proj.weight'].",
        layers_without_end_.empty() ? "" : " in " + some_of(layers_without_end_)));
  }
  std::array<Observation, 2> simple;
  std::set<std::string> taken;
  std::array<double, 2> layers{1, 1};
  for (const Match& pair : pairs) {
    const Entries old = like_.at(pair.like);
    // The pairs begin with the table itself, where a head is matched to it too.
    if (taken.insert(pair.like).second) simple[0].tensors.push_back(by_use(old.front(), pair));
    simple[1].tensors.push_back(by_use(own(pair).front(), pair));
    if (pair.layers[1] >= layers[1]) layers = pair.layers;
  }
  for (std::size_t i = 0; i < simple.size(); ++i) {
    Observation& seen = simple.at(i);
    seen.unseen = (i == 0 ? tuned() : model).unseen;
    seen.model = Model::decoder_only(std::max<std::int64_t>(1, std::llround(layers.at(i))));
    seen.stacks = {{.stack = seen.model->stack(Side::decoder),
                    .width = std::max<std::int64_t>(1, stream_widths_.at(i)),
                    .sublayers = {{}}}};
  }
  if (base) base = std::move(simple[0]);
  model = std::move(simple[1]);
  uses_streams = true;
  index();
}

}  // namespace deepnorm
