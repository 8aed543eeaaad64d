// Each schema must work alone, so it holds a copy of its settings' description. The tables of
// src/settings are the source, and DEEPNORM_WRITE_SCHEMAS=1 makes this test write the copies.

#include <cstdlib>

#include "formats/files.hpp"
#include "settings/settings.hpp"
#include "support/catch.hpp"
#include "support/process.hpp"

namespace deepnorm::test {
namespace {

/// On one line where that is short enough.
std::string laid_out(const Json& json, const std::string& indent) {
  const bool is_flat =
      std::all_of(json.begin(), json.end(), [](const Json& j) { return j.is_primitive(); });
  const bool fits = json.dump().size() + indent.size() < 76 || (json.is_array() && is_flat);
  if (json.is_primitive()) return json.dump();
  const std::string gap = fits ? "" : '\n' + indent;
  std::vector<std::string> items;
  for (const auto& item : json.items()) {
    items.push_back((json.is_object() ? Json(item.key()).dump() + ": " : "") +
                    laid_out(item.value(), indent + "  "));
  }
  const std::string inner = fits ? "" : gap + "  ";
  return (json.is_object() ? '{' : '[') + inner + join(items, fits ? ", " : ',' + inner) + gap +
         (json.is_object() ? '}' : ']');
}

void check_schema(const std::string& name, const char* place, const Table& table) {
  const std::string path = source_path("data/schemas/" + name + ".schema.json");
  const Json stored = Json::parse(read_text_file(path, 1'000'000));
  Json fresh = stored;
  for (const Setting& setting : table.settings)
    fresh[Json::json_pointer(place)].update(setting.schema);
  if (std::getenv("DEEPNORM_WRITE_SCHEMAS") != nullptr)
    return write_file(path, laid_out(fresh, "") + '\n');
  INFO(name << " is out of date. Run: DEEPNORM_WRITE_SCHEMAS=1 tests/run -R commands");
  CHECK(stored == fresh);
}

TEST_CASE("the schemas describe the settings as their tables do") {
  ProbeSettings probe;
  TrainingSettings training{Model{}};
  Execution execution;
  Simulation& s = probe.simulation;
  check_schema("probe", "/properties/settings/properties", probe_settings(probe, execution, true));
  check_schema("train", "/properties/settings/properties", training_settings(training, execution));
  SweepSettings sweep{training};
  check_schema("sweep", "/properties/settings/properties", sweep_settings(sweep, execution));
  check_schema("vector", "/properties",
               model_settings(s.model) + shape_settings(s, Size::small) + batch_settings(s));
}

}  // namespace
}  // namespace deepnorm::test
