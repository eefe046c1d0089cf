#include "bindings.h"

#include "linear/linear.h"

namespace headrace {
namespace {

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

}  // namespace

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

}  // namespace headrace
