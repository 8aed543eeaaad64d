#include "formats/safetensors.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "deepnorm/error.hpp"
#include "formats/json.hpp"
#include "support/text.hpp"

namespace deepnorm {
namespace {

constexpr std::uint64_t max_elements = std::uint64_t{1} << 50;

constexpr std::array<StoredType, 22> stored_types{{
    {"F64", 64},
    {"F32", 32},
    {"F16", 16},
    {"BF16", 16},
    {"C64", 64},
    {"F8_E5M2", 8, 0x7C, 0x7C},
    {"F8_E4M3", 8, 0x7F, 0x7F},
    {"F8_E8M0", 8, 0xFF, 0xFF},
    {"F8_E5M2FNUZ", 8, 0xFF, 0x80},
    {"F8_E4M3FNUZ", 8, 0xFF, 0x80},
    {"F6_E2M3", 6},
    {"F6_E3M2", 6},
    {"F4", 4},
    {"BOOL", 8},
    {"U8", 8},
    {"I8", 8},
    {"U16", 16},
    {"I16", 16},
    {"U32", 32},
    {"I32", 32},
    {"U64", 64},
    {"I64", 64},
}};

struct HeaderEntry {
  const StoredType* type = nullptr;
  std::optional<std::vector<std::uint64_t>> shape;
  std::optional<std::vector<std::uint64_t>> offsets;
};

/// Reads events, since a parsed document hides what the library refuses: a field that stands
/// twice, and a bad entry that a later one replaces.
class HeaderReader final : public nlohmann::json_sax<nlohmann::json> {
 public:
  explicit HeaderReader(const std::string& path) : source_("the header of " + in_quotes(path)) {}

  std::map<std::string, HeaderEntry> entries;

  bool null() override { return take(nullptr); }
  bool boolean(bool value) override { return take(value); }
  bool number_integer(std::int64_t value) override { return take(value); }
  bool number_unsigned(std::uint64_t value) override { return take(value); }
  bool number_float(double value, const std::string& /*text*/) override { return take(value); }
  bool string(std::string& value) override { return take(value); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_array(std::size_t /*count*/) override { return open(nlohmann::json::array()); }
  bool start_object(std::size_t /*count*/) override { return open(nlohmann::json::object()); }
  bool end_array() override { return end_object(); }
  bool end_object() override {
    keys_.pop_back();
    if (keys_.size() != 1 || keys_[0] == "__metadata__") return true;
    require(entry_.type != nullptr && entry_.shape && entry_.offsets,
            "must have a dtype, a shape and data_offsets");
    require(entry_.offsets->size() == 2, "must have a beginning and an end as its data_offsets");
    entries[keys_[0]] = std::move(entry_);
    return true;
  }
  bool key(std::string& name) override {
    keys_.back() = name;
    return true;
  }
  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    const std::string_view cause = error.what();
    throw InputError(fmt::format("{} is not valid JSON: {}. Save the file again.", source_,
                                 printable(cause.substr(cause.find(' ') + 1, 200))));
  }

 private:
  void require(bool holds, std::string_view complaint) const {
    if (holds) return;
    throw InputError(fmt::format("{}: {} {}. Save the file again.", source_,
                                 keys_.empty() ? "it" : in_quotes(keys_[0]), complaint));
  }

  bool open(const nlohmann::json& empty) {
    require_nesting(keys_.size() + 1, source_);
    take(empty);
    keys_.emplace_back();
    return true;
  }

  bool take(const nlohmann::json& value) {
    if (keys_.empty()) {
      require(value.is_object(), "must be an object");
    } else if (keys_[0] == "__metadata__") {
      require(keys_.size() > 1 ? value.is_string() : value.is_object() || value.is_null(),
              "must be an object of strings");
      require(keys_.size() > 1 || !std::exchange(has_metadata_, true), "stands twice");
    } else if (keys_.size() == 1) {
      require(value.is_structured(), "must have a dtype, a shape and data_offsets");
      entry_ = {};
      has_dtype_ = false;
      position_ = value.is_array() ? std::optional<std::size_t>(0) : std::nullopt;
    } else {
      take_field(value);
    }
    return true;
  }

  void take_field(const nlohmann::json& value) {
    constexpr std::array fields{"dtype", "shape", "data_offsets"};
    const bool is_item = keys_.size() > 2;
    // The library also takes an entry as a list of its fields, and a dtype as {"F32": null}.
    if (position_ && !is_item) {
      require(*position_ < fields.size(), "has more than three fields");
      keys_[1] = fields.at((*position_)++);
    }
    const std::string& field = keys_[1];
    if (field == "dtype") {
      require(is_item ? entry_.type == nullptr : !std::exchange(has_dtype_, true),
              "has two dtypes");
      if (!is_item && value.is_object()) return;
      require(is_item ? value.is_null() : value.is_string(), "must have a string as its dtype");
      const std::string name = is_item ? keys_[2] : value.get<std::string>();
      for (const StoredType& type : stored_types) {
        if (type.name == name) entry_.type = &type;
      }
      if (entry_.type == nullptr) require(false, "has the unknown dtype " + in_quotes(name));
    } else if (field == "shape" || field == "data_offsets") {
      auto& numbers = field == "shape" ? entry_.shape : entry_.offsets;
      require(is_item ? value.is_number_unsigned() : value.is_array() && !numbers,
              field == "shape" ? "must have one list of whole numbers as its shape"
                               : "must have one list of whole numbers as its data_offsets");
      if (is_item) return numbers->push_back(value.get<std::uint64_t>());
      numbers.emplace();
    }
  }

  std::string source_;
  /// The latest key of each object or list that is open.
  std::vector<std::string> keys_;
  HeaderEntry entry_;
  /// Of the next field, in an entry that is a list.
  std::optional<std::size_t> position_;
  bool has_dtype_ = false;
  bool has_metadata_ = false;
};

StoredTensor described_tensor(const std::string& name, const HeaderEntry& entry,
                              const std::string& path) {
  const auto refuse = [&](const std::string& complaint) {
    throw InputError(fmt::format("the header of {}: {} {}. Save the file again.", in_quotes(path),
                                 in_quotes(name), complaint));
  };
  StoredTensor tensor{.name = name, .path = path, .type = entry.type};
  std::uint64_t elements = 1;
  bool overflows = false;
  for (const std::uint64_t size : *entry.shape) {
    overflows = __builtin_mul_overflow(elements, size, &elements) || overflows;
    // Only a tensor without values can have a longer side.
    tensor.shape.push_back(static_cast<std::int64_t>(std::min(size, max_elements)));
  }
  if (overflows || elements > max_elements) refuse("must have a shape of at most 2^50 values");
  tensor.elements = static_cast<std::int64_t>(elements);
  const std::uint64_t begin = entry.offsets->front();
  const std::uint64_t end = entry.offsets->back();
  if (end < begin) refuse(fmt::format("begins at {}, but data_offsets[1] is {}", begin, end));
  const std::uint64_t bits = elements * entry.type->bits;
  if (bits % 8 != 0 || bits / 8 != end - begin) {
    refuse(fmt::format("has offsets that span {} bytes, which is not {} values of {}", end - begin,
                       elements, entry.type->name));
  }
  for (const Dtype dtype : every<Dtype>()) {
    if (entry.type->name == name_of(dtype)) tensor.dtype = dtype;
  }
  return tensor;
}

}  // namespace

std::vector<StoredTensor> parse_safetensors_header(std::string_view text, const std::string& path,
                                                   std::int64_t data_start,
                                                   std::int64_t file_bytes) {
  const std::string source = in_quotes(path);
  // The JSON parser would take a zero byte for the end of the text.
  if (text.find('\0') != std::string_view::npos) {
    throw InputError("the header of " + source + " holds a zero byte. Pad it with spaces.");
  }
  HeaderReader reader(path);
  nlohmann::json::sax_parse(text, &reader);
  std::vector<const decltype(reader.entries)::value_type*> in_order;
  in_order.reserve(reader.entries.size());
  for (const auto& entry : reader.entries) in_order.push_back(&entry);
  std::stable_sort(in_order.begin(), in_order.end(), [](const auto* a, const auto* b) {
    return *a->second.offsets < *b->second.offsets;
  });
  const auto data_bytes = static_cast<std::uint64_t>(file_bytes - data_start);
  std::vector<StoredTensor> tensors;
  std::uint64_t taken = 0;
  const auto require_no_gap_before = [&](std::uint64_t next) {
    if (next == taken) return;
    throw InputError(fmt::format(
        "{}: bytes {} to {} of the data belong to no tensor. Save or download it again.", source,
        taken, next));
  };
  for (const auto* named : in_order) {
    const auto& [name, entry] = *named;
    StoredTensor tensor = described_tensor(name, entry, path);
    const std::uint64_t begin = entry.offsets->front();
    if (entry.offsets->back() > data_bytes) {
      throw InputError(fmt::format(
          "{} is cut short, or its offsets are wrong: {} ends at byte {} of the data, outside the "
          "file's {}. Save or download it again.",
          source, in_quotes(name), entry.offsets->back(), data_bytes));
    }
    if (begin < taken) {
      throw InputError(
          fmt::format("{}: the offsets of {} overlap those of {}. Save the file again.", source,
                      in_quotes(name), in_quotes(tensors.back().name)));
    }
    require_no_gap_before(begin);
    taken = entry.offsets->back();
    tensor.offset = data_start + static_cast<std::int64_t>(begin);
    tensors.push_back(std::move(tensor));
  }
  require_no_gap_before(data_bytes);
  return tensors;
}

}  // namespace deepnorm
