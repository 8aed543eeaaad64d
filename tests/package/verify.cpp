#include <cstdio>
#include <deepnorm/probe.hpp>

int main() {
  const deepnorm::ProbeSettings settings{
      .simulation = {.model = deepnorm::Model::decoder_only(48)}, .depths = {6, 48}, .trials = 4};
  const auto judgement = deepnorm::verify(settings).series[0].judgement;
  std::puts(judgement->verdict == deepnorm::Verdict::bounded ? "bounded" : "not bounded");
}
