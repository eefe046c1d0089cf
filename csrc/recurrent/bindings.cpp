#include "bindings.h"

#include "recurrent/convolve.h"
#include "recurrent/delta_rule.h"

namespace headrace {

void bind_recurrent(nb::module_& m) {
  nb::class_<Convolution>(m, "Convolution")
      .def(nb::init<std::vector<float>, bool, BufferPtr, BufferPtr, BufferPtr, BufferPtr>(), "taps"_a, "silu"_a,
           "input"_a, "input_gate"_a.none(), "output_gate"_a.none(), "output"_a);
  nb::class_<Convolve, Op>(m, "Convolve")
      .def(nb::init<Convolution, int, int>())
      .def_static("slot_floats", &Convolve::slot_floats);
  nb::class_<DeltaHeads>(m, "DeltaHeads")
      .def(nb::init<std::vector<int>, std::vector<float>, int, int, std::vector<float>, float>(), "key_head_of"_a,
           "decay_rates"_a, "key_size"_a, "value_size"_a, "norm_weight"_a, "norm_eps"_a);
  nb::class_<DeltaRule, Op>(m, "DeltaRule")
      .def(nb::init<DeltaHeads, BufferPtr, BufferPtr, BufferPtr, BufferPtr, int, int>())
      .def_static("slot_floats", &DeltaRule::slot_floats);
}

}  // namespace headrace
