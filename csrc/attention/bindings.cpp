#include "bindings.h"

#include "attention/attention.h"

namespace headrace {

void bind_attention(nb::module_& m) {
  m.attr("PAGE_SIZE") = kPageSize;
  nb::class_<KvCache>(m, "KvCache")
      .def(nb::init<int, int, int, int>())
      .def_static("page_bytes", &KvCache::page_bytes)
      .def("touch", &KvCache::touch, WithoutGil())
      .def("copy_pages", &KvCache::copy_pages, WithoutGil());
  nb::class_<RopeAngles, Op>(m, "RopeAngles").def(nb::init<std::vector<float>, float, BufferPtr>());
  nb::class_<RotaryHeads>(m, "RotaryHeads")
      .def(nb::init<BufferPtr, BufferPtr, std::vector<float>, float>(), "source"_a, "angles"_a,
           "norm_weight"_a = nb::tuple(), "norm_eps"_a = 0.0f);
  nb::class_<StoreKv, Op>(m, "StoreKv").def(nb::init<std::shared_ptr<KvCache>, int, RotaryHeads, BufferPtr>());
  nb::class_<Attend, Op>(m, "Attend").def(nb::init<std::shared_ptr<KvCache>, int, RotaryHeads, BufferPtr, int>());
}

}  // namespace headrace
