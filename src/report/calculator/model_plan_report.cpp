#include <fmt/format.h>

#include <map>

#include "report/calculator/answer.hpp"
#include "support/numbers.hpp"
#include "support/table.hpp"

namespace deepnorm {

std::string model_plan_table(const ModelPlan& plan) {
  std::vector<Row> rows{{"role", "count", "starts as", "lr times", "the first"}};
  std::map<std::pair<std::string, std::string>, std::pair<std::size_t, std::int64_t>> found;
  for (const ParameterPlan& tensor : plan.tensors) {
    const auto add = [&](const std::string& role, const std::string& values) {
      auto& [row, count] = found.try_emplace({role, tensor.group}, rows.size(), 0).first->second;
      const Row own{printable(role), std::to_string(++count), values,
                    significant(tensor.step.lr, 4), printable(tensor.name)};
      if (row == rows.size()) rows.push_back(own);
      rows[row][1] = own[1];
      for (const std::size_t column : {2, 3}) {
        if (rows[row][column] != own[column] && !rows[row][column].ends_with("..."))
          rows[row][column] += ", ...";
      }
    };
    for (const Draw& draw : tensor.draws) {
      add(draw.role, draw.deviation > 0 ? "std " + significant(draw.deviation, 4)
                                        : fmt::format("{:.4g}", draw.mean));
    }
    if (tensor.draws.empty())
      add(tensor.role, tensor.rms ? "rms " + significant(*tensor.rms, 4) : "it is");
  }
  return table_text(rows, "lrlrl");
}

}  // namespace deepnorm
