// An MLX primitive that runs a Rust closure, so that kernels are nodes of the lazy graph.

#include <algorithm>
#include <stdexcept>
#include <string>

#include "mlx/backend/cpu/encoder.h"
#include "mlx/c/private/array.h"
#include "mlx/primitives.h"

namespace mx = mlx::core;

namespace {

constexpr size_t MAX_RANK = 6;

// Mirrors `Buffer` in buffer.rs.
struct Buffer {
  const void* data;
  size_t rank;
  size_t shape[MAX_RANK];
  int64_t strides[MAX_RANK];
  uint32_t dtype;
  uint32_t item_size;
};

using Run = void (*)(const void* closure, const Buffer* buffers, size_t inputs, size_t outputs);

Buffer describe(const mx::array& array) {
  Buffer buffer{
      array.data<char>(), array.ndim(), {}, {}, uint32_t(array.dtype().val()), array.dtype().size()};
  std::ranges::copy(array.shape(), buffer.shape);
  std::ranges::copy(array.strides(), buffer.strides);
  return buffer;
}

class Kernel : public mx::Primitive {
 public:
  Kernel(const char* name, Run run, std::shared_ptr<void> closure)
      : Primitive(mx::default_stream(mx::Device::cpu)), name_(name), run_(run), closure_(closure) {}

  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    std::vector<Buffer> buffers;
    buffers.reserve(inputs.size() + outputs.size());
    for (auto& input : inputs) {
      buffers.push_back(describe(input));
    }
    for (auto& output : outputs) {
      auto data = mx::allocator::malloc(output.nbytes());
      // Unlike Metal's, this allocator does not throw.
      if (!data.buffer().ptr()) {
        throw std::runtime_error(
            "out of memory: " + std::string(name_) + " needs " + std::to_string(output.nbytes()) +
            " bytes");
      }
      output.set_data(std::move(data));
      buffers.push_back(describe(output));
    }
    // MLX keeps the buffers alive until the stream has run this task.
    mx::cpu::get_command_encoder(stream()).dispatch(
        [run = run_, closure = closure_, buffers = std::move(buffers), count = inputs.size()] {
          run(closure.get(), buffers.data(), count, buffers.size() - count);
        });
  }

  void eval_gpu(const std::vector<mx::array>&, std::vector<mx::array>&) override {
    throw std::logic_error("a CPU kernel was scheduled on a GPU");
  }

  const char* name() const override {
    return name_;
  }

 private:
  const char* name_;
  Run run_;
  std::shared_ptr<void> closure_;
};

} // namespace

struct OutputShape {
  const int* dims;
  size_t rank;
};

// Adds a node with float32 outputs to the graph. Owns `closure` even when it fails.
extern "C" bool mlxcel_launch(
    const char* name,
    Run run,
    void* closure,
    void (*drop)(void*),
    const mlx_array* inputs,
    size_t input_count,
    const OutputShape* shapes,
    mlx_array* outputs,
    size_t output_count) noexcept {
  try {
    auto kernel = std::make_shared<Kernel>(name, run, std::shared_ptr<void>(closure, drop));
    std::vector<mx::array> operands;
    for (size_t i = 0; i < input_count; i++) {
      operands.push_back(mlx_array_get_(inputs[i]));
    }
    std::vector<mx::Shape> dims;
    for (size_t i = 0; i < output_count; i++) {
      dims.emplace_back(shapes[i].dims, shapes[i].dims + shapes[i].rank);
    }
    std::vector<mx::Dtype> types(output_count, mx::float32);
    auto results = mx::array::make_arrays(std::move(dims), types, kernel, operands);
    for (size_t i = 0; i < output_count; i++) {
      outputs[i] = mlx_array_new_(std::move(results[i]));
    }
    return true;
  } catch (const std::exception&) {
    return false;
  }
}
