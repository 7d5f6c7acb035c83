// Counts the dispatches and barriers that Metal would run, in a program that links MLX's CPU build.
//
// It defines some of MLX's functions anew, and is either linked into the program or preloaded. Where
// it counts, fused operations stay whole and a graph is evaluated a node at a time, so that Metal's
// rules for copies see the real strides. The values stay right.
//
// Each evaluation yields a line: the names of its dispatches in order, with `|` for a barrier. With
// DISPATCH_LOG set, every thread counts, and appends its lines to that file.

#include <dlfcn.h>

#include <deque>
#include <fstream>
#include <span>
#include <unordered_map>
#include <utility>

#include "cost.h"

namespace dispatches {
namespace {

// The lines so far, while this thread has asked to count.
thread_local std::optional<std::string> lines;
thread_local bool is_paused = false;

bool is_counting() {
  return !is_paused && (lines || std::getenv("DISPATCH_LOG"));
}

// While it lives, this thread calls MLX's own functions.
struct Pause {
  bool was_paused = std::exchange(is_paused, true);
  ~Pause() {
    is_paused = was_paused;
  }
};

// MLX's definition of the function that `ours` replaces.
template <class Function>
Function original(Function ours) {
  Dl_info symbol;
  dladdr(reinterpret_cast<void*>(ours), &symbol);
  return reinterpret_cast<Function>(dlsym(RTLD_NEXT, symbol.dli_sname));
}

void evaluate_uncounted(Arrays outputs) {
  Pause pause;
  eval(std::move(outputs));
  // Until its task ends, the CPU's stream holds a node's inputs, which could then not be donated.
  synchronize();
}

bool is_pending(const array& x) {
  return x.status() == array::Status::unscheduled && x.has_primitive();
}

// The same for all outputs of a node.
uintptr_t node_id(const array& x) {
  uintptr_t id = x.id();
  for (const array& sibling : x.siblings()) {
    id = std::min(id, sibling.id());
  }
  return id;
}

// The pending nodes in the reverse of the order in which MLX runs them (transforms.cpp): breadth first
// from the outputs, up to a width. The order decides which dispatches share a barrier.
std::deque<array> schedule(const Arrays& outputs) {
  constexpr size_t max_width = 20;
  std::unordered_map<uintptr_t, int> readers;
  for (std::vector<const Arrays*> lists{&outputs}; !lists.empty();) {
    const Arrays* list = lists.back();
    lists.pop_back();
    for (const array& x : *list) {
      if (is_pending(x) && readers[node_id(x)]++ == 0) {
        lists.push_back(&x.inputs());
      }
    }
  }

  std::deque<array> nodes;
  std::vector<std::span<const array>> postponed{outputs};
  for (size_t expanded = 0; expanded < nodes.size() || !postponed.empty();) {
    std::span<const array> rest;
    if (expanded < nodes.size()) {
      rest = nodes[expanded++].inputs();
    } else {
      rest = postponed.back();
      postponed.pop_back();
    }
    for (; !rest.empty() && nodes.size() - expanded < max_width; rest = rest.subspan(1)) {
      if (is_pending(rest[0]) && --readers[node_id(rest[0])] == 0) {
        nodes.push_back(rest[0]);
      }
    }
    if (!rest.empty()) {
      postponed.push_back(rest);
    }
  }
  return nodes;
}

// Evaluates one node, and returns what that would cost.
Cost run(const array& node) {
  Cost cost = cost_of(node);
  const void* source = may_be_view(node.primitive().name()) ? node.inputs()[0].buffer().ptr() : nullptr;
  if (auto* fused = dynamic_cast<Fused*>(&node.primitive())) {
    Pause pause;
    for (const array& value : fused->expand(node.inputs())) {
      fused->values.push_back(contiguous(value));
    }
    evaluate_uncounted(fused->values);
  }
  evaluate_uncounted({node});
  return source && node.buffer().ptr() == source ? no_cost : cost;
}

// Metal's command encoder (device.cpp): a dispatch waits at a barrier if it reads what was written
// since the last one.
class Encoder {
 public:
  std::string line;

  // `written` is the number of barriers before its last input was written. Returns that of its output.
  int dispatch(const std::string& name, int written) {
    if (written == barriers_) {
      barriers_++;
      line += "| ";
    }
    line += name + " ";
    return barriers_;
  }

 private:
  int barriers_ = 0;
};

void evaluate(Arrays outputs) {
  constexpr int long_ago = -1;
  Encoder encoder;
  std::unordered_map<uintptr_t, int> written;
  for (std::deque<array> nodes = schedule(outputs); !nodes.empty();) {
    array node = std::move(nodes.back());
    nodes.pop_back();
    std::string name = node.primitive().name();
    name = name.starts_with("Compiled") ? "Compiled" : name;
    std::vector<int> inputs_written;
    int ready = long_ago;
    for (const array& input : node.inputs()) {
      auto found = written.find(input.id());
      inputs_written.push_back(found == written.end() ? long_ago : found->second);
      ready = std::max(ready, inputs_written.back());
    }
    Arrays results = node.outputs();
    Cost cost = run(node);

    for (size_t input : cost.copied) {
      ready = encoder.dispatch("copy>" + name, inputs_written[input]);
    }
    for (int index = 0; index < cost.dispatches; index++) {
      ready = encoder.dispatch(name, index < cost.depth ? ready : long_ago);
    }
    for (const array& result : results) {
      written[result.id()] = ready;
    }
  }
  evaluate_uncounted(std::move(outputs));
  if (lines) {
    *lines += encoder.line + "\n";
  } else {
    std::ofstream(std::getenv("DISPATCH_LOG"), std::ios::app) << encoder.line + "\n";
  }
}

std::optional<array> optional_at(const Arrays& inputs, bool is_given, size_t index) {
  return is_given ? std::optional(inputs[index]) : std::nullopt;
}

} // namespace
} // namespace dispatches

extern "C" void mlxcel_dispatches_start() noexcept {
  // Work that is still running holds buffers, which would look like reasons to copy.
  mlx::core::synchronize();
  dispatches::lines = "";
}

// Returns this thread's lines since it started to count. They are valid until its next call.
extern "C" const char* mlxcel_dispatches_stop() noexcept {
  thread_local std::string taken;
  taken = std::exchange(dispatches::lines, std::nullopt).value_or("");
  return taken.c_str();
}

namespace mlx::core {

using namespace dispatches;

void eval(Arrays outputs) {
  static auto own = original<void (*)(Arrays)>(&eval);
  (is_counting() ? evaluate : own)(std::move(outputs));
}

void async_eval(Arrays outputs) {
  static auto own = original<void (*)(Arrays)>(&async_eval);
  (is_counting() ? evaluate : own)(std::move(outputs));
}

namespace fast {

using Maybe = std::optional<array>;

array rms_norm(const array& x, const Maybe& weight, float epsilon, StreamOrDevice stream) {
  static auto own = original(&rms_norm);
  if (!is_counting()) {
    return own(x, weight, epsilon, stream);
  }
  Dtype dtype = weight ? result_type(x, *weight) : x.dtype();
  Arrays inputs{astype(x, dtype)};
  if (weight) {
    inputs.push_back(astype(*weight, dtype));
  }
  auto expand = [=](const Arrays& in) {
    return Arrays{own(in[0], optional_at(in, in.size() > 1, 1), epsilon, {})};
  };
  return array(x.shape(), dtype, std::make_shared<Fused>("RMSNorm", expand), inputs);
}

array layer_norm(
    const array& x, const Maybe& weight, const Maybe& bias, float epsilon, StreamOrDevice stream) {
  static auto own = original(&layer_norm);
  if (!is_counting()) {
    return own(x, weight, bias, epsilon, stream);
  }
  Dtype dtype = result_type(x, weight.value_or(x), bias.value_or(x));
  Arrays inputs{astype(x, dtype)};
  for (const Maybe& operand : {weight, bias}) {
    if (operand) {
      inputs.push_back(astype(*operand, dtype));
    }
  }
  auto expand = [=, has_weight = weight.has_value(), has_bias = bias.has_value()](const Arrays& in) {
    Maybe last = optional_at(in, has_bias, in.size() - 1);
    return Arrays{own(in[0], optional_at(in, has_weight, 1), last, epsilon, {})};
  };
  return array(x.shape(), dtype, std::make_shared<Fused>("LayerNorm", expand), inputs);
}

template <class Offset>
using Rope = array (*)(
    const array&, int, bool, std::optional<float>, float, Offset, const Maybe&, StreamOrDevice);

array rope(
    const array& x, int rotated, bool is_interleaved, std::optional<float> base, float scale,
    const array& offset, const Maybe& periods, StreamOrDevice stream) {
  static auto own = original<Rope<const array&>>(&rope);
  if (!is_counting()) {
    return own(x, rotated, is_interleaved, base, scale, offset, periods, stream);
  }
  Arrays inputs{x, offset};
  if (periods) {
    inputs.push_back(astype(*periods, float32));
  }
  auto fused = std::make_shared<Fused>("RoPE", [=](const Arrays& in) {
    Maybe last = optional_at(in, in.size() > 2, 2);
    return Arrays{own(in[0], rotated, is_interleaved, base, scale, in[1], last, {})};
  });
  fused->rotated = rotated;
  return array(x.shape(), x.dtype(), fused, inputs);
}

array rope(
    const array& x, int rotated, bool is_interleaved, std::optional<float> base, float scale,
    int offset, const Maybe& periods, StreamOrDevice stream) {
  return rope(x, rotated, is_interleaved, base, scale, array(offset, int32), periods, stream);
}

array scaled_dot_product_attention(
    const array& queries, const array& keys, const array& values, float scale, int window,
    const std::string& mode, Maybe mask, const Maybe& sinks, bool is_forced, StreamOrDevice stream) {
  static auto own = original(&scaled_dot_product_attention);
  bool has_mask = mask.has_value(), has_sinks = sinks.has_value();
  if (!is_counting() || !fuses_attention(queries, keys, values, has_mask, is_forced)) {
    return own(queries, keys, values, scale, window, mode, mask, sinks, is_forced, stream);
  }
  Arrays inputs{queries, keys, values};
  Shape shape = queries.shape();
  if (mask) {
    inputs.push_back(broadcast_to(*mask, {shape[0], shape[1], shape[2], keys.shape(2)}));
  }
  if (sinks) {
    inputs.push_back(astype(*sinks, queries.dtype()));
  }
  auto fused = std::make_shared<Fused>("ScaledDotProductAttention", [=](const Arrays& in) {
    Maybe fourth = optional_at(in, has_mask, 3), last = optional_at(in, has_sinks, in.size() - 1);
    return Arrays{own(in[0], in[1], in[2], scale, window, mode, fourth, last, false, {})};
  });
  fused->has_mask = has_mask;
  shape.back() = values.shape(3);
  return array(shape, queries.dtype(), fused, inputs);
}

Arrays gated_delta_update(
    const array& queries, const array& keys, const array& values, const array& decay,
    const array& beta, const Maybe& state, const Maybe& mask, StreamOrDevice stream) {
  static auto own = original(&gated_delta_update);
  if (!is_counting() || mask || !state || keys.shape(3) != 128 || values.shape(3) != 128) {
    return own(queries, keys, values, decay, beta, state, mask, stream);
  }
  auto fused = std::make_shared<Fused>("GatedDeltaUpdate", [](const Arrays& in) {
    Arrays results = own(in[0], in[1], in[2], in[3], in[4], in[5], {}, {});
    return Arrays{astype(results[0], in[0].dtype()), astype(results[1], float32)};
  });
  Arrays inputs{queries, keys, values, astype(decay, float32), astype(beta, float32), *state};
  return array::make_arrays(
      {values.shape(), state->shape()}, {queries.dtype(), float32}, fused, inputs);
}

} // namespace fast
} // namespace mlx::core
