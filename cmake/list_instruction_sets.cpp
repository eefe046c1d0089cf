// Run while configuring a build for this machine alone. Prints a CMake list.
#include <cstdio>

#include "../csrc/runtime/cpu_features.h"

int main() {
  for (const std::string& name : headrace::supported_instruction_sets()) std::printf("%s;", name.c_str());
}
