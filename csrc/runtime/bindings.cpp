#include "bindings.h"

#include "runtime/cpu_features.h"
#include "runtime/program.h"

namespace headrace {

void bind_runtime(nb::module_& m) {
  m.def("supported_instruction_sets", &supported_instruction_sets);
  nb::class_<Job>(m, "Job").def_ro("tasks", &Job::tasks).def_ro("seconds", &Job::seconds);
  nb::class_<ThreadPool>(m, "ThreadPool")
      .def(nb::init<int>())
      .def("set_tracing", &ThreadPool::set_tracing)
      .def("take_trace", &ThreadPool::take_trace);
  nb::class_<Arena>(m, "Arena").def(nb::init<size_t>());
  nb::class_<Buffer>(m, "Buffer")
      .def(nb::init<int, int>())
      .def(
          "array",
          [](Buffer& buffer) {
            return nb::ndarray<nb::numpy, float>(buffer.row(0), {size_t(buffer.rows()), size_t(buffer.width())},
                                                 nb::handle(), {int64_t(buffer.stride()), 1});
          },
          nb::rv_policy::reference_internal);
  nb::class_<Batch>(m, "Batch")
      .def(nb::init<>())
      .def("add", &Batch::add, "tokens"_a, "start"_a, "pages"_a, "kept"_a, "window_pages"_a = nb::tuple(),
           "drafted"_a = 0, "states"_a = nb::none(), "second_segment"_a = nb::none(), "adapter"_a = nb::none());
  nb::class_<Op>(m, "Op");
  nb::class_<KeepRows, Op>(m, "KeepRows").def(nb::init<std::vector<BufferPtr>>());
  nb::class_<Program>(m, "Program")
      .def(nb::init<std::vector<std::shared_ptr<Op>>>())
      .def("run", &Program::run, WithoutGil())
      .def("seconds", &Program::seconds)
      .def("jobs", &Program::jobs, nb::rv_policy::copy);
}

}  // namespace headrace
