// The Python module, an area at a time. The stubs in backends/cpu/kernels/ describe it.
#pragma once

// Every area needs the same conversions, or a template that two of them use would be defined in two ways.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

namespace headrace {

namespace nb = nanobind;
using namespace nb::literals;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void bind_runtime(nb::module_& m);
void bind_linear(nb::module_& m);
void bind_attention(nb::module_& m);
void bind_recurrent(nb::module_& m);
void bind_sampling(nb::module_& m);

}  // namespace headrace
