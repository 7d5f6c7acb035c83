// Rust kernels as MLX primitives. A primitive runs a program, which is one kernel or many.

#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "mlx/primitives.h"

namespace mlxcel {

namespace mx = mlx::core;

constexpr size_t MAX_RANK = 6;
constexpr size_t CACHE_LINE = 64;

// Mirrors `Buffer` in buffer.rs.
struct Buffer {
  const void* data;
  size_t rank;
  size_t shape[MAX_RANK];
  int64_t strides[MAX_RANK];
  uint32_t dtype;
  uint32_t item_size;
};

Buffer describe(const mx::array& array);

using Run = void (*)(const void* closure, const Buffer* buffers, size_t inputs, size_t outputs);

// One kernel with its parameters.
struct Call {
  const char* name;
  Run run;
  std::shared_ptr<void> closure;
  size_t inputs;
  size_t outputs;
  // How many of the first outputs may take the memory of the input with the same index.
  size_t overwritten;
};

// Where an operand of a call lies.
struct Place {
  enum Kind { Input, Output, InScratch } kind;
  // Among the primitive's inputs or its outputs, or in bytes from the start of the scratch memory.
  size_t index;
};

struct Program {
  std::vector<Call> calls;
  // For each call in turn, its inputs and then its outputs.
  std::vector<Place> places;
  // One for each place. Until the program starts, only the shapes of scratch operands are set.
  std::vector<Buffer> buffers;
};

// Memory for values that never leave their program. Programs run one after another, so all those of
// a graph share it. It is allocated when the first of them starts.
struct Scratch {
  size_t bytes = 0;
  std::optional<mx::allocator::Data> data;
};

// Gives the outputs their memory, and queues the program on the stream's thread.
void start(
    std::shared_ptr<Program> program,
    std::shared_ptr<Scratch> scratch,
    const std::vector<mx::array>& inputs,
    std::vector<mx::array>& outputs,
    mx::Stream stream);

// How many copies of this handle exist, itself included. MLX tells only whether that is 1.
inline size_t handles(const mx::array& array) {
  static_assert(sizeof(mx::array) == sizeof(std::shared_ptr<void>));
  return reinterpret_cast<const std::shared_ptr<void>&>(array).use_count();
}

class CpuPrimitive : public mx::Primitive {
 public:
  using Primitive::Primitive;

  void eval_gpu(const std::vector<mx::array>&, std::vector<mx::array>&) override {
    throw std::logic_error("a CPU kernel was scheduled on a GPU");
  }
};

// The node of one kernel.
class Kernel final : public CpuPrimitive {
 public:
  explicit Kernel(Call call)
      : CpuPrimitive(mx::default_stream(mx::Device::cpu)), call(std::move(call)) {}

  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override;

  const char* name() const override {
    return call.name;
  }

  const Call call;
};

} // namespace mlxcel
