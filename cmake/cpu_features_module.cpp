// Says which kernels the CPU runs, in a build that lacks the portable ones. Any other module could crash on loading.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "../csrc/runtime/cpu_features.h"

NB_MODULE(_cpu_features, m) { m.def("supported_instruction_sets", &headrace::supported_instruction_sets); }
