#include "audit/traced/observation.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "audit/base_init.hpp"
#include "deepnorm/check.hpp"
#include "formats/scheme_json.hpp"
#include "support/lists.hpp"
#include "support/text.hpp"

namespace deepnorm {
namespace {

constexpr std::int64_t most_values = std::int64_t{1} << 50;

bool is_set(const JsonField& parent, std::string_view key) {
  const std::optional<JsonField> field = parent.optional(key);
  return field && field->boolean();
}

SeenSublayer read_sublayer(const JsonField& field) {
  SeenSublayer seen{
      .module = field["module"].text(),
      .residual = {read_norm_sites(field["norm_sites"]), field["alpha"].number_or_nan(),
                   field["branch_multiplier"].number_or_nan(),
                   field["input_multiplier"].number_or_nan()},
      .epsilon = field["epsilon"].number(),
      .head_size = field["head_size"].whole(0, most_values),
      .has_qk_norm = is_set(field, "qk_norm"),
      .is_bypassed = is_set(field, "bypassed"),
      .can_scale_branch = is_set(field, "can_scale_branch"),
      .can_scale_input = is_set(field, "can_scale_input")};
  if (const auto causal = field.optional("causal")) seen.is_causal = causal->boolean();
  seen.branches = texts_of(field["branches"]);
  return seen;
}

/// A layer is the shortest run of sublayers that repeats, cut so that each has one self-attention.
void find_layers(SeenStack& seen, bool has_encoder) {
  Layer all;
  for (const SeenSublayer& sublayer : seen.sublayers) {
    Sublayer& branches = all.emplace_back();
    for (const std::string& name : sublayer.branches)
      branches.push_back(name == "other" ? Branch::attention
                                         : parse_name<Branch>(name, "a branch"));
    sort_unique(branches);
  }
  std::ptrdiff_t period = 1;
  while (std::ssize(all) % period != 0 || !std::equal(all.begin() + period, all.end(), all.begin()))
    ++period;
  bool has_attention = false;
  for (std::ptrdiff_t k = 0; k < std::ssize(all); ++k) {
    const bool attends = all[k].front() == Branch::attention;
    if (k % period == 0 || (attends && has_attention)) {
      ++seen.stack.layers;
      has_attention = false;
      if (k < period) seen.stack.pattern.emplace_back();
    }
    has_attention = has_attention || attends;
    seen.sublayers[k].layer = seen.stack.layers - 1;
    // To a stack alone, attention to a given memory is one more attention.
    if (!has_encoder)
      std::replace(all[k].begin(), all[k].end(), Branch::cross_attention, Branch::attention);
    if (k < period) seen.stack.pattern.back().push_back(all[k]);
  }
}

void read_stacks(const JsonField& list, Observation& seen) {
  const std::vector<JsonField> fields = list.items();
  const bool is_pair = fields.size() == 2 && is_set(fields[1], "reads_previous");
  for (const JsonField& field : fields) {
    SeenStack& stack = seen.stacks.emplace_back();
    stack.width = field["width"].whole(1, most_values);
    stack.input_rms = field["input_rms"].number_or_nan();
    stack.embeddings = texts_of(field["embeddings"]);
    for (const JsonField& each : field["sublayers"].items())
      stack.sublayers.push_back(read_sublayer(each));
    if (stack.sublayers.empty()) field["sublayers"].refuse("at least one sublayer");
    for (const SeenSublayer& sublayer : stack.sublayers)
      stack.is_causal = std::max(stack.is_causal, sublayer.is_causal);
    const bool is_encoder = is_pair ? seen.stacks.size() == 1 : stack.is_causal == false;
    stack.side = is_encoder ? Side::encoder : Side::decoder;
    find_layers(stack, is_pair && !is_encoder);
  }
  if (is_pair || fields.size() == 1) {
    seen.model.emplace();
    for (const SeenStack& stack : seen.stacks) seen.model->stacks[stack.side] = stack.stack;
  } else if (fields.empty()) {
    seen.puzzles.emplace_back(
        "No residual stack was found: the output depends on no chain of additions x + f(x). "
        "Kernels that PyTorch cannot see into, such as Triton's, hide them.");
  } else {
    std::vector<std::string> starts;
    starts.reserve(seen.stacks.size());
    for (const SeenStack& stack : seen.stacks) starts.push_back(stack.sublayers.front().module);
    seen.puzzles.push_back(fmt::format(
        "There are {} stacks, which are not an encoder and its decoder. They begin at {}. If they "
        "are meant to be one, a residual connection is missing there, or something other than a "
        "norm lies on it. Otherwise give each stack's module on its own.",
        fields.size(), some_of(starts)));
  }
}

SeenTensor read_tensor(const JsonField& field, const Observation& seen) {
  SeenTensor tensor{.name = field["name"].text(),
                    .role = field["role"].text(),
                    .is_trained = is_set(field, "trained"),
                    .is_in_layer = is_set(field, "in_layer"),
                    .is_slice = field.optional("rows").has_value(),
                    .gain = field["gain"].number_or_nan()};
  for (const JsonField& size : field["stored_shape"].items())
    tensor.stored_shape.push_back(size.whole(0, most_values));
  for (const JsonField& place : field["places"].items()) {
    const auto stack = place.items().at(0).whole(0, std::ssize(seen.stacks) - 1);
    const auto sublayer =
        place.items().at(1).whole(0, std::ssize(seen.stacks[stack].sublayers) - 1);
    tensor.places.push_back({static_cast<std::size_t>(stack), static_cast<std::size_t>(sublayer)});
  }
  for (const JsonField& each : field["moments"].items()) {
    const std::vector<JsonField> sums = each.items();
    tensor.moments.push_back(
        {sums.at(0).whole(0, most_values), sums.at(1).number_or_nan(), sums.at(2).number_or_nan()});
  }
  std::optional<Role> role;
  for (const Role each : every<Role>()) {
    if (tensor.role == plan_name(each, false) || tensor.role == plan_name(each, true)) role = each;
  }
  if (tensor.role == "ffn_gate") role = Role::up;
  tensor.job = role ? Job::matrix : field["role"].choice<Job>();
  if (!role) return tensor;
  const std::vector<JsonField> shape = field["shape"].items();
  const SeenTensor::Place& place = tensor.places.at(0);
  tensor.matrix = {*role, shape.at(0).whole(1, most_values), shape.at(1).whole(1, most_values),
                   0,     seen.sublayer(place).head_size,    seen.stacks[place.stack].stack.layers};
  return tensor;
}

void add_fused_rows(std::vector<SeenTensor>& tensors) {
  std::map<std::pair<std::size_t, std::size_t>, std::int64_t> rows;
  const auto total_of = [&](const SeenTensor& tensor) -> std::int64_t& {
    return rows[{tensor.places.front().stack, tensor.places.front().sublayer}];
  };
  for (const SeenTensor& tensor : tensors) {
    if (tensor.job == Job::matrix && is_attention_input(tensor.matrix.role))
      total_of(tensor) += tensor.matrix.rows;
  }
  for (SeenTensor& tensor : tensors) {
    if (tensor.job == Job::matrix) tensor.matrix.fused_rows = total_of(tensor);
  }
}

void read_puzzles(const JsonField& list, Observation& seen) {
  const std::map<std::string, std::string> meanings{
      {"foreign_term", "The residual sum has a term that is no branch of its input"},
      {"uneven_norms", "The parallel branches have their norms at different sites"},
      {"uneven_multiplier",
       "A multiplier is not one number: it differs between features, experts or parallel branches"},
      {"hidden_norm",
       "The branch's input passes through a norm and an operation that is not known"},
      {"no_gradient", "The gradient is cut off, as by detach or no_grad"},
      {"other_axis", "A norm is not over each token's features"},
      {"reordered_stream", "The residual stream's values are put in another order"},
      {"inner_factor",
       "A multiplier inside the branch, as on a router's weights or before the activation, changes "
       "what beta does"},
      {"outside_stack", "Attention, or a layer's matrix, is in no residual branch"},
      {"unknown_operation",
       "The branch's output passes through an operation that is not linear, "
       "or not known, so its multiplier is not known"}};
  std::map<std::string, std::vector<std::string>> modules;
  for (const JsonField& pair : list.items())
    modules[pair.items().at(0).text()].push_back(pair.items().at(1).text());
  for (const auto& [cause, names] : modules) {
    (cause == "inner_factor" ? seen.inner_factors : seen.puzzles.emplace_back()) =
        fmt::format("{}, in {}.", meanings.at(cause), some_of(names));
  }
}

/// Between norms on the sum, the stream settles at a mean square of 1 − ε, and dies if ε is over 1.
void look_for_large_epsilon(Observation& seen) {
  std::vector<std::string> modules;
  double largest = 0;
  for (const SeenStack& stack : seen.stacks) {
    for (const SeenSublayer& sublayer : stack.sublayers) {
      if (sublayer.epsilon > 2 * check_tolerance) modules.push_back(sublayer.module);
      largest = std::max(largest, sublayer.epsilon);
    }
  }
  if (modules.empty()) return;
  seen.puzzles.push_back(fmt::format(
      "A norm's epsilon is as large as {:g}, so it shrinks its input and does not normalize it, in "
      "{}. LayerNorm's second argument is epsilon.",
      largest, some_of(modules)));
}

template <class Test>
std::vector<std::string> names_where(const Observation& seen, Test is_one) {
  std::vector<std::string> names;
  for (const SeenTensor& tensor : seen.tensors) {
    if (is_one(tensor)) names.push_back(tensor.name);
  }
  return names;
}

}  // namespace

bool SeenTensor::is_vector() const {
  return std::count_if(stored_shape.begin(), stored_shape.end(), [](auto n) { return n > 1; }) < 2;
}

Observation read_observation(const JsonField& document) {
  Observation seen{.is_finite = is_set(document, "finite")};
  read_stacks(document["stacks"], seen);
  for (const JsonField& field : document["tensors"].items())
    seen.tensors.push_back(read_tensor(field, seen));
  add_fused_rows(seen.tensors);
  read_puzzles(document["puzzles"], seen);
  look_for_large_epsilon(seen);
  return seen;
}

std::string some_of(std::vector<std::string> names) {
  constexpr std::size_t most = 3;
  names.erase(std::unique(names.begin(), names.end()), names.end());
  const std::size_t more = names.size() - std::min(names.size(), most);
  names.resize(names.size() - more);
  const auto quoted = [](const std::string& name) {
    return name.empty() ? "the model's own forward" : in_quotes(name);
  };
  return join(names, ", ", quoted) + (more == 0 ? "" : fmt::format(" and {} more", more));
}

std::string unknown_roles(const Observation& seen) {
  const auto unknown = names_where(seen, [](const SeenTensor& t) { return t.job == Job::unknown; });
  const auto idle = names_where(seen, [](const SeenTensor& t) {
    return t.job == Job::unreached && t.is_in_layer && !t.is_vector();
  });
  std::vector<std::string> sentences;
  if (!unknown.empty()) {
    sentences.push_back(fmt::format(
        "No role is known for {}. The scheme's rules are for softmax attention and feed-forward "
        "branches of two stored matrices.",
        some_of(unknown)));
  }
  if (!idle.empty()) {
    sentences.push_back(
        fmt::format("The example does not reach {}. If those are experts, give it more tokens.",
                    some_of(idle)));
  }
  return join(sentences, " ");
}

std::string unreached_matrices(const Observation& seen) {
  const auto names = names_where(seen, [](const SeenTensor& t) {
    return t.job == Job::unreached && !t.is_in_layer && !t.is_vector() && t.is_trained;
  });
  if (names.empty()) return {};
  return fmt::format(
      "The output does not depend on {}, which may be a stack that was not seen. Give an example "
      "that reaches them, or the submodule that you mean, or freeze them.",
      some_of(names));
}

}  // namespace deepnorm
