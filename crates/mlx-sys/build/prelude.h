// What mlx-c takes for granted, and does not get from every toolchain or from our version of MLX.

#include <sstream>
#include <string>
#include <string_view>

#include "mlx/mlx.h"

// No test tells whether std::format exists: GCC 12 has no <format>, Xcode 15.0 has the header
// without the function, and Xcode 16 has the function without its feature macro. So this one is
// always there, and is the better match for a literal. The wrapper uses only "{}".
namespace std {
template <size_t N, class... Values>
string format(const char (&literal)[N], Values&&... values) {
  string_view pattern = literal;
  ostringstream text;
  auto fill = [&](const auto& value) {
    auto hole = pattern.find("{}");
    text << pattern.substr(0, hole) << value;
    pattern.remove_prefix(hole + 2);
  };
  (fill(values), ...);
  text << pattern;
  return text.str();
}
} // namespace std

// The wrapper declares half-precision accessors on ARM only, but mlx-rs links them everywhere.
#ifndef __aarch64__
#include "mlx/types/half_types.h"
#define HAS_FLOAT16
#define HAS_BFLOAT16
using mlx::core::bfloat16_t;
using mlx::core::float16_t;
#endif

// The wrapper is written for MLX 0.32.2. These two have since gained an argument in the middle.
namespace mlx::core {

inline array gather_qmm(
    const array& x,
    const array& w,
    const array& scales,
    const std::optional<array>& biases,
    std::optional<array> lhs_indices,
    std::optional<array> rhs_indices,
    bool transpose,
    std::optional<int> group_size,
    std::optional<int> bits,
    const std::string& mode,
    bool sorted_indices,
    StreamOrDevice stream) {
  const std::optional<array> no_global_scale;
  return gather_qmm(
      x, w, scales, biases, lhs_indices, rhs_indices, transpose, group_size, bits, mode,
      no_global_scale, sorted_indices, stream);
}

namespace fast {

inline array scaled_dot_product_attention(
    const array& queries,
    const array& keys,
    const array& values,
    float scale,
    const std::string& mask_mode,
    std::optional<array> mask,
    const std::optional<array>& sinks,
    bool force_fused,
    StreamOrDevice stream) {
  const int no_window = -1;
  return scaled_dot_product_attention(
      queries, keys, values, scale, no_window, mask_mode, mask, sinks, force_fused, stream);
}

} // namespace fast
} // namespace mlx::core

