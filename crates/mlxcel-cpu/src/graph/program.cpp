// Finds memory for a program's operands, and runs it.

#include "program.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <stdexcept>
#include <string>

#include "mlx/backend/cpu/encoder.h"

namespace mlxcel {
namespace {

// The programs that this thread has queued. It frees them itself, since memory that another thread
// frees takes the allocator's slow path, and a program has hundreds of small blocks.
thread_local std::deque<std::shared_ptr<Program>> queued;

mx::allocator::Data allocate(size_t bytes, const char* purpose) {
  auto data = mx::allocator::malloc(bytes);
  // Unlike Metal's, this allocator does not throw.
  if (!data.buffer().ptr()) {
    throw std::runtime_error(
        "out of memory: " + std::string(purpose) + " needs " + std::to_string(bytes) + " bytes");
  }
  return data;
}

// Whether nothing else can read `input` any more. Each of a primitive's `outputs` lists it.
bool may_overwrite(const mx::array& input, size_t outputs) {
  auto& data = input.data_shared_ptr();
  return handles(input) == outputs && data.use_count() == 1 && data->is_owned() &&
      input.flags().row_contiguous;
}

} // namespace

Buffer describe(const mx::array& array) {
  Buffer buffer{nullptr, array.ndim(), {}, {}, uint32_t(array.dtype().val()), array.dtype().size()};
  std::ranges::copy(array.shape(), buffer.shape);
  std::ranges::copy(array.strides(), buffer.strides);
  return buffer;
}

void start(
    std::shared_ptr<Program> program,
    std::shared_ptr<Scratch> scratch,
    const std::vector<mx::array>& inputs,
    std::vector<mx::array>& outputs,
    mx::Stream stream) {
  const Place* places = program->places.data();
  for (auto& call : program->calls) {
    for (size_t i = 0; i < call.outputs; i++) {
      if (places[call.inputs + i].kind != Place::Output) {
        continue;
      }
      auto& output = outputs[places[call.inputs + i].index];
      bool is_new_version = i < call.overwritten && places[i].kind == Place::Input;
      if (is_new_version && may_overwrite(inputs[places[i].index], outputs.size())) {
        output.copy_shared_buffer(inputs[places[i].index]);
      } else {
        output.set_data(allocate(output.nbytes(), call.name));
      }
    }
    places += call.inputs + call.outputs;
  }

  uintptr_t first_line = 0;
  if (scratch && scratch->bytes > 0) {
    if (!scratch->data) {
      scratch->data.emplace(allocate(scratch->bytes + CACHE_LINE, "a forward pass"));
    }
    first_line = (uintptr_t(scratch->data->buffer().raw_ptr()) + CACHE_LINE - 1) & -CACHE_LINE;
  }
  for (size_t i = 0; i < program->places.size(); i++) {
    auto [kind, index] = program->places[i];
    auto& buffer = program->buffers[i];
    if (kind == Place::InScratch) {
      buffer.data = reinterpret_cast<const void*>(first_line + index);
    } else {
      const mx::array& array = kind == Place::Input ? inputs[index] : outputs[index];
      buffer = describe(array);
      buffer.data = array.data<char>();
    }
  }

  // MLX keeps the inputs and outputs alive until the stream has run this task.
  mx::cpu::get_command_encoder(stream).dispatch([program, scratch] {
    const Buffer* buffers = program->buffers.data();
    for (auto& call : program->calls) {
      call.run(call.closure.get(), buffers, call.inputs, call.outputs);
      buffers += call.inputs + call.outputs;
    }
  });
  while (!queued.empty() && queued.front().use_count() == 1) {
    std::atomic_thread_fence(std::memory_order_acquire);
    queued.pop_front();
  }
  queued.push_back(std::move(program));
}

void Kernel::eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) {
  auto program = std::make_shared<Program>();
  program->calls.push_back(call);
  program->places.reserve(inputs.size() + outputs.size());
  for (size_t i = 0; i < inputs.size(); i++) {
    program->places.push_back({Place::Input, i});
  }
  for (size_t i = 0; i < outputs.size(); i++) {
    program->places.push_back({Place::Output, i});
  }
  program->buffers.resize(program->places.size());
  start(std::move(program), nullptr, inputs, outputs, stream());
}

} // namespace mlxcel
