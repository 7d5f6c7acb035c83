// C functions for what MLX has and mlx-c does not wrap. `src/lib.rs` declares them.

#include "mlx/c/private/mlx.h"
#include "mlx/config.h"
#include "mlx/fast.h"

extern "C" void mlxcel_config_update(const char* name, int value) noexcept {
  mlx::core::config::update(name, value);
}

extern "C" int mlxcel_config_get(const char* name, int default_value) noexcept {
  return mlx::core::config::get(name, default_value);
}

// `operands` are the queries, keys, values, decays, update rates and state.
extern "C" int mlxcel_gated_delta_update(
    mlx_array* output, mlx_array* state, const mlx_array* operands, mlx_stream stream) noexcept {
  try {
    auto at = [&](int index) { return mlx_array_get_(operands[index]); };
    auto results = mlx::core::fast::gated_delta_update(
        at(0), at(1), at(2), at(3), at(4), at(5), std::nullopt, mlx_stream_get_(stream));
    mlx_array_set_(*output, results[0]);
    mlx_array_set_(*state, results[1]);
    return 0;
  } catch (const std::exception&) {
    return 1;
  }
}

