// Run while configuring a build for this machine alone.
#include <cstdio>

#include "../csrc/runtime/cpu_features.h"

int main() { std::fputs(headrace::supported_instruction_sets().front().c_str(), stdout); }
