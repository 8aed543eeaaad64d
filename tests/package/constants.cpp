#include <cstdio>
#include <deepnorm/constants.hpp>

int main() {
  const auto constants = deepnorm::derive(deepnorm::Model::encoder_only(12));
  std::printf("%.6f %.6f\n", constants.encoder().alpha, constants.encoder().beta());
}
