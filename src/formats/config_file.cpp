#include "formats/config_file.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "deepnorm/error.hpp"
#include "formats/files.hpp"
#include "support/numbers.hpp"
#include "support/text.hpp"

namespace deepnorm {
namespace {

/// A classifier's config.json may name each of ImageNet-21k's labels twice.
constexpr std::size_t max_json_bytes = 4'000'000;
constexpr std::size_t max_json_marks = 150'000;

/// For a pipe, or a name that gives no format. Most text is a YAML string, so YAML comes last.
JsonField parse_toml_or_yaml(const std::string& text, const std::string& source) {
  std::string causes;
  try {
    return parse_toml(text, source);
  } catch (const InputError& error) {
    causes = error.what();
  }
  try {
    JsonField document = parse_yaml(text, source);
    if (document.is_object()) return document;
  } catch (const InputError& error) {
    throw InputError(fmt::format("{} {}", error.what(), causes));
  }
  throw InputError(fmt::format("{} holds no JSON or YAML settings. {}", source, causes));
}

}  // namespace

std::string config_in(const std::string& path) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) return path;
  for (const char* name : {"config.json", "params.json", "config.yaml", "config.toml",
                           "model_config.yaml", "hparams.yaml"}) {
    if (fs::exists(fs::path(path) / name, ignored)) return fs::path(path) / name;
  }
  return fs::path(path) / "config.json";
}

void require_config_size(std::string_view text, const std::string& source, std::string_view format,
                         std::size_t max_bytes, std::size_t max_marks) {
  const auto is_mark = [](char letter) { return letter == '[' || letter == '{' || letter == ','; };
  const bool is_long = text.size() > max_bytes;
  if (!is_long && std::cmp_less_equal(std::ranges::count_if(text, is_mark), max_marks)) return;
  throw InputError(fmt::format(
      "{} is over the limit of {} for a config in {}. Keep only the model's settings.", source,
      is_long ? bytes_text(static_cast<double>(max_bytes))
              : fmt::format("{} commas and opening brackets", max_marks),
      format));
}

JsonField read_config_file(const std::string& path) {
  const std::string ending = fold_name(std::filesystem::path(path).extension().string());
  const std::string text = read_text_file(path, max_json_bytes);
  const std::string source = in_quotes(path);
  const bool is_yaml = ending == ".yaml" || ending == ".yml";
  // JSON opens under any name, such as NeoX's .yml.
  try {
    require_config_size(text, source, "JSON", max_json_bytes, max_json_marks);
    return parse_json(text, source);
  } catch (const InputError&) {
    const bool looks_like_json = text.find('{') == text.find_first_not_of(" \t\r\n");
    if (ending == ".json" || (looks_like_json && !is_yaml)) throw;
  }
  if (is_yaml) return parse_yaml(text, source);
  if (ending == ".toml") return parse_toml(text, source);
  return parse_toml_or_yaml(text, source);
}

}  // namespace deepnorm
