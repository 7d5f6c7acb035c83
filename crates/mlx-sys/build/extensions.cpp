// C functions for what MLX has and mlx-c does not wrap. `src/lib.rs` declares them.

#include <unordered_set>

#include "mlx/backend/metal/metal.h"
#include "mlx/c/private/mlx.h"
#include "mlx/config.h"
#include "mlx/fast.h"
#include "mlx/primitives.h"

extern "C" void mlxcel_config_update(const char* name, int value) noexcept {
  mlx::core::config::update(name, value);
}

extern "C" int mlxcel_config_get(const char* name, int default_value) noexcept {
  return mlx::core::config::get(name, default_value);
}

extern "C" void* mlxcel_config_scope_new(const char* name, int value) noexcept {
  return new mlx::core::config::ScopedUpdate(mlx::core::config::ConfigDict{{name, value}});
}

extern "C" void mlxcel_config_scope_free(void* scope) noexcept {
  delete static_cast<mlx::core::config::ScopedUpdate*>(scope);
}

extern "C" bool mlxcel_metal_is_nax_available() noexcept {
  return mlx::core::metal::is_nax_available();
}

extern "C" bool mlxcel_array_is_sole_owner(mlx_array handle) noexcept {
  const mlx::core::array& array = mlx_array_get_(handle);
  if (array.status() != mlx::core::array::unscheduled) {
    // Clones of the handle, such as a graph's, are this same array and keep MLX from donating it.
    return array.data_shared_ptr().use_count() == 1;
  }
  if (!array.has_primitive() || array.inputs().empty() || array.inputs().back().size() == 0) {
    return false;
  }
  // These write to their result, so MLX gives it a buffer that no other array has.
  std::string_view name = array.primitive().name();
  return name == "SliceUpdate" || name == "Scatter" || name == "Concatenate";
}

namespace {

// The deleter of a second count of references to a buffer. It holds one reference of the first
// count, so the buffer is freed only when every count has fallen to zero.
struct FirstCount {
  std::shared_ptr<mlx::core::array::Data> data;
  void operator()(mlx::core::array::Data*) {
    data.reset();
  }
};

} // namespace

extern "C" void mlxcel_array_restart_count(mlx_array handle) noexcept {
  using Data = mlx::core::array::Data;
  const mlx::core::array& array = mlx_array_get_(handle);
  // MLX has no setter for the pointer itself, which is not a constant.
  auto& data = const_cast<std::shared_ptr<Data>&>(array.data_shared_ptr());
  if (array.status() == mlx::core::array::unscheduled || data.use_count() <= 1) {
    return;
  }
  // Each count refers to the first directly, so that no chain of them grows.
  const auto* earlier = std::get_deleter<FirstCount>(data);
  data = std::shared_ptr<Data>(data.get(), FirstCount{earlier ? earlier->data : data});
}

extern "C" mlx_vector_array mlxcel_graph_cuts(mlx_vector_array outputs, size_t operations) noexcept {
  using mlx::core::array;
  struct Visit {
    const array* node;
    const std::vector<array>* inputs;
    size_t next_input;
    // The operations that were first reached through this node, and lie before no cut yet.
    size_t uncut;
  };
  std::vector<array> cuts;
  std::unordered_set<std::uintptr_t> seen;
  std::vector<Visit> path{{nullptr, &mlx_vector_array_get_(outputs), 0, 0}};
  while (!path.empty()) {
    Visit& visit = path.back();
    if (visit.next_input < visit.inputs->size()) {
      const array& input = (*visit.inputs)[visit.next_input++];
      if (input.status() == array::unscheduled && seen.insert(input.id()).second) {
        for (const array& sibling : input.siblings()) {
          seen.insert(sibling.id());
        }
        path.push_back({&input, &input.inputs(), 0, 1});
      }
      continue;
    }
    const Visit done = visit;
    path.pop_back();
    if (done.node && done.uncut >= operations) {
      cuts.push_back(*done.node);
    } else if (done.node) {
      path.back().uncut += done.uncut;
    }
  }
  return mlx_vector_array_new_(std::move(cuts));
}

// `operands` are the queries, keys, values, mask and sinks. The last two may be null.
extern "C" int mlxcel_attention(
    mlx_array* output,
    const mlx_array* operands,
    float scale,
    bool is_causal,
    int window_size,
    bool force_fused,
    mlx_stream stream) noexcept {
  try {
    auto at = [&](int index) { return mlx_array_get_(operands[index]); };
    auto maybe = [&](int index) {
      return operands[index].ctx ? std::make_optional(at(index)) : std::nullopt;
    };
    mlx_array_set_(
        *output,
        mlx::core::fast::scaled_dot_product_attention(
            at(0), at(1), at(2), scale, window_size, is_causal ? "causal" : "", maybe(3), maybe(4),
            force_fused, mlx_stream_get_(stream)));
    return 0;
  } catch (const std::exception&) {
    return 1;
  }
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

