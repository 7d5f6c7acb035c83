// MLX's fused operations as single nodes, as on a GPU. Its CPU build would expand them.

#pragma once

#include <cstring>
#include <functional>

#include "mlx/mlx.h"
#include "mlx/primitives.h"

namespace dispatches {

using namespace mlx::core;
using Arrays = std::vector<array>;

inline bool is_row_major(const array& x) {
  return x.flags().row_contiguous;
}

// Whether Metal's norms take `x` as it is (normalization.cpp).
inline bool has_dense_rows(const array& x) {
  if (!x.flags().contiguous || x.strides(-1) != 1) {
    return false;
  }
  return x.ndim() == 1 || x.shape(-2) == 1 || x.strides(-2) == 0 || x.strides(-2) == x.shape(-1);
}

// The most queries that Metal's attention takes as vectors.
constexpr int vector_queries = 8;

class Fused : public Primitive {
 public:
  // Builds MLX's own expansion of the operation, which gives the values.
  using Expand = std::function<Arrays(const Arrays&)>;

  Fused(std::string name, Expand expand)
      : Primitive(default_stream(Device::cpu)), expand(std::move(expand)), name_(std::move(name)) {}

  const Expand expand;
  // The evaluated expansion, in row-major order. The counter sets it before this node runs.
  Arrays values;
  // For RoPE, the number of features that turn.
  int rotated = 0;
  // For attention, whether the fourth input is a mask.
  bool has_mask = false;

  const char* name() const override {
    return name_.c_str();
  }

  void eval_gpu(const Arrays&, Arrays&) override {
    throw std::logic_error("the counter of dispatches runs on the CPU only");
  }

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    if (values.empty()) {
      throw std::logic_error("a fused node was evaluated after its count had ended");
    }
    for (size_t index = 0; index < outputs.size(); index++) {
      allocate(inputs[0], outputs[index]);
      fill(outputs[index], values[index]);
    }
    values.clear();
  }

 private:
  // Gives `output` the strides that Metal's kernel would, since later copies depend on them.
  void allocate(const array& x, array& output) const {
    auto buffer = allocator::malloc(output.nbytes());
    if (name_.ends_with("Norm") && has_dense_rows(x) && x.data_size() == x.size()) {
      output.set_data(std::move(buffer), x.size(), x.strides(), x.flags());
    } else if (name_ == "ScaledDotProductAttention" && output.shape(2) > vector_queries) {
      int64_t width = output.shape(3), row = output.shape(1) * width;
      Strides heads_within_rows{output.shape(2) * row, width, row, 1};
      output.set_data(std::move(buffer), output.size(), heads_within_rows, {true, false, false});
    } else {
      output.set_data(std::move(buffer));
    }
  }

  static void fill(array& output, const array& source) {
    size_t width = output.shape(-1), bytes = output.itemsize();
    for (size_t first = 0; first < output.size(); first += width) {
      size_t rest = first, place = 0;
      for (int axis = output.ndim() - 1; axis >= 0; axis--) {
        place += rest % output.shape(axis) * output.strides(axis);
        rest /= output.shape(axis);
      }
      std::memcpy(
          output.data<char>() + place * bytes, source.data<char>() + first * bytes, width * bytes);
    }
  }

  std::string name_;
};

// Whether MLX 0.32.5 fuses this attention on a GPU before the M5, with its default settings.
inline bool fuses_attention(
    const array& queries, const array& keys, const array& values, bool has_mask, bool is_forced) {
  int length = queries.shape(2), width = queries.shape(3), group = queries.shape(1) / keys.shape(1);
  bool is_common = width == 64 || width == 96 || width == 128;
  if (width != values.shape(3)) {
    return length <= vector_queries && length * group <= 32 && width == 192 && values.shape(3) == 128;
  }
  if (length > vector_queries) {
    return is_common || width == 72 || width == 80 || (width == 512 && length >= 1024) ||
        (is_forced && (width == 192 || width == 256));
  }
  if (width == 512) {
    return length == 1 && group == 8 && !has_mask && keys.shape(2) >= 1024;
  }
  return length * group <= 32 && (is_common || width == 256);
}

} // namespace dispatches
