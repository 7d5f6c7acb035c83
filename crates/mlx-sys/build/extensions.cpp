// C functions for what MLX has and mlx-c does not wrap. `src/lib.rs` declares them.

#include "mlx/config.h"

extern "C" void mlxcel_config_update(const char* name, int value) noexcept {
  mlx::core::config::update(name, value);
}

extern "C" int mlxcel_config_get(const char* name, int default_value) noexcept {
  return mlx::core::config::get(name, default_value);
}

