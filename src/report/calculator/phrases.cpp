// The words of every remark. wording.cpp fills in the facts, and the named flags or keywords.

#include "report/calculator/wording.hpp"

namespace deepnorm {
namespace {

Phrase forward_fault(const char* cause, const std::string& text) {
  return {text + " It computes {0}.", cause, "Write {1}."};
}

Phrase gain_fault(const char* cause, const std::string& why) {
  return {
      "The gain of {0} is {2:.3g} on the initialization {1}: {3:.3g} times the expected {4:.4g}." +
          why,
      cause};
}

Phrase bad_draw(const char* cause, const char* text) {
  return {text, cause, "Draw all the stack's matrices again as {planner} says."};
}

Phrase whole_slices(const std::string& layout, const std::string& fix) {
  return {"The fused matrix is scaled as three whole slices, but this family fuses it " + layout +
              ", so the gain is not on the values.",
          "fused_layout", fix + " If it really is three whole slices, give --heads 1."};
}

Phrase unplaced(const std::string& remedy) {
  return {"The layers hold matrices that could not be placed, such as {0}. " + remedy};
}

Phrase line_to_write(const std::string& why, const std::string& otherwise = "") {
  return {why +
          " Nothing is changed. The sublayer of {0} computes\n    {1}\nFor {2}, write in its "
          "forward\n    {3}" +
          otherwise};
}

Phrase rate_fault(const std::string& start) {
  return {start + " {0} is {1:.4g}, where {2:.4g} times {3:.4g} is {4:.4g}.", "wrong_rate",
          "Build the optimizer with deepnorm.torch.optimizer, from the same plan. If the "
          "embeddings have a learning rate of their own, give lr."};
}

}  // namespace

Phrase phrase_of(Topic topic) {
  using enum Topic;
  const char* set_gains =
      "Set them to {0:.4g}, and keep them out of the loop that draws or scales weights.";
  switch (topic) {
    case unmatched_globs:
      return {"In --names, no tensor matches {0}. A glob must match the whole name."};
    case ignored_tensors: return {"--names ignores {0} of the tensors."};
    case missing_shards: return {"By the files' names, the model has {0}. Give the index file."};
    case missing_layers:
      return {"Layers are missing from {0}: it has {1}, numbered up to {2}. Give every shard."};
    case partial_branch:
      return {
          "In {1} of the layers of {0}, first in layer {2}, a branch lacks one of its matrices. "
          "Give every shard, or name the unplaced tensors with --names."};
    case second_norm:
      return {
          "With one norm, a layer's branches are parallel, but {0} may be a second. Give it the "
          "role norm or ignore with --names."};
    case unplaced_matrix: return unplaced("Give their roles with --names.");
    case unplaced_type: return unplaced("Save them as 16- to 64-bit floats.");
    case unplaced_shape: return unplaced("Its shape does not fit the role that --names gives it.");
    case nothing_placed:
      return {
          "No layer's matrices could be placed. They must be 16- to 64-bit floats, with the "
          "layer's number in their names. For names unlike layers.0.self_attn.v_proj.weight, give "
          "--names or --plan."};
    case little_placed:
      return {
          "Only {0:.0f}% of the layers' weights could be placed. If the file holds several stacks, "
          "pick one with --prefix."};
    case lone_decoder:
      return {
          "The decoder has cross-attention but no encoder is here. It counts as one more "
          "sublayer."};
    case own_pattern:
      return {
          "By its matrices and norms, the {0}'s pattern is '{1}'. If it is not, give --pattern."};
    case other_depth:
      return {
          "The {0} has {1} in the file, and is judged as one of {2}. Give every shard, or the "
          "file's own depth."};
    case lone_stack:
      return {
          "Only the {0} is in the file. Give every shard, or name it with --prefix to check it "
          "alone."};
    case excerpt: return {"Only the {0} is checked."};
    case lost_branch:
      return {
          "The {0}'s layers have one branch, but {1} norms. Give every shard, or else --pattern."};
    case unsure_depth:
      return {
          "Beta depends on the number of sublayers, so the gains are measured but not judged. To "
          "judge them as they are, give --config, or the depth and --pattern."};
    case parallel_guess:
      return {
          "The names do not show whether attention and feed-forward run in parallel, and beta "
          "depends on it. {0} fits best: confirm it with --config or --pattern."};
    case whole_slices_by_head:
      return whole_slices("head by head",
                          "View it as [heads, 3, head_size, width] and scale [:, 2].");
    case whole_slices_in_blocks:
      return whole_slices("as four blocks of query, value and key",
                          "View it as [4, 3, width / 4, width] and scale [:, 1].");
    case nanogpt_layout:
      return {
          "c_attn is read as three whole slices, as in nanoGPT. GPT-BigCode has the same names and "
          "fuses head by head: for that, give --config."};
    case found_heads:
      return {
          "The fused matrices are scaled as {0} heads. If the model has another number, give "
          "--heads."};
    case spare_output_norm:
      return {"By their names, the layers have a norm on a branch's output, which cancels beta.",
              "output_norm",
              "Remove those norms, or use a scheme that has them, such as sandwich."};
    case named_output_norm:
      return {
          "By its name, a norm is on a branch's output, where it would cancel beta. Make sure that "
          "it now sits on the sum."};
    case zero_vectors:
      return {
          "Vectors that may be norm gains are all 0: {0}. Give them the role norm or ignore with "
          "--names."};
    case gemma_gains:
      return {
          "The norm gains are stored as 0, and are read as 1 + w, since the names are Gemma's."};
    case zero_gains:
      return {
          "Every norm gain is 0. That is right if the norms multiply by 1 + w, as Gemma's do, and "
          "otherwise nothing passes through them. Give --config, which says which."};
    case not_in_file:
      return {
          "The plan has {0}, which the file lacks as floats. Give every shard, or --prefix if the "
          "names have one more part. If save_pretrained renames them, save the state_dict itself."};
    case not_in_plan: return {"The file has {0}, which the plan lacks."};
    case wrong_shape:
      return {"Tensors have another shape than in the plan.", "wrong_shape",
              "Make the plan from the model that was saved."};

    case no_stack:
      return {
          "No residual stack was found: the output depends on no chain of additions x + f(x) that "
          "could be followed."};
    case many_stacks:
      return {
          "There are {0} stacks, which are not an encoder and its decoder. They begin at {1}. If "
          "they are meant to be one, a residual connection is missing there, or something other "
          "than a norm lies on it. Otherwise give each stack's module on its own."};
    case foreign_term:
      return {"The residual sum has a term that is no branch of its input, in {0}."};
    case uneven_norms:
      return {"The parallel branches have their norms at different sites, in {0}."};
    case uneven_multiplier:
      return {
          "A multiplier is not one number: it differs between features, experts or parallel "
          "branches, or depends on the data, in {0}."};
    case hidden_norm:
      return {
          "The branch's input passes through a norm and an operation that is not known, in {0}."};
    case no_gradient: return {"The gradient is cut off, as by detach or no_grad, in {0}."};
    case other_axis: return {"A norm is not over each token's features, in {0}."};
    case reordered_stream:
      return {"The residual stream's values are put in another order, in {0}."};
    case inner_factor:
      return {
          "A multiplier inside the branch, as on a router's weights or before the activation, "
          "changes what beta does, in {0}."};
    case outside_stack:
      return {"Attention, or a layer's matrix, is in no residual branch, in {0}."};
    case unknown_operation:
      return {
          "The branch's output passes through an operation that is not linear, or not known, so "
          "its multiplier is not known, in {0}."};
    case unregistered:
      return {
          "Weights are used that are not the model's parameters, so they are neither trained nor "
          "saved, in {0}.",
          "not_parameters", "Keep layers in an nn.ModuleList, not in a Python list."};
    case coarse_stream: return {"The residual stream is rounded to 8 bits, in {0}."};
    case no_activation: return {"A feed-forward branch has no activation function, in {0}."};
    case large_epsilon:
      return {
          "A norm's epsilon is as large as {0:g}, so it shrinks its input and does not normalize "
          "it, in {1}. LayerNorm's second argument is epsilon."};
    case unknown_role:
      return {
          "No role is known for {0}. The scheme's rules are for softmax attention and feed-forward "
          "branches of two stored matrices. {give_roles}"};
    case idle_in_layer:
      return {"The example does not reach {0}. If those are experts, give it more tokens."};
    case unreached:
      return {
          "The output does not depend on {0}, which may be a stack that was not seen. Give an "
          "example that reaches them, or the submodule that you mean, or freeze them."};
    case shared_weights:
      return {
          "Several sublayers share {0}. The scheme's rules are for sublayers with their own "
          "weights, so measure this model with verify."};
    case other_sublayers:
      return {
          "In train mode the model ran other sublayers than in eval mode, and those were not "
          "judged. If it drops layers, turn that off for the audit."};
    case unseen_gradients:
      return {"The gradients could not be followed, so one that is cut off is not ruled out."};
    case unseen_forward:
      return {
          "The model is sharded, and one rank cannot run it or read its weights. Audit it before "
          "it is sharded, or audit its saved weights by the plan."};

    case alpha_in_preln:
      return forward_fault("alpha_in_preln",
                           "Alpha is in a sublayer with no norm on the sum, so it multiplies the "
                           "residual stream again and again.");
    case output_norm:
      return forward_fault("output_norm", "A norm on the branch's output cancels beta.");
    case inner_norm:
      return forward_fault("inner_norm",
                           "A norm inside the branch cancels beta on its first matrix.");
    case norm_sites:
      return forward_fault("norm_sites", "The norms are not where the scheme has them.");
    case no_last_norm:
      return {"The stack does not end with a norm.", "norm_sites",
              "Add one after the last layer, or audit the module that has it."};
    case wrong_residual:
      return forward_fault("wrong_multiplier", "The residual's multiplier is wrong.");
    case wrong_branch: return forward_fault("wrong_multiplier", "The branch multiplier is wrong.");
    case wrong_input:
      return forward_fault("wrong_multiplier", "The branch's input has the wrong multiplier.");
    case alpha_missing: return forward_fault("alpha_missing", "Alpha is missing.");
    case alpha_on_branch:
      return forward_fault("alpha_on_branch",
                           "Alpha multiplies the branch, and belongs on the residual.");
    case alpha_twice: return forward_fault("alpha_twice", "Alpha is applied twice.");
    case acts_as_alpha: return {"That acts as an alpha of {0:.4g}."};
    case same_base: return {"Give apply and audit the same plan, or the same base_layers."};
    case override_forward:
      return {"Override forward itself, or leave alpha out of it and call apply."};
    case output_not_finite:
      return {"The model's output holds NaN or infinity.", "not_finite",
              "Check the weights, the example and its masks."};
    case wrong_input_size:
      return {
          "The {0}'s input has an rms of {1:.2g}, where {2} needs about 1. Beside a smaller stream "
          "the branch multiplier has little effect, and beside a larger one the branches have "
          "little. Scale the embeddings. If the head shares them, untie it, or give the last norm "
          "a gain."};
    case unknown_input:
      return {"The size of the {0}'s input was not seen, and {2} needs an rms of about 1."};
    case unknown_form:
      return {
          "The forward pass lacks the scheme's multipliers, and nothing shows whether the weights "
          "have absorbed them. Give the plan, or the optimizer."};
    case absorbed_form:
      return {
          "The scheme's multipliers are absorbed in the weights. So the forward pass must not have "
          "them too, and the optimizer must have the plan's."};
    case scheme_warning: return {"The scheme may not hold: {0}"};

    case matrix_not_finite: return bad_draw("not_finite", "Matrices hold NaN or infinity.");
    case constant_matrix: return bad_draw("constant", "Matrices are all zeros, or all one value.");
    case off_centre: return bad_draw("off_centre", "Matrices have a mean far from 0.");
    case copies:
      return {
          "Matrices are copies of one another, as nn.TransformerEncoder and copy.deepcopy make "
          "them.",
          "copies",
          "Draw each layer's weights after the stack is built. Scaling them keeps the copies."};
    case repeated_shards:
      return {
          "Matrices repeat one block of rows or columns, as shards do that are drawn from one "
          "seed.",
          "repeated_shards",
          "Draw each shard from a seed of its own, or let deepnorm.torch.apply draw the sharded "
          "model."};
    case dead_part:
      return bad_draw("dead_part",
                      "Over a quarter of a matrix's values are 0, as where half of a fused matrix "
                      "was not drawn.");
    case outliers:
      return {
          "Matrices hold outliers of over 10 times their rms, as from trunc_normal_ in 16 bits.",
          "outliers", "Draw them in float32, and cast them afterwards."};
    case gains_by_layer:
      return {
          "The {0}'s gains differ by layer. Each matrix is held to its own, and every std and gain "
          "here is rescaled to the top layer's."};
    case too_few_values:
      return {
          "The matrices have too few values to tell one gain from another. Use a greater width."};
    case looks_trained:
      return {
          "The weights look trained, and training changes their scale, so they were checked only "
          "for NaN and infinity. {fresh}"};
    case not_scaled: return gain_fault("not_scaled", "");
    case query_key_scaled:
      return gain_fault("query_key_scaled", " Query and key are scaled by beta, but stay at 1.");
    case sign_flipped:
      return gain_fault("sign_flipped", " This is 1/beta: the exponent's sign is flipped.");
    case scaled_twice: return gain_fault("scaled_twice", " Beta is applied twice.");
    case wrong_gain: return gain_fault("wrong_gain", "");
    case beta_on_variance: return gain_fault("beta_on_variance", "");
    case fused_shape:
      return {
          "Beta is right, but on Xavier of a fused shape, such as query with key, gate with up, or "
          "all experts together. That gives {0} a smaller std than the plan's.",
          "fused_shape", "Draw each slice by its own shape, with the std that {planner} gives."};
    case unscaled_at_any_depth:
      return {"The gain of {0} is 1 on the initialization {1}: beta is not applied.", "not_scaled",
              "Draw them again as {planner} says for the model's real depth."};
    case scattered:
      return {"Some matrices ({0}) are each off by a factor of their own.", "wrong_gain"};
    case other_base:
      return {
          "The gain of {0} is right, but on the initialization {1} instead of Xavier, so the "
          "weights' size is not the paper's.",
          "other_base", "Draw them again as {planner} says."};
    case is_unscaled: return {"Beta is not applied."};
    case value_unscaled: return {"The value slice of the fused QKV matrix is left unscaled."};
    case is_by_layer: return {"The gain must change from layer to layer."};
    case is_root:
      return {
          "This is sqrt(beta): beta is applied to the variance, but belongs on the standard "
          "deviation. In variance_scaling, the scale is beta squared."};
    case or_else: return {"Or:"};
    case is_for_depth: return {"It is right for the file's own {0}."};
    case known_slip: return {"{0}"};
    case redraw_at_gain:
      return {"Draw them again at gain {0:.7g}, with the std that {planner} gives."};
    case redraw_at_layer:
      return {"Draw them again at their own layer's gain, with the std that {planner} gives."};
    case redraw_stack:
      return {
          "Draw all the stack's matrices again, query and key too, with the std that {planner} "
          "gives."};
    case redraw_slices: return {"Draw each slice of a fused matrix on its own."};
    case keep_base: return {"Or keep this initialization, and multiply these by {0:.3g}."};
    case name_base:
      return {"If your code draws from another initialization, name it with {base_init}."};
    case give_pattern:
      return {
          "Draw them again as {planner} says. Give it --config or --pattern, since beta depends on "
          "whether the branches run in parallel."};
    case fused_base:
      return {"That initialization takes Xavier of the fused shape of query, key and value."};
    case only_strict:
      return {"In the {2}: " + phrase_of(other_base).text + " {strict} fails this."};

    case tensor_not_finite:
      return {"Tensors hold NaN, infinity, or values too large to square.", "not_finite",
              "Initialize them. Memory from torch.empty or to_empty holds anything until then."};
    case gain_constant:
      return {"Norm gains are not {0:.4g}. The first is {1:.3g} throughout.", "norm_gain",
              set_gains};
    case gain_spread:
      return {"Norm gains are not {0:.4g}. The first has a mean of {1:.3g} and a std of {2:.3g}.",
              "norm_gain", set_gains};
    case gain_is_offset: return {"These norms multiply by 1 + w, so a gain of 1 is a w of 0."};
    case gain_may_be_offset: return {"If your norms multiply by 1 + w, ignore them with --names."};
    case large_bias:
      return {
          "Biases or norm shifts have an rms of over {0:g}, beside 1 for the tokens. They add the "
          "same vector to every token.",
          "large_bias", "Set them to 0."};
    case unusual_bias:
      return {"Some biases are larger than frameworks draw them: {0}. The plan has them at 0."};
    case constant_table:
      return {"The embedding is all one value, so tokens do not differ.", "constant",
              "Draw it so that the first layer's inputs have an rms near 1."};
    case huge_tensor: return {"The rms of {0} is over 10.{leave_out}"};
    case outer_scaled:
      return {"The embedding or the head has gain beta. Beta belongs only inside the layers.",
              "outer_scaled", "Draw them again without beta."};
    case maybe_scaled:
      return {
          "The embedding or the head may have gain beta: {0}. Beta belongs only inside the "
          "layers."};
    case wrong_rms:
      return {"The rms is {0:.3g}, and {1:.3g} in the plan.", "wrong_gain",
              "Apply the plan after the model's own initialization."};
    case tied_logits:
      return {"The head is tied to the embeddings, so the first loss can be {0:.3g} above chance.",
              "tied_head",
              "Start the last norm's gain at {1:.3g}, as apply does, or untie the head."};
    case apply_redraws:
      return {"deepnorm.torch.apply draws every matrix, and resets the norms and biases."};

    case unknown_optimizer:
      return {
          "{0} does not step as SGD, Adam, LAMB or Muon does, or would not step on its own, so "
          "there is no rule for its learning rates. If one of theirs holds, give that as "
          "steps_like."};
    case other_optimizer:
      return {"The optimizer steps as {0} does, and the plan was made for {1}.", "wrong_rate",
              "Make the plan with optimizer='{2}'."};
    case uneven_outer_rates:
      return {"The parameters outside the stacks have different learning rates."};
    case one_multiplier:
      return {
          "All of {0}'s parameters have one multiplier, so nothing shows whether it is applied. "
          "Give lr, the learning rate at the base depth."};
    case rates_checked:
      return {"{0}'s learning rates were checked against the multipliers for {1}, times {2:.4g}."};
    case wrong_rate: return rate_fault("The learning rate of");
    case stored_rate: return rate_fault("The learning rate that a scheduler will set for");
    case give_base: return {"If it has base_layers, give audit those too."};
    case wrong_decay:
      return {
          "The weight decay of {0} is {1:.4g}, where the multiplier that it has absorbed needs "
          "{2:.4g}.",
          "wrong_decay", "Build the optimizer with deepnorm.torch.optimizer, from the same plan."};
    case unscaled_epsilon:
      return {"The scheme also makes Adam's epsilon smaller, and {0} have 1e-8 or more."};
    case still_grows:
      return {
          "Under {0} on every tensor, this scheme's update still grows as depth^{1:.2g}. Give the "
          "plan base_layers."};
    case no_group:
      return {"Parameters are in no group of the optimizer, and never move.", "no_group",
              "Build the optimizer after the last change to the model."};
    case two_groups:
      return {"Parameters are listed twice, and take two steps.", "two_groups",
              "Give each to one group."};
    case frozen: return {"Parameters of the layers are frozen: {0}."};
    case muon_on_table:
      return {"Muon steps an embedding or a head, and is meant for the layers' matrices.",
              "muon_on_table", "Give those to AdamW, as deepnorm.torch.optimizer does."};

    case loss_not_finite:
      return {"The first loss is NaN or infinite.", "not_finite",
              "Check the weights, the example and its masks."};
    case gradient_not_finite:
      return {"The first gradient is NaN or infinite.", "not_finite",
              "Find the operation with torch.autograd.detect_anomaly."};
    case still_layers:
      return {"The steps change most of the layers' matrices by under a millionth of their size.",
              "no_progress",
              "Raise their learning rate, or freeze them if they are meant to stay."};
    case slow_adapter:
      return {
          "The loss goes only from {0:.5g} to {1:.5g} on one batch. Matrices are frozen, and an "
          "adapter may start that slowly."};
    case step_not_finite:
      return {"The loss is NaN or infinite after {0} of the optimizer's steps.", "not_finite",
              "Lower the learning rate. If the weights are float16, in which Adam's epsilon is 0, "
              "keep them in float32 and use autocast."};
    case high_first_loss:
      return {"The first loss is {0:.3g}, where chance is {1:.3g}: the logits start too large.",
              "first_loss",
              "Draw the head smaller, or remove any factor on the logits. If the head is tied to "
              "the embeddings, start the last norm's gain smaller."};
    case climbs:
      return {
          "The optimizer's step goes up the gradient, and the loss goes from {0:.3g} to {1:.3g}.",
          "no_progress", "Turn maximize off, and check the sign of the learning rate."};
    case overshoots:
      return {
          "The loss rises from {0:.3g} to {1:.3g} on one batch, although each step goes down the "
          "gradient.",
          "rate_too_high", "Lower the learning rate."};
    case no_progress:
      return {"The loss goes only from {0:.5g} to {1:.5g} on one batch.", "no_progress",
              "Raise the learning rate, and check that the loss depends on the weights."};
    case huge_step:
      return {"One step changes most matrices by {0:.2g} times their own size.", "rate_too_high",
              "Lower the learning rate."};
    case lost_steps:
      return {
          "Most values of these 16-bit tensors never changed: the steps are below their rounding.",
          "lost_steps",
          "Keep the weights in float32 and use autocast, or use an optimizer with master weights."};
    case without_gradient:
      return {"Parameters get no gradient from the loss, and never move.", "no_gradient",
              "Look for a module that is never called, or for detach or no_grad. Freeze any that "
              "is meant to stay."};
    case unused: return {"This example and loss gave no gradient to {0}."};
    case decay_dominates:
      return {
          "The steps mostly shrink the matrices: their cosine with minus the weights is {0:.2f}.",
          "decay_dominates",
          "Lower the weight decay. If it is given to Adam, which adds it to the gradient, use "
          "AdamW."};
    case epsilon_dominates:
      return {
          "Most matrices' gradients are under a tenth of the optimizer's epsilon of {0:.2g}, which "
          "therefore shrinks their steps.",
          "large_epsilon",
          "Lower eps. If it is small already, the gradients vanish: see each layer's "
          "gradient_rms."};
    case saturated_attention:
      return {
          "Attention's logits have a deviation of {1:.3g}, first in {0}, so each query sees one "
          "key.",
          "attention_logits",
          "Divide the logits by the root of the head size, and check the size of the layer's "
          "input. In a run, lower the learning rate or add a norm on queries and keys."};
    case mixed_sequences:
      return {
          "A change to one sequence changes the others' outputs, {0:.2g} times as much as its own.",
          "mixed_sequences", "Check the axes of attention and of each norm, and batch_first."};
    case unknown_time_axis:
      return {
          "Outputs mix along the first axis and not along the second. That is right only if the "
          "example is [token][sequence]. If it is, set batch_first = False on the model."};
    case sees_future:
      return {
          "A change to later tokens changes an earlier output, {0:.2g} times as much as their own.",
          "sees_future",
          "Check the mask, and the axis of the softmax. If the model is not meant to be causal, "
          "give causal=False."};
    case stream_dropout:
      return {
          "Dropout or other noise is on the residual stream, so it adds up from layer to layer.",
          "stream_dropout", "Put it on each branch's output, before the addition."};
    case heavy_dropout:
      return {"Dropout keeps under a quarter of the values.", "heavy_dropout",
              "Give it the chance of dropping a value, and not that of keeping one."};
    case collapsed:
      return {
          "The tokens have collapsed: their similarity is {1:.4f}, first in {0}. The layers below "
          "such a point get almost no gradient.",
          "collapse",
          "Check that the embeddings tell tokens apart, and use a scheme that suits this depth."};
    case stream_explodes:
      return {
          "The stream grows {0:.3g} times over {1} layers, which is more than additions can give.",
          "stream_grows",
          "Look for a second addition of the residual around a block that has its own, or a "
          "multiplier on it."};
    case out_of_line:
      return {
          "The first layer that is out of line is {0}: its {1} is {2:.3g}, and the median is "
          "{3:.3g}.",
          "out_of_line",
          "Look at that layer's weights, and at the batch or the step at which it left the "
          "others."};
    case stream_leaps:
      return {
          "{0} makes the stream {1:.3g} times as large, and the gradients below it are out of "
          "line.",
          "out_of_line",
          "Look at that layer's weights, and go back to a checkpoint from before they grew."};
    case memorized:
      return {
          "The loss goes only from {0:.5g} to {1:.5g} on one batch, which a trained model may know "
          "already. Give it one that it has not seen."};
    case not_stepped:
      return {"The optimizer took no step, since it needs a closure or other ranks."};

    case other_sites: return line_to_write("the model's norms are not where {2} has them.");
    case fitting_schemes: return {"\nOr choose a scheme with the model's own norm sites: {0}."};
    case not_understood:
      return {
          "the model is not understood well enough, so nothing is changed. diagnose and verify can "
          "still check it."};
    case cannot_absorb:
      return line_to_write(
          "no parameter can absorb this multiplier. One that is tied, or computed as under weight "
          "norm, cannot.");
    case layer_scale:
      return line_to_write(
          "a learned multiplier, such as LayerScale, scales this branch already, and the scheme's "
          "factor would magnify its steps.",
          "\nOr start the learned multiplier at 1.");
    case idle_experts:
      return {
          "the example does not reach {0}, so their roles are not known, and nothing is changed. "
          "If those are experts, give it more tokens."};
    case kept_values: return {"No role is known for {0}. They keep their values."};
    case explicit_forward:
      return {
          "The multipliers are absorbed, so the optimizer must follow the plan. A trainer that "
          "steps flattened copies, as DeepSpeed does, can lose them unseen. For one of those, keep "
          "them explicit: in {0} and its like, write\n    {1}"};
    case scaled_embedding:
      return {"The plan multiplies {0} by {1:.3g}, since {2} needs an input with an rms of 1."};
    case shrunk_last_norm:
      return {
          "The head is tied to the embeddings, so {0} starts as a gain of {1:.3g}, which keeps the "
          "first loss near chance. That shrinks the last hidden state for any other head too."};
    case untie_head:
      return {
          "the head is tied to the embeddings, and the last norm has no gain that could make up "
          "for it, so the first loss can be {0:.3g} above chance. Untie the head."};
    case scaled_query:
      return {
          "Attention does not divide its logits by the root of the head size, so the queries are "
          "drawn {0:.3g} times as large."};
    case no_width_rule:
      return {
          "there is no rule in width for {0}. Use Adam or Muon, or measure the multipliers with "
          "verify and give plan its result as reach."};
    case try_measured:
      return {"For a block with no known roles, give plan the result of verify as reach."};
    case other_transfer:
      return {"the base's norms are not where {0} has them. Leave the scheme out, or use {1}."};
    case own_multiplier:
      return {
          "{0} is {1:.4g} in the base and {2:.4g} in the model, and is taken to be the forward "
          "pass's own multiplier. audit checks that."};
    case width_multiplier:
      return {
          "{0} is {1:.4g} in the base and {2:.4g} in the model, so the forward pass follows the "
          "width already, and the plan would do that twice. Build the model with the base's "
          "value."};
    case same_multiplier:
      return {
          "The base computes {0}, and the model is taken to have the same multipliers. audit "
          "checks that."};
    case trained_base:
      return {
          "the base's weights look trained, and this rule starts from its initial values. Give a "
          "fresh base, or scheme='own'."};
    case unknown_rows:
      return {
          "the roles in {0} need different values, and its shape does not show their rows. Give "
          "base_layers and base_width in place of base, so that the model itself is run."};
    case other_multiplier:
      return {"The branch multiplier over alpha is {0:.4g}, and the plan took it to be {1:.4g}.",
              "wrong_multiplier",
              "Make the plan with base_layers and base_width, so that the model itself is run."};
    case missing_last_norm:
      return {
          "the {0} does not end with a norm. Add one after its last layer, unless the module "
          "around it has that."};
    case may_be_trained:
      return {
          "the weights look trained, and apply would draw them again. Nothing is changed. To "
          "resume a run, call apply on the fresh model, and then load the checkpoint. To draw over "
          "them, give redraw=True."};
    case cannot_tell_trained:
      return {
          "nothing shows whether the weights are trained, and apply would draw them again. Nothing "
          "is changed. If they may be lost, give redraw=True."};
    case uninitialized:
      return {
          "the plan does not draw {0}, which look uninitialized, as after to_empty. Nothing is "
          "changed. Initialize them first."};
  }
  return {};
}

}  // namespace deepnorm
