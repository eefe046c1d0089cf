// The Python module. It is built once for each instruction set; backends/cpu/kernels.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "attention/attention.h"
#include "linear/linear.h"
#include "runtime/cpu_features.h"
#include "sampling/sampler.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace headrace {
namespace {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
using Table = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

constexpr nb::dlpack::dtype kFloat16{uint8_t(nb::dlpack::dtype_code::Float), 16, 1};

// Checks that `table` holds `columns` values for each of some outputs from `first`, and returns how many outputs.
int outputs_in(const Matrix& matrix, int first, const Table& table, nb::dlpack::dtype type, int columns) {
  require(table.dtype() == type, "an array has the wrong type");
  require(table.shape(1) == size_t(columns), "an array has the wrong width");
  require(first >= 0 && first + table.shape(0) <= size_t(matrix.layout().outputs), "the rows are not in the matrix");
  return static_cast<int>(table.shape(0));
}

void write_floats(Matrix& matrix, int first, const Table& values) {
  const bool full = values.dtype() == nb::dtype<float>(), half = values.dtype() == kFloat16;
  const int count =
      outputs_in(matrix, first, values, full || half ? values.dtype() : nb::dtype<uint16_t>(), matrix.layout().inputs);
  nb::gil_scoped_release release;
  matrix.write_floats(first, count, values.data(),
                      full   ? Storage::kFloat32
                      : half ? Storage::kFloat16
                             : Storage::kBfloat16);
}

void write_codes(Matrix& matrix, int first, const Table& codes) {
  const int count = outputs_in(matrix, first, codes, nb::dtype<uint8_t>(), matrix.layout().inputs);
  nb::gil_scoped_release release;
  matrix.write_codes(first, count, static_cast<const uint8_t*>(codes.data()));
}

void write_factor(Matrix& matrix, bool is_offset, int first, const Table& base,
                  const std::optional<Table>& multipliers) {
  const MatrixLayout& layout = matrix.layout();
  require(layout.is_coded() && (!is_offset || layout.offset), "the matrix has no such factor");
  const FactorLayout& factor = is_offset ? *layout.offset : layout.scale;
  const int count = outputs_in(matrix, first, base, factor.half ? kFloat16 : nb::dtype<float>(),
                               ceil_div(layout.groups(), factor.span));
  require(factor.has_multiplier == multipliers.has_value(), "the multipliers do not match the layout");
  require(!multipliers || outputs_in(matrix, first, *multipliers, nb::dtype<int8_t>(), layout.groups()) == count,
          "the multipliers' rows are not the base's");
  nb::gil_scoped_release release;
  matrix.write_factor(is_offset, first, count, base.data(),
                      multipliers ? static_cast<const int8_t*>(multipliers->data()) : nullptr);
}

void bind_runtime(nb::module_& m) {
  m.def("supported_instruction_sets", &supported_instruction_sets);
  nb::class_<ThreadPool>(m, "ThreadPool").def(nb::init<int>());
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
  nb::class_<Batch>(m, "Batch").def(nb::init<>()).def("add", &Batch::add);
  nb::class_<Op>(m, "Op");
  nb::class_<KeepRows, Op>(m, "KeepRows").def(nb::init<std::vector<BufferPtr>>());
  nb::class_<Program>(m, "Program")
      .def(nb::init<std::vector<std::shared_ptr<Op>>>())
      .def("run", &Program::run, WithoutGil())
      .def("seconds", &Program::seconds);
}

void bind_linear(nb::module_& m) {
  m.attr("PANEL_WIDTH") = kPanelWidth;
  nb::enum_<Storage>(m, "Storage")
      .value("float32", Storage::kFloat32)
      .value("float16", Storage::kFloat16)
      .value("bfloat16", Storage::kBfloat16)
      .value("rotated8", Storage::kRotated8)
      .value("codes8", Storage::kCodes8)
      .value("codes4", Storage::kCodes4);
  nb::class_<FactorLayout>(m, "FactorLayout").def(nb::init<bool, int, bool>(), "half"_a, "span"_a, "has_multiplier"_a);
  nb::class_<MatrixLayout>(m, "MatrixLayout")
      .def(nb::init<int, int, Storage>())
      .def(nb::init<int, int, int, int, int, FactorLayout, std::optional<FactorLayout>>(), "outputs"_a, "inputs"_a,
           "bits"_a, "zero"_a, "group_size"_a, "scale"_a, "offset"_a.none())
      .def_ro("storage", &MatrixLayout::storage)
      .def("bytes", &MatrixLayout::bytes)
      .def("same_input_form", &same_input_form);
  nb::class_<Matrix>(m, "Matrix")
      .def(nb::init<const MatrixLayout&, std::shared_ptr<Arena>>())
      .def("scales", &Matrix::scales)
      .def("write_floats", &write_floats)
      .def("write_codes", &write_codes)
      .def("write_factor", &write_factor, "is_offset"_a, "first"_a, "base"_a, "multipliers"_a.none());
  nb::class_<LinearInput>(m, "LinearInput")
      .def(nb::init<BufferPtr, BufferPtr, std::vector<float>, float, std::vector<int>>(), "source"_a,
           "gate"_a = nb::none(), "norm_weight"_a = nb::tuple(), "norm_eps"_a = 0.0f, "order"_a = nb::tuple());
  nb::class_<Projection>(m, "Projection")
      .def(nb::init<std::shared_ptr<Matrix>, BufferPtr, std::vector<float>, bool>(), "matrix"_a, "output"_a,
           "bias"_a = nb::tuple(), "accumulate"_a = false);
  nb::class_<Linear, Op>(m, "Linear")
      .def(nb::init<LinearInput, std::vector<Projection>>())
      .def("apply", &Linear::apply, WithoutGil());
  nb::class_<Embed, Op>(m, "Embed").def(nb::init<std::shared_ptr<Matrix>, BufferPtr>());
}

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

void bind_sampling(nb::module_& m) {
  nb::class_<Draw>(m, "Draw")
      .def(nb::init<>())
      .def_rw("given", &Draw::given, nb::arg().none())
      .def_rw("logprobs", &Draw::logprobs, nb::arg().none())
      .def_rw("candidates", &Draw::candidates)
      .def_rw("bias", &Draw::bias)
      .def_rw("history", &Draw::history)
      .def_rw("prompt_length", &Draw::prompt_length)
      .def_rw("repetition_penalty", &Draw::repetition_penalty)
      .def_rw("frequency_penalty", &Draw::frequency_penalty)
      .def_rw("presence_penalty", &Draw::presence_penalty)
      .def_rw("banned", &Draw::banned)
      .def("allow", [](Draw& draw, nb::bytes bits) { draw.allowed.assign(bits.c_str(), bits.size()); })
      .def_rw("temperature", &Draw::temperature)
      .def_rw("min_p", &Draw::min_p)
      .def_rw("top_k", &Draw::top_k)
      .def_rw("top_p", &Draw::top_p)
      .def_rw("seed", &Draw::seed)
      .def_rw("position", &Draw::position);
  nb::class_<Drawn>(m, "Drawn")
      .def_ro("token", &Drawn::token)
      .def_ro("logprob", &Drawn::logprob)
      .def_ro("rank", &Drawn::rank)
      .def_ro("top_ids", &Drawn::top_ids)
      .def_ro("top_logprobs", &Drawn::top_logprobs);
  m.def("sample", &sample, WithoutGil());
}

}  // namespace
}  // namespace headrace

NB_MODULE(HEADRACE_MODULE, m) {
  headrace::bind_runtime(m);
  headrace::bind_linear(m);
  headrace::bind_attention(m);
  headrace::bind_sampling(m);
}
