#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "deepnorm/model.hpp"
#include "formats/json_field.hpp"

namespace deepnorm {

/// A key of the user's file, by its path from the top.
struct ConfigKey {
  std::string path;
  JsonField value;

  /// "depth=18", or the path alone if the value is long.
  [[nodiscard]] std::string text() const;
  /// Throws InputError if the value is a reference, such as OmegaConf's ${model.width}.
  void require_resolved() const;
};

/// Finds keys in the part of a config that describes the Transformer, however they are spelled.
class ConfigKeys {
 public:
  /// `families` names the sections that can hold a model, and `depths` the keys that show one.
  ConfigKeys(const JsonField& document, const JsonField& families,
             const std::vector<std::string>& depths);

  [[nodiscard]] const JsonField& document() const { return document_; }
  /// Such as "text_config"; or empty.
  [[nodiscard]] const std::string& section() const { return section_; }
  [[nodiscard]] bool is_outside(const ConfigKey& key) const;
  /// The key with its path from the section.
  [[nodiscard]] ConfigKey shortened(const ConfigKey& key) const;

  /// The keys with these names: a stack's own, such as encoder_layers, or without `side` the
  /// shared.
  [[nodiscard]] std::vector<ConfigKey> named(const std::vector<std::string>& names,
                                             std::optional<Side> side) const;
  /// The stack's own if it has any, and otherwise the shared.
  [[nodiscard]] std::vector<ConfigKey> nearest(const std::vector<std::string>& names,
                                               std::optional<Side> side) const;

  /// The section's keys, down to three levels, and those on the way to it. A key whose name is not
  /// wanted is left out with all that it holds. Throws InputError if there are too many.
  [[nodiscard]] std::vector<ConfigKey> all(
      const std::function<bool(std::string_view)>& is_wanted) const;

 private:
  [[nodiscard]] std::vector<ConfigKey> in_scope(const std::string& scope,
                                                const std::vector<std::string>& names,
                                                std::optional<Side> side) const;

  JsonField document_;
  std::string section_;
  /// The only keys that count from outside the section; empty if all do.
  std::vector<std::string> outer_keys_;
};

}  // namespace deepnorm
