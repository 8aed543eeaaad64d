#include "deepnorm/plan.hpp"

#include "support/catch.hpp"

namespace deepnorm::test {
namespace {

TEST_CASE("a plan has each matrix by its own shape") {
  // 32 layers make beta 1/4.
  const Model model = Model::decoder_only(32);
  const Shape shape{.width = 40,
                    .ffn = 160,
                    .heads = 5,
                    .activation = Activation::swiglu,
                    .kv_heads = 1,
                    .head_size = 10};
  const auto plan = plan_initialization(model, derive(model), PerSide<Shape>::filled(shape));
  std::string listed;
  for (const PlannedTensor& tensor : plan) {
    listed += tensor.name + ':' + std::to_string(tensor.matrix.rows) + 'x' +
              std::to_string(tensor.matrix.columns) + ' ';
  }
  CHECK(listed == "q:50x40 k:10x40 v:10x40 out:40x50 ffn:160x40 ffn_gate:160x40 ffn_out:40x160 ");
  CHECK_CLOSE(plan[1].deviation, 0.2, 1e-14);
  CHECK_CLOSE(plan[2].deviation, 0.05, 1e-14);
  CHECK_CLOSE(plan[6].uniform_limit(), 0.25 * std::sqrt(6.0 / 200), 1e-14);
  CHECK(plan[1].group == Group::query_key);
  CHECK(plan[2].group == Group::matrices);
  CHECK_REFUSED(plan_initialization(model, derive(model), PerSide<Shape>::filled({.width = 0})),
                "out of range");
}

TEST_CASE("the bases are the frameworks' own") {
  const auto deviation = [](const char* base, Role role) {
    return BaseInit::named(base).deviation({role, 100, 100, 300, 25, 8});
  };
  // A uniform draw's deviation is its limit over √3.
  const double root3 = std::sqrt(3.0);
  CHECK_CLOSE(deviation("PyTorch", Role::up), 0.1 / root3, 1e-14);
  CHECK_CLOSE(deviation("fairseq", Role::value), std::sqrt(0.5 * 6 / 200) / root3, 1e-14);
  CHECK_CLOSE(deviation("fairseq", Role::output), 0.1, 1e-14);
  CHECK_CLOSE(deviation("fairseq", Role::down), 0.1 / root3, 1e-14);
  CHECK_CLOSE(deviation("torch-layer", Role::key), std::sqrt(6.0 / 400) / root3, 1e-14);
  CHECK_CLOSE(deviation("kaiming", Role::up), std::sqrt(0.02), 1e-14);
  CHECK_CLOSE(deviation("gpt2:0.04", Role::down), 0.01, 1e-14);
  CHECK_CLOSE(deviation("t5", Role::query), 0.02, 1e-14);
  CHECK_REFUSED(BaseInit::named("orthogonal"), "xavier, pytorch, fairseq");
  for (const char* bad : {"normal:0", "normal:x", "xavier:2"}) {
    CHECK_REFUSED(BaseInit::named(bad), "as in normal:0.02");
  }
}

}  // namespace
}  // namespace deepnorm::test
