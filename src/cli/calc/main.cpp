#include "cli/calc/commands.hpp"

int main(int argc, char** argv) {
  using namespace deepnorm;
  return run_program("deepnorm-calc",
                     {constants_command(), check_command(), plan_command(), audit_command()}, argc,
                     argv);
}
