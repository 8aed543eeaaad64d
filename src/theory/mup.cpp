#include <cmath>

#include "deepnorm/error.hpp"
#include "theory/coverage.hpp"
#include "theory/optimizers.hpp"

namespace deepnorm {

StackConstants mup_form(const Stack& stack, const StackConstants& constants) {
  const double beta = constants.beta();
  auto uniform = PerRole<double>::filled(beta);
  uniform[Role::query] = uniform[Role::key] = 1;
  if (!bound_covers(stack, constants) || constants.gain != uniform || beta == 0) {
    throw InputError(
        "--mup needs a post-norm stack of equal sublayers, with one beta on all matrices but query "
        "and key, and no other norm. Use it with --scheme deepnorm, and no conv in the pattern.");
  }
  // LN ignores scale, and ReLU commutes with it. So α and both βs move to the branch's end.
  StackConstants form = constants;
  form.alpha = form.runs.back().alpha = 1;
  form.gain = PerRole<double>::filled(1);
  form.runs.back().branch_multiplier *= beta * beta / constants.top().alpha;
  form.norm_epsilon /= constants.top().alpha * constants.top().alpha;

  // Each tensor is θ = s·θ′, so its gradient grows by s and its step must shrink by s.
  auto scale = PerGroup<double>::filled(1);
  scale[Group::matrices] = scale[Group::inner_bias] = beta;
  scale[Group::last_bias] = beta * beta;
  for (const Group group : every<Group>()) {
    form.adam_epsilon[group] *= scale[group];
    for (const Optimizer optimizer : every<Optimizer>()) {
      const OptimizerRow row = row_of(optimizer);
      // A bias starts at 0, so this is its first step. LAMB's later ones need no multiplier.
      const double weight_power = group == Group::matrices ? row.weight_power : 0;
      form.lr_multiplier[optimizer][group] /=
          std::pow(scale[group], 1 + row.gradient_power - weight_power);
    }
  }
  return form;
}

}  // namespace deepnorm
