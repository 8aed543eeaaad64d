// Uses each C++ name that the manual shows, in the way that it shows it. No other name is promised.

#include <cmath>
#include <cstdio>
#include <deepnorm/audit.hpp>
#include <deepnorm/check.hpp>
#include <deepnorm/command.hpp>
#include <deepnorm/constants.hpp>
#include <deepnorm/error.hpp>
#include <deepnorm/execution.hpp>
#include <deepnorm/growth.hpp>
#include <deepnorm/model.hpp>
#include <deepnorm/plan.hpp>
#include <deepnorm/probe.hpp>
#include <deepnorm/report.hpp>
#include <deepnorm/scheme.hpp>
#include <deepnorm/sweep.hpp>
#include <deepnorm/training.hpp>
#include <type_traits>

namespace {

// The manual names these, but shows no call.
static_assert(std::is_function_v<decltype(deepnorm::audit_weights)>);
static_assert(std::is_function_v<decltype(deepnorm::plan_initialization)>);
static_assert(std::is_function_v<decltype(deepnorm::measure)>);
static_assert(std::is_function_v<decltype(deepnorm::train)>);
static_assert(std::is_function_v<decltype(deepnorm::sweep)>);

bool derives() {
  const auto constants = deepnorm::derive(deepnorm::Model::encoder_only(12));
  return std::abs(constants.encoder().alpha - 2.213364) < 1e-6 &&
         std::abs(constants.encoder().beta() - 0.319472) < 1e-6;
}

bool verifies() {
  const deepnorm::ProbeSettings settings{
      .simulation = {.model = deepnorm::Model::decoder_only(16)}, .depths = {2, 16}, .trials = 4};
  const auto result = deepnorm::verify(settings);
  const auto judgement = result.series[0].judgement;
  const deepnorm::Report report = deepnorm::report(result);
  return judgement && judgement->verdict == deepnorm::Verdict::bounded &&
         deepnorm::html_page({report.json}).find("</html>") != std::string::npos &&
         deepnorm::svg_plot(report.json).find("</svg>") != std::string::npos;
}

bool runs_a_command() {
  const deepnorm::Request request{{{"arch", "decoder"}, {"M", "24"}, {"beta", "3.722"}}};
  const deepnorm::Report report = deepnorm::run("check", request);
  return report.text.find("beta") != std::string::npos;
}

bool refuses_bad_input() {
  try {
    deepnorm::Model::encoder_only(0);
  } catch (const deepnorm::InputError&) {
    return true;
  }
  return false;
}

}  // namespace

int main() {
  int failures = 0;
  const auto expect = [&](bool holds, const char* what) {
    if (holds) return;
    std::printf("failed: %s\n", what);
    ++failures;
  };
  expect(derives(), "derive");
  expect(verifies(), "verify");
  expect(runs_a_command(), "run");
  expect(refuses_bad_input(), "InputError");
  return failures;
}
