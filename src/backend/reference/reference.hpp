#pragma once

#include <memory>

#include "backend/backend.hpp"
#include "deepnorm/execution.hpp"

namespace deepnorm {

/// Every kernel as plain Eigen expressions: what the other back ends are tested against.
std::unique_ptr<Backend> make_reference_backend(Precision precision);

}  // namespace deepnorm
