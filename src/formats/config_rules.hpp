#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/config_keys.hpp"

namespace deepnorm {

/// data/model_families.json, which the build embeds.
std::string_view model_families_text();
const JsonField& model_families();

/// Answers settings, such as "width", from a model's config by the rules of that file. The
/// first rule that fits the file and gives the setting decides.
///
/// A rule has conditions, and settings:
///   "types": "gptj phi"   It fits only these values of model_type.
///   "if": {"key": value}  null matches a missing key, "*" any value, ">1" a number above 1 or a
///                         list of several, and "~End" a text's end. "a|b" is either key or text.
///   "section": "encoder"  It fits only if the name of the model's section ends so.
///   "hint": true          It is a guess, which never contradicts an earlier rule.
///   "pattern": "attn+ffn" It gives a setting. null says that the model has no such thing.
///   "ffn": ["hidden_dim"] It reads one from these keys, or else leaves it to later rules.
/// For an encoder, encoder_KEY, encoder.KEY and num_encoder_… come before KEY. A decoder is alike.
/// "aliases" has frameworks' names for families, and "includes" the keys that name another file.
///
/// A row of "stops" stops a command that needs a setting in its "for". With "why", it stops any
/// file that fits. The others search an unknown family's unread keys, but for "other_parts":
///   "key": ["kv key", "heads groups"]  The name has a word from each group,
///   "unless", "only"                   and none of these words, or no others.
///   "off", "above", "value", "plain"   The value is false or none, is larger, has one of these
///                                      words, or has a word that is not one of these.
///   "always": true                     It counts even if a known key gives the setting.
class ConfigRules {
 public:
  explicit ConfigRules(const JsonField& document);

  [[nodiscard]] const ConfigKeys& keys() const { return keys_; }
  [[nodiscard]] const std::string& family() const { return family_; }
  [[nodiscard]] bool knows_family() const { return knows_family_; }
  /// The keys that have decided a setting so far, with their values.
  [[nodiscard]] const std::vector<ConfigKey>& used() const { return used_; }
  /// A sentence for each answer so far that other keys, or the family, speak against.
  [[nodiscard]] const std::vector<std::string>& contradictions() const { return contradictions_; }

  struct Reading {
    JsonField value;
    /// The keys that gave it: none if the family's name did.
    std::vector<ConfigKey> evidence;
  };
  /// A stack's own keys, such as encoder_layers, come before the shared ones, which `own_only`
  /// leaves out. Throws InputError if two names for one key disagree.
  std::optional<Reading> read(std::string_view setting, std::optional<Side> side = {},
                              bool own_only = false);
  /// The same, without the evidence.
  std::optional<JsonField> find(std::string_view setting, std::optional<Side> side = {},
                                bool own_only = false);
  /// Every key for a setting that may have several values, such as an alpha for each branch.
  std::vector<ConfigKey> find_all(std::string_view setting, Side side);
  /// Whether the file has a key for the setting: the stack's own, or without `side` a shared one.
  [[nodiscard]] bool has_key(std::string_view setting, std::optional<Side> side) const;

  /// Throws InputError if the file has a key that bears on the setting and cannot be read.
  /// `is_given`: whether a key that was read gives the setting. In config_stops.cpp.
  void require_settled(std::string_view setting, Side side, bool is_given) const;
  /// Throws InputError if a key brings in another file. `own_name` is this file's, with no ending.
  void require_whole(const std::string& own_name) const;

 private:
  /// The stack's keys that no rule has read, or would.
  [[nodiscard]] std::vector<ConfigKey> unread(Side side) const;
  void use(const ConfigKey& key);
  /// The keys that make the rule fit; empty if it does not.
  [[nodiscard]] std::optional<std::vector<ConfigKey>> fit(const JsonField& rule,
                                                          std::optional<Side> side) const;
  /// Looks in the rules after `decider` for one that gives another answer.
  void note_contradiction(std::string_view setting, std::optional<Side> side, std::size_t decider,
                          const Reading& reading);

  std::vector<JsonField> rules_;
  ConfigKeys keys_;
  std::string family_;
  bool knows_family_ = false;
  std::vector<ConfigKey> used_;
  std::vector<std::string> contradictions_;
};

/// Whether the rules give this switch to a family, whatever its keys.
bool family_has(const std::string& family, std::string_view setting);

}  // namespace deepnorm
