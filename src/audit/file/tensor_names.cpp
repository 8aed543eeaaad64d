#include "audit/file/tensor_names.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <span>

#include "support/numbers.hpp"
#include "support/text.hpp"

namespace deepnorm {
namespace {

/// Module names as fold_name gives them, each between spaces.
struct KnownModules {
  Role role;
  Fusion fusion;
  std::string_view names;
};

constexpr std::array<KnownModules, 6> attention_modules{{
    {Role::query, Fusion::none,
     " qproj qprojweight query q wq qlin toq linearq queryproj qattn querydense "},
    {Role::key, Fusion::none, " kproj kprojweight key k wk klin tok lineark keyproj keydense "},
    {Role::value, Fusion::none,
     " vproj vprojweight value v wv vlin tov linearv valueproj valuedense "},
    {Role::output, Fusion::none,
     " outproj oproj o dense cproj proj wo outlin toout linearout out output outputdense "
     "outputproj attentionoutput "},
    {Role::query, Fusion::stacked, " inprojweight inproj cattn qkv qkvproj wqkv toqkv "},
    {Role::query, Fusion::by_head, " querykeyvalue "},
}};

constexpr std::array<KnownModules, 2> feed_forward_modules{{
    {Role::up, Fusion::none,
     " fc1 linear1 upproj gateproj gateupproj cfc densehto4h wi wi0 wi1 w1 w3 lin1 fcin "
     "intermediatedense feedforwardintermediatedense feedforwardgatedense ffwgating ffwgating2 "
     "inputlinear "},
    {Role::down, Fusion::none,
     " fc2 linear2 downproj cproj dense4htoh wo w2 lin2 fcout outputdense feedforwardoutputdense "
     "ffwlinear outputlinear "},
}};

constexpr std::string_view cross_modules =
    " encoderattn crossattn crossattention multiheadattn encdecattention srcattn "
    "encoderdecoderattention crossattentionlayer ";
constexpr std::string_view query_key_norms =
    " qnorm knorm qknorm qlayernorm klayernorm querynorm keynorm querylayernorm keylayernorm qln "
    "kln normq normk ";
constexpr std::string_view head_modules =
    " pooler classifier outputprojection projout score cls embedout unembed logits logitsdense ";

bool is_listed(std::string_view names, const std::string& name) {
  return names.find(' ' + name + ' ') != std::string_view::npos;
}

bool any_is_listed(std::string_view names, const std::vector<std::string>& modules) {
  return std::ranges::any_of(modules,
                             [&](const std::string& module) { return is_listed(names, module); });
}

bool names_a_norm(const std::string& module) {
  return mentions(module, {"norm"}) || module.starts_with("ln") || module.ends_with("ln");
}

/// `layers_3` as "layers" and 3. The stem is folded, and empty for a bare number.
struct Numbered {
  std::string stem;
  std::optional<std::int64_t> number;
};

Numbered split_number(std::string_view part) {
  const std::size_t digits = part.find_last_not_of("0123456789") + 1;
  const std::optional<std::uint64_t> number = parse_unsigned(part.substr(digits));
  if (!number || *number >= 1U << 30U) return {fold_name(part), std::nullopt};
  return {fold_name(part.substr(0, digits)), *number};
}

/// The part that numbers the layer: `3` or `layers_3`, and failing those `transformer_encoder_3`.
std::optional<std::size_t> layer_part(const std::vector<Numbered>& parts) {
  std::optional<std::size_t> fallback;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const std::string& stem = parts[i].stem;
    if (!parts[i].number) continue;
    if (stem.empty()) return i;
    const bool numbers_a_stage = i + 1 < parts.size() && parts[i + 1].stem.empty();
    if (numbers_a_stage || names_a_norm(stem) || mentions(stem, {"emb"})) continue;
    if (stem == "h" || mentions(stem, {"layer", "block"})) return i;
    if (mentions(stem, {"encoder", "decoder", "transformer"})) fallback = i;
  }
  return fallback;
}

bool take_role(std::span<const KnownModules> modules, const std::string& module,
               TensorName& parsed) {
  for (const KnownModules& known : modules) {
    if (!is_listed(known.names, module)) continue;
    parsed.role = known.role;
    parsed.fusion = known.fusion;
    return true;
  }
  return false;
}

/// `modules` are the folded names below the layer. BERT has intermediate.dense and output.dense, so
/// the whole path may be the name.
void find_role(const std::vector<std::string>& modules, TensorName& parsed) {
  const std::string path = join(modules, "");
  const std::string& last = modules.back();
  parsed.cross = any_is_listed(cross_modules, modules);
  if (mentions(path, {"attn", "attention", "mha"}) ||
      is_listed(" qproj kproj vproj oproj qkvproj ", last)) {
    take_role(attention_modules, last, parsed);
  } else if (mentions(path, {"router"}) || is_listed(" gate wg sharedexpertgate ", last)) {
    parsed.kind = TensorKind::router;
  } else if (modules.size() == 1 || !take_role(feed_forward_modules, path, parsed)) {
    const Numbered dense = split_number(last);
    if (parsed.is_kernel && is_listed(" dense densegeneral linear ", dense.stem)) {
      parsed.dense_number = dense.number.value_or(0);
    } else {
      take_role(feed_forward_modules, last, parsed);
    }
  }
  if (parsed.cross && parsed.role == Role::value) parsed.role = Role::cross_value;
  if (parsed.cross && parsed.role == Role::output) parsed.role = Role::cross_output;
}

TensorKind outer_kind(const std::vector<std::string>& modules) {
  const std::string path = join(modules, ".");
  if (any_is_listed(head_modules, modules) || mentions(path, {"head"}) ||
      is_listed(" output decoder ", modules.back())) {
    return TensorKind::head;
  }
  return any_is_listed(" wte wpe shared ", modules) || mentions(path, {"emb"})
             ? TensorKind::embedding
             : TensorKind::other;
}

/// Takes the word for the kind of parameter, such as `weight` or `bias`, off the end.
void take_parameter(std::vector<std::string_view>& parts, TensorName& parsed) {
  const auto from_end = [&](std::size_t place) {
    return place < parts.size() ? fold_name(parts[parts.size() - 1 - place]) : std::string();
  };
  // Flax NNX keeps each parameter in a box.
  if (from_end(0) == "value" && is_listed(" kernel bias scale embedding ", from_end(1))) {
    parts.pop_back();
  }
  if (parts.size() < 2) return;
  const std::string word = from_end(0);
  const bool in_norm = names_a_norm(from_end(parse_unsigned(from_end(1)) ? 2 : 1));
  if (in_norm && is_listed(" weight gamma scale g ", word)) {
    parsed.kind = TensorKind::norm_gain;
  } else if (is_listed(in_norm ? " bias b beta offset " : " bias b ", word)) {
    parsed.kind = TensorKind::bias;
  } else if (is_listed(" kernel w ", word)) {
    parsed.is_kernel = true;
  } else if (word != "weight") {
    return;
  }
  parts.pop_back();
}

TensorName parse_tensor_name(const std::string& dotted, std::size_t dimensions) {
  TensorName parsed;
  std::vector<std::string_view> parts = split(dotted, '.');
  take_parameter(parts, parsed);
  std::vector<Numbered> numbered(parts.size());
  std::transform(parts.begin(), parts.end(), numbered.begin(), split_number);
  const std::optional<std::size_t> layer = layer_part(numbered);
  std::vector<std::string> modules;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (i + 1 == parts.size()) parsed.parent = parsed.module;
    if (i == layer) {
      parsed.layer = numbered[i].number;
      parsed.stack = parsed.module + (parsed.module.empty() ? "" : ".") +
                     std::string(parts[i].substr(0, parts[i].find_last_not_of("_0123456789") + 1));
      if (parsed.stack.ends_with('.')) parsed.stack.pop_back();
      modules.clear();
    } else if (!numbered[i].stem.empty()) {
      modules.push_back(fold_name(parts[i]));
    }
    (parsed.module += i == 0 ? "" : ".") += parts[i];
  }
  // As in in_proj_weight and in_proj_bias.
  if (parsed.module.ends_with("_weight")) parsed.module.resize(parsed.module.size() - 7);
  if (parsed.module.ends_with("_bias")) parsed.module.resize(parsed.module.size() - 5);
  if (modules.empty()) return parsed;
  const std::string& last = modules.back();
  parsed.expert = mentions(join(modules, "."), {"expert", "moe"});
  parsed.is_query_key_norm = any_is_listed(query_key_norms, modules);
  // Only a norm on queries or keys may have a row of gains for each head.
  if (parsed.kind == TensorKind::norm_gain && dimensions > 1 && !parsed.is_query_key_norm) {
    parsed.kind = TensorKind::other;
  }
  // GPT-2 and its heirs call their causal mask attn.bias.
  if (last.ends_with("mask") || is_listed(" maskedbias attnbias ", last) ||
      (parsed.kind == TensorKind::bias && dimensions > 1 &&
       (last.ends_with("attn") || last.ends_with("attention")))) {
    parsed.kind = TensorKind::mask;
  } else if (last.ends_with("bias")) {
    parsed.kind = TensorKind::bias;
  }
  if (parsed.kind != TensorKind::other) return parsed;
  if (parsed.layer) {
    // DBRX joins all experts along one axis, so that no expert's shape can be read.
    if (!mentions(parsed.module, {".experts.mlp."})) find_role(modules, parsed);
    if (parsed.module.ends_with(".self.in_proj") && parsed.fusion == Fusion::stacked)
      parsed.fusion = Fusion::by_head;  // DeBERTa's.
  } else {
    parsed.kind = outer_kind(modules);
  }
  return parsed;
}

/// Keras leaves the first of a class without a number: `block`, `block_1`, `block_2`.
void number_first_layers(std::vector<ParsedTensor>& tensors) {
  std::map<std::string, std::int64_t> first_layer;
  for (const auto& [tensor, name] : tensors) {
    if (!name.layer || !name.is_kernel) continue;
    std::int64_t& first = first_layer.try_emplace(name.stack, *name.layer).first->second;
    first = std::min(first, *name.layer);
  }
  for (auto& [tensor, name] : tensors) {
    for (std::size_t dot = name.module.find('.'); !name.layer && dot != std::string::npos;
         dot = name.module.find('.', dot + 1)) {
      // A stack's name is short, so a long one is not searched to its end.
      if (dot > 1000) break;
      const auto stack = first_layer.find(name.module.substr(0, dot));
      if (stack == first_layer.end() || stack->second != 1) continue;
      name = parse_tensor_name(dotted_name(tensor->name).insert(dot, "_0"), tensor->shape.size());
      break;
    }
  }
}

/// Dense_0 and Dense_1 of one module are a feed-forward branch if their shapes chain. With a gate
/// there are three, and the one whose shape differs ends the branch.
void name_dense_kernels(std::vector<ParsedTensor>& tensors) {
  std::map<std::string, std::vector<ParsedTensor*>> modules;
  for (ParsedTensor& one : tensors) {
    if (one.name.dense_number && one.tensor->shape.size() > 1) {
      modules[one.name.parent].push_back(&one);
    }
  }
  for (auto& [parent, kernels] : modules) {
    if (kernels.size() != 2 && kernels.size() != 3) continue;
    std::ranges::sort(kernels, {}, [](const ParsedTensor* one) { return *one->name.dense_number; });
    const std::vector<std::int64_t>& up = kernels.front()->tensor->shape;
    if (kernels.size() == 3 && kernels[1]->tensor->shape != up) std::swap(kernels[1], kernels[2]);
    const std::int64_t inner = kernels.back()->tensor->shape.rbegin()[1];
    if ((up.back() != inner && up.back() != 2 * inner) ||
        kernels[kernels.size() - 2]->tensor->shape != up) {
      continue;
    }
    for (ParsedTensor* kernel : kernels) {
      kernel->name.role = kernel == kernels.back() ? Role::down : Role::up;
    }
  }
}

}  // namespace

bool mentions(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(
      parts, [&](std::string_view part) { return text.find(part) != std::string::npos; });
}

bool is_called(std::string_view name, std::initializer_list<std::string_view> parts) {
  return mentions(fold_name(name), parts);
}

std::string dotted_name(std::string name) {
  if (name.ends_with(":0")) name.resize(name.size() - 2);
  std::ranges::replace(name, '/', '.');
  return name;
}

std::vector<ParsedTensor> parse_tensor_names(const std::vector<StoredTensor>& tensors) {
  std::vector<ParsedTensor> parsed;
  parsed.reserve(tensors.size());
  for (const StoredTensor& tensor : tensors) {
    if (tensor.elements == 0) continue;
    parsed.push_back({&tensor, parse_tensor_name(dotted_name(tensor.name), tensor.shape.size())});
  }
  number_first_layers(parsed);
  name_dense_kernels(parsed);
  return parsed;
}

}  // namespace deepnorm
