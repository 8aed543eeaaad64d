#pragma once

#include <string>

#include "deepnorm/training.hpp"
#include "formats/json_field.hpp"

namespace deepnorm {

Json training_json(const TrainingResult& result);
std::string training_text(const TrainingResult& result, bool colour);
/// One row for each step. The snapshots' columns are empty in the steps between them.
std::string training_csv(const TrainingResult& result);

/// The settings of a saved result of train.
TrainingSettings read_training_settings(const JsonField& settings);

}  // namespace deepnorm
