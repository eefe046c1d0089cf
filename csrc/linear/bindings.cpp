#include "bindings.h"

#include <nanobind/stl/array.h>

#include "linear/fused_mlp.h"
#include "linear/gathered.h"
#include "linear/low_rank.h"
#include "linear/router.h"
#include "linear/row_ops.h"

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
  require(factor.has_multiplier() == multipliers.has_value(), "the multipliers do not match the layout");
  require(!multipliers || outputs_in(matrix, first, *multipliers, nb::dtype<int8_t>(), layout.groups()) == count,
          "the multipliers' rows are not the base's");
  nb::gil_scoped_release release;
  matrix.write_factor(is_offset, first, count, base.data(),
                      multipliers ? static_cast<const int8_t*>(multipliers->data()) : nullptr);
}

void bind_matrices(nb::module_& m) {
  m.attr("PANEL_WIDTH") = kPanelWidth;
  nb::enum_<Storage>(m, "Storage")
      .value("float32", Storage::kFloat32)
      .value("float16", Storage::kFloat16)
      .value("bfloat16", Storage::kBfloat16)
      .value("rotated8", Storage::kRotated8)
      .value("codes8", Storage::kCodes8)
      .value("codes4", Storage::kCodes4);
  nb::enum_<Multiplier>(m, "Multiplier")
      .value("none", Multiplier::kNone)
      .value("int8", Multiplier::kInt8)
      .value("e8m0", Multiplier::kE8m0)
      .value("e4m3", Multiplier::kE4m3);
  nb::class_<FactorLayout>(m, "FactorLayout")
      .def(nb::init<bool, int, Multiplier>(), "half"_a, "span"_a, "multiplier"_a);
  nb::class_<MatrixLayout>(m, "MatrixLayout")
      .def(nb::init<int, int, Storage>())
      .def(nb::init<int, int, int, int, int, FactorLayout, std::optional<FactorLayout>>(), "outputs"_a, "inputs"_a,
           "bits"_a, "zero"_a, "group_size"_a, "scale"_a, "offset"_a.none())
      .def(nb::init<int, int, const CodeValues&, int, FactorLayout>(), "outputs"_a, "inputs"_a, "table"_a,
           "group_size"_a, "scale"_a)
      .def_ro("storage", &MatrixLayout::storage)
      .def("bytes", &MatrixLayout::bytes)
      .def("same_input_form", &same_input_form);
  nb::class_<Matrix>(m, "Matrix")
      .def(nb::init<const MatrixLayout&, std::shared_ptr<Arena>>())
      .def("scales", &Matrix::scales)
      .def("write_floats", &write_floats)
      .def("write_codes", &write_codes)
      .def("write_factor", &write_factor, "is_offset"_a, "first"_a, "base"_a, "multipliers"_a.none());
}

void bind_rows(nb::module_& m) {
  nb::enum_<Activation::Kind>(m, "ActivationKind")
      .value("silu", Activation::Kind::kSilu)
      .value("gelu", Activation::Kind::kGelu)
      .value("gelu_tanh", Activation::Kind::kGeluTanh)
      .value("relu", Activation::Kind::kRelu)
      .value("sigmoid", Activation::Kind::kSigmoid)
      .value("tanh", Activation::Kind::kTanh)
      .value("clamped_gate", Activation::Kind::kClampedGate);
  nb::class_<Activation>(m, "Activation")
      .def(nb::init<Activation::Kind, float, float>(), "kind"_a, "limit"_a = 0.0f, "slope"_a = 0.0f);
  nb::class_<Norm>(m, "Norm").def(nb::init<std::vector<float>, std::vector<float>, float>());
  nb::class_<RowSource>(m, "RowSource")
      .def(nb::init<BufferPtr, BufferPtr, std::optional<Activation>, std::optional<Norm>>(), "buffer"_a,
           "gate"_a = nb::none(), "activation"_a = nb::none(), "norm"_a = nb::none());
  nb::class_<RowSink>(m, "RowSink")
      .def(nb::init<BufferPtr, float, bool>(), "buffer"_a, "scale"_a = 1.0f, "adds"_a = false);
  nb::class_<Embed, Op>(m, "Embed")
      .def(nb::init<std::shared_ptr<Matrix>, BufferPtr, float, BufferPtr, BufferPtr>(), "table"_a, "output"_a,
           "gain"_a = 1.0f, "positions"_a = nb::none(), "segments"_a = nb::none())
      .def("check", &Embed::check);
  nb::class_<Transfer, Op>(m, "Transfer")
      .def(nb::init<RowSource, RowSink>())
      .def("apply", &Transfer::apply, WithoutGil());
  nb::class_<SplitSlices, Op>(m, "SplitSlices").def(nb::init<BufferPtr, Norm, BufferPtr, std::vector<BufferPtr>>());
}

void bind_products(nb::module_& m) {
  nb::class_<Projection>(m, "Projection")
      .def(nb::init<std::shared_ptr<Matrix>, RowSink, std::vector<float>>(), "matrix"_a, "sink"_a,
           "bias"_a = nb::tuple());
  nb::class_<Projections>(m, "Projections")
      .def(nb::init<std::vector<Projection>, std::vector<int>, std::vector<float>>(), "projections"_a,
           "order"_a = nb::tuple(), "gains"_a = nb::tuple());
  nb::class_<LinearOp, Op>(m, "LinearOp");
  nb::class_<FusedMlp, Op>(m, "FusedMlp")
      .def(nb::init<std::shared_ptr<LinearOp>, std::shared_ptr<LinearOp>>())
      .def_static("fits", &FusedMlp::fits);
  nb::class_<Linear, LinearOp>(m, "Linear")
      .def(nb::init<RowSource, Projections>())
      .def("apply", &Linear::apply, WithoutGil());

  nb::class_<Routes>(m, "Routes").def(nb::init<int, int, int>()).def_prop_ro("max_slots", &Routes::max_slots);
  nb::class_<ChooseExperts::Rule>(m, "RoutingRule")
      .def(nb::init<bool, std::vector<float>, bool, std::vector<float>>(), "is_softmax"_a, "choice_bias"_a,
           "normalizes"_a, "gains"_a);
  nb::class_<ChooseExperts, Op>(m, "ChooseExperts")
      .def(nb::init<BufferPtr, ChooseExperts::Rule, std::shared_ptr<Routes>>());
  nb::class_<GatheredLinear, LinearOp>(m, "GatheredLinear")
      .def(nb::init<std::shared_ptr<Routes>, RowSource, bool, std::vector<std::optional<Projections>>>());
  nb::class_<SumRouted, Op>(m, "SumRouted").def(nb::init<std::shared_ptr<Routes>, BufferPtr, RowSink>());
}

void bind_adapters(nb::module_& m) {
  nb::class_<ThinMatrix>(m, "ThinMatrix")
      .def("__init__",
           [](ThinMatrix* self, const Table& values, std::shared_ptr<Arena> arena) {
             require(values.dtype() == kFloat16, "an array has the wrong type");
             new (self) ThinMatrix(static_cast<int>(values.shape(0)), static_cast<int>(values.shape(1)),
                                   static_cast<const uint16_t*>(values.data()), std::move(arena));
           })
      .def_static("bytes", &ThinMatrix::bytes);
  nb::class_<UpProjection>(m, "UpProjection").def(nb::init<int, ThinMatrix, float>());
  nb::class_<LowRank>(m, "LowRank").def(nb::init<ThinMatrix, std::vector<UpProjection>>());
  nb::class_<AddLowRank, Op>(m, "AddLowRank")
      .def(nb::init<RowSource, std::vector<RowSink>, int>())
      .def("set", &AddLowRank::set, "place"_a, "matrices"_a.none());
}

}  // namespace

void bind_linear(nb::module_& m) {
  bind_matrices(m);
  bind_rows(m);
  bind_products(m);
  bind_adapters(m);
}

}  // namespace headrace
