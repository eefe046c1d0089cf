#include "bindings.h"

#include "attention/attend.h"
#include "attention/bidirectional.h"
#include "attention/store_kv.h"

namespace headrace {

void bind_attention(nb::module_& m) {
  m.attr("PAGE_SIZE") = kPageSize;
  nb::class_<KvCache>(m, "KvCache")
      .def(nb::init<int, const KvCache::Shapes&, int>(), "pages"_a, "shapes"_a, "window"_a = 0)
      .def_static("page_bytes", &KvCache::page_bytes)
      .def("check", &KvCache::check)
      .def("touch", &KvCache::touch, WithoutGil())
      .def("copy_pages", &KvCache::copy_pages, WithoutGil());
  nb::class_<RopeAngles, Op>(m, "RopeAngles").def(nb::init<std::vector<float>, float, BufferPtr>());
  nb::class_<Heads>(m, "Heads")
      .def(nb::init<BufferPtr, int, BufferPtr, std::vector<float>, float>(), "source"_a, "size"_a,
           "angles"_a = nb::none(), "norm_weight"_a = nb::tuple(), "norm_eps"_a = 0.0f);
  nb::class_<StoreKv, Op>(m, "StoreKv").def(nb::init<std::shared_ptr<KvCache>, int, Heads, Heads>());
  nb::class_<Scoring>(m, "Scoring")
      .def(nb::init<float, float, std::vector<float>, float, int>(), "scale"_a, "cap"_a = 0.0f, "sinks"_a = nb::tuple(),
           "growth_rate"_a = 0.0f, "growth_period"_a = 1);
  nb::class_<Attend, Op>(m, "Attend").def(nb::init<std::shared_ptr<KvCache>, int, Heads, Scoring, BufferPtr, int>());
  nb::class_<AttendBothWays, Op>(m, "AttendBothWays")
      .def(nb::init<Heads, Heads, Heads, float, std::vector<float>, BufferPtr>());
}

}  // namespace headrace
