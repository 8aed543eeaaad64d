#include <fmt/format.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <sstream>
#include <utility>

#include "deepnorm/error.hpp"
#include "formats/config_file.hpp"
#include "formats/json.hpp"
#include "support/numbers.hpp"
#include "support/text.hpp"

namespace deepnorm {
namespace {

constexpr std::size_t max_yaml_bytes = 500'000;
/// yaml-cpp holds all the tokens inside brackets before it reports the first, at 500 bytes each.
constexpr std::size_t max_yaml_marks = 50'000;
/// With every alias written out. A text counts once more for each 100 bytes.
constexpr std::size_t max_values = 200'000;
/// yaml-cpp lets the end of the file close a quote. This comment, put last, then ends up in a text.
constexpr std::string_view last_line = "#deepnorm:end-of-file";

/// YAML 1.1's numbers, as PyYAML reads them: 1_000, octal 012, 0x10, 0b11, and 1:30 in base 60.
std::optional<nlohmann::json> number_in(std::string text) {
  const bool is_negative = text.starts_with('-');
  if (is_negative || text.starts_with('+')) text.erase(0, 1);
  if (text.find_first_of("0123456789.") != 0) return std::nullopt;
  std::erase(text, '_');
  double value = 0;
  if (text.size() > 1 && text[0] == '0' && text.find('.') == std::string::npos) {
    const int base = text[1] == 'x' ? 16 : text[1] == 'b' ? 2 : 8;
    const char* last = text.data() + text.size();
    std::uint64_t whole = 0;
    const auto [end, error] = std::from_chars(text.data() + (base == 8 ? 1 : 2), last, whole, base);
    if (error != std::errc{} || end != last) return std::nullopt;
    value = static_cast<double>(whole);
  } else {
    for (const std::string_view place : split(text, ':')) {
      const std::optional<double> digit = parse_real(place);
      if (!digit || *digit < 0 || (value > 0 && *digit >= 60)) return std::nullopt;
      value = 60 * value + *digit;
    }
  }
  if (!std::isfinite(value)) return std::nullopt;
  if (is_negative) value = -value;
  if (value != std::floor(value) || std::abs(value) > 0x1p53) return value;
  return static_cast<std::int64_t>(value);
}

/// Builds from the parser's events, so that a limit stops the parser before it recurses further.
class YamlBuilder final : public YAML::EventHandler {
 public:
  explicit YamlBuilder(JsonDocument& document) : document_(document) {}

  void OnDocumentStart(const YAML::Mark& mark) override {
    // yaml-cpp reports empty documents without end at a stray comma.
    if (mark.pos == document_start_) throw YAML::ParserException(mark, "unexpected character");
    document_start_ = mark.pos;
  }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    add({.anchor = anchor, .values = spend(1)}, mark);
  }
  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& text) override {
    const bool is_key = !open_.empty() && open_.back().json.is_object() && !open_.back().key;
    if (text.find(last_line) != std::string::npos)
      throw YAML::ParserException(mark, "a quote is never closed");
    note_include(tag);
    const bool is_plain =
        tag == "?" || tag.ends_with(":int") || tag.ends_with(":float") || tag.ends_with(":bool");
    add({.json = is_plain && !is_key ? typed(text) : nlohmann::json(text),
         .anchor = anchor,
         .values = spend(1 + text.size() / 100)},
        mark);
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) throw YAML::ParserException(mark, "an alias holds itself");
    require_nesting(open_.size() + found->second.height, document_.source);
    spend(found->second.values);
    add(found->second, mark);
  }
  void OnSequenceStart(const YAML::Mark& /*mark*/, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    note_include(tag);
    open(nlohmann::json::array(), anchor);
  }
  void OnMapStart(const YAML::Mark& /*mark*/, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    note_include(tag);
    open(nlohmann::json::object(), anchor);
  }
  void OnSequenceEnd() override { OnMapEnd(); }
  void OnMapEnd() override {
    Node node = std::move(open_.back());
    open_.pop_back();
    // A mapping's own keys win over merged ones, and an earlier merge over a later.
    using Object = nlohmann::json::object_t;
    for (nlohmann::json& base : std::exchange(node.merged, {}))
      node.json.get_ref<Object&>().merge(base.get_ref<Object&>());
    add(std::move(node), YAML::Mark::null_mark());
  }

 private:
  struct Node {
    nlohmann::json json{};
    YAML::anchor_t anchor = YAML::NullAnchor;
    /// Its size and levels with every alias written out.
    std::size_t values = 0;
    std::size_t height = 0;
    /// Of a mapping that is still open: the key that awaits its value, and the values of `<<`.
    std::optional<std::string> key{};
    std::vector<nlohmann::json> merged{};
  };

  static nlohmann::json typed(const std::string& text) {
    if (const std::optional<nlohmann::json> number = number_in(text)) return *number;
    // PyYAML leaves y and n as they are.
    bool truth = false;
    if (text.size() > 1 && YAML::convert<bool>::decode(YAML::Node(text), truth)) return truth;
    return text;
  }

  /// Loaders call it !include, !inc or !import.
  void note_include(const std::string& tag) {
    if (!tag.starts_with("!inc") && !tag.starts_with("!import")) return;
    std::vector<std::string> keys;
    for (const Node& node : open_) {
      if (node.key) keys.push_back(*node.key);
    }
    const std::string& path = document_.included_keys.emplace_back(join(keys, "."));
    spend(path.size() / 100);
  }

  std::size_t spend(std::size_t values) {
    spent_ += values;
    if (spent_ <= max_values) return values;
    throw InputError(
        fmt::format("{} is over the limit of {} values once its aliases are written out.",
                    document_.source, max_values));
  }

  void open(nlohmann::json empty, YAML::anchor_t anchor) {
    require_nesting(open_.size() + 1, document_.source);
    open_.push_back({.json = std::move(empty), .anchor = anchor, .values = spend(1), .height = 1});
  }

  void add(Node node, const YAML::Mark& mark) {
    if (const YAML::anchor_t anchor = std::exchange(node.anchor, YAML::NullAnchor)) {
      spend(node.values);
      anchors_[anchor] = node;
    }
    if (open_.empty()) return set_root(std::move(node.json));
    Node& parent = open_.back();
    parent.values += node.values;
    parent.height = std::max(parent.height, node.height + 1);
    if (parent.json.is_array()) return parent.json.push_back(std::move(node.json));
    if (!parent.key) {
      // No setting has a list or null for its key.
      parent.key = node.json.is_string() ? node.json.get<std::string>() : "";
      return;
    }
    const std::string key = *std::exchange(parent.key, std::nullopt);
    if (key == "<<") return merge(parent, std::move(node.json), mark);
    if (parent.json.contains(key)) document_.repeated_keys.insert(key);
    parent.json[key] = std::move(node.json);
  }

  void merge(Node& parent, nlohmann::json value, const YAML::Mark& mark) {
    spend(value.size());
    if (value.is_object()) return parent.merged.push_back(std::move(value));
    if (!value.is_array()) throw YAML::ParserException(mark, "<< takes mappings only");
    for (nlohmann::json& item : value) merge(parent, std::move(item), mark);
  }

  void set_root(nlohmann::json json) {
    if (json.is_null()) return;
    if (document_.root)
      throw InputError(document_.source + " holds several YAML documents. Keep the model's.");
    document_.root = std::make_shared<nlohmann::json>(std::move(json));
  }

  JsonDocument& document_;
  std::vector<Node> open_;
  std::map<YAML::anchor_t, Node> anchors_;
  std::size_t spent_ = 0;
  int document_start_ = -1;
};

}  // namespace

JsonField parse_yaml(const std::string& text, const std::string& source) {
  require_config_size(text, source, "YAML", max_yaml_bytes, max_yaml_marks);
  JsonDocument document{.source = source};
  try {
    std::istringstream stream(fmt::format("{}\n{}\n", text, last_line));
    YAML::Parser parser(stream);
    YamlBuilder builder(document);
    while (parser.HandleNextDocument(builder)) {
    }
  } catch (const YAML::Exception& error) {
    throw InputError(
        fmt::format("{} is not valid YAML{}: {}.{}", source,
                    error.mark.is_null() ? "" : fmt::format(" at line {}", error.mark.line + 1),
                    printable(error.msg.substr(0, 200)),
                    error.msg == YAML::ErrorMsg::MAP_VALUE
                        ? " Check the indent, and for tabs, no-break spaces and an unclosed quote."
                        : ""));
  }
  if (!document.root) throw InputError(source + " holds no settings.");
  return JsonField(std::move(document));
}

}  // namespace deepnorm
