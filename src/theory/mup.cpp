#include "deepnorm/constants.hpp"
#include "deepnorm/error.hpp"
#include "theory/names.hpp"

namespace deepnorm {

StackConstants mup_form(const Stack& stack, const StackConstants& constants) {
  const double beta = constants.beta();
  auto uniform = PerRole<double>::filled(beta);
  uniform[Role::query] = uniform[Role::key] = 1;
  if (constants.placement != Placement::post || constants.inner_norm || constants.gain != uniform ||
      constants.layer_power != 0 || beta == 0 || stack.count(Branch::convolution) > 0) {
    throw InputError(
        "--mup needs a post-norm stack with one beta on all matrices but query and key, and no "
        "norm inside a branch. Use it with --scheme deepnorm, and no conv in the pattern.");
  }
  // LN ignores scale, and ReLU commutes with it. So α and both βs move to the branch's end.
  StackConstants form = constants;
  form.alpha = 1;
  form.gain = PerRole<double>::filled(1);
  form.branch_multiplier *= beta * beta / constants.alpha;
  form.norm_epsilon /= constants.alpha * constants.alpha;

  // Each tensor is θ = s·θ′.
  auto scale = PerGroup<double>::filled(1);
  scale[Group::matrices] = scale[Group::inner_bias] = beta;
  scale[Group::last_bias] = beta * beta;
  for (const Group group : every<Group>()) {
    const double s = scale[group];
    form.adam_epsilon[group] *= s;
    form.lr_multiplier[Optimizer::sgd][group] /= s * s;
    form.lr_multiplier[Optimizer::adam][group] /= s;
    // LAMB's step already scales with a matrix. A bias starts at 0, and so takes Adam's step.
    if (group != Group::matrices) form.lr_multiplier[Optimizer::lamb][group] /= s;
  }
  return form;
}

}  // namespace deepnorm
