// What mlx-c takes for granted and does not get outside Apple's toolchain.

#if __has_include(<format>)
#include <format>
#else
#include <sstream>
#include <string>
#include <string_view>

// GCC 12 has no <format>. The wrapper uses only "{}".
namespace std {
template <class... Values>
string format(string_view pattern, const Values&... values) {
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
#endif

// The wrapper declares half-precision accessors on ARM only, but mlx-rs links them everywhere.
#ifndef __aarch64__
#include "mlx/types/half_types.h"
#define HAS_FLOAT16
#define HAS_BFLOAT16
using mlx::core::bfloat16_t;
using mlx::core::float16_t;
#endif

