#pragma once

#include "audit/file/layout.hpp"

namespace deepnorm {

/// Sets the stack's width and each matrix's sizes, and drops those whose shape belies their name.
void read_shapes(StackLayout& stack);

}  // namespace deepnorm
