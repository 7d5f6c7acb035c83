// Replaces each run of kernels in a graph by one node, which runs them as one program.
//
// MLX spends some microseconds on every node that it evaluates, and a small model's kernels take no
// longer. Within a program, a value that only its own kernels read lies in scratch memory that is
// reused, and so stays in the processor's cache.

#include <algorithm>
#include <span>
#include <typeinfo>
#include <unordered_set>

#include "mlx/c/private/array.h"
#include "program.h"

namespace mlxcel {
namespace {

// The most values that one program computes. Each output of a node lists all the other outputs and
// all the inputs, so the cost of a node grows with the square of its size.
constexpr size_t MOST_VALUES = 64;

class Merged final : public CpuPrimitive {
 public:
  Merged(mx::Stream stream, std::shared_ptr<Program> program, std::shared_ptr<Scratch> scratch)
      : CpuPrimitive(stream), program_(std::move(program)), scratch_(std::move(scratch)) {}

  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    start(program_, scratch_, inputs, outputs, stream());
  }

  const char* name() const override {
    return "Kernels";
  }

 private:
  std::shared_ptr<Program> program_;
  std::shared_ptr<Scratch> scratch_;
};

// The outputs of one node.
using Node = std::vector<mx::array>;

bool is_pending(const mx::array& array) {
  return array.status() == mx::array::Status::unscheduled && array.has_primitive();
}

const Kernel* kernel_of(const Node& node) {
  auto& primitive = node[0].primitive();
  bool is_kernel = typeid(primitive) == typeid(Kernel) && !node[0].is_tracer();
  // Programs share their scratch memory, so they must all run on one stream.
  is_kernel = is_kernel && primitive.stream() == mx::default_stream(mx::Device::cpu);
  return is_kernel ? static_cast<const Kernel*>(&primitive) : nullptr;
}

// The nodes that `outputs` still need, each after its inputs.
std::vector<Node> pending_nodes(std::span<const mlx_array> outputs) {
  std::vector<Node> nodes;
  std::unordered_set<uintptr_t> seen;
  std::vector<std::pair<const mx::array*, size_t>> path;
  auto visit = [&](const mx::array& array) {
    // Any output of a node leads to its first.
    auto& first = array.sibling_position() == 0 ? array : array.siblings()[0];
    if (is_pending(array) && seen.insert(first.id()).second) {
      path.emplace_back(&array, 0);
    }
  };
  for (auto output : outputs) {
    visit(mlx_array_get_(output));
    while (!path.empty()) {
      auto& [array, next] = path.back();
      if (next < array->inputs().size()) {
        visit(array->inputs()[next++]);
      } else {
        nodes.push_back(array->outputs());
        path.pop_back();
      }
    }
  }
  return nodes;
}

// An output of a kernel in the run.
struct Value {
  mx::array* array;
  // The handles on it that belong to the run.
  size_t own_handles;
  size_t last_reader;
  Place place;
};

Value* find(std::vector<Value>& values, const mx::array& array) {
  if (!is_pending(array)) {
    return nullptr;
  }
  // Most values are read soon after they are made.
  auto is_it = [&](const Value& value) { return value.array->id() == array.id(); };
  auto found = std::find_if(values.rbegin(), values.rend(), is_it);
  return found == values.rend() ? nullptr : &*found;
}

std::vector<Value> values_of(std::span<Node> run) {
  std::vector<Value> values;
  for (size_t at = 0; at < run.size(); at++) {
    for (auto& input : run[at][0].inputs()) {
      if (auto value = find(values, input)) {
        // Each output of the reader lists it.
        value->own_handles += run[at].size();
        value->last_reader = at;
      }
    }
    for (auto& output : run[at]) {
      // The node holds it, and so does each of its siblings.
      values.push_back({&output, run[at].size(), at, {}});
    }
  }
  return values;
}

// Divides scratch memory into parts, each of which later values of the same size use again.
class ScratchPlan {
 public:
  size_t take(size_t bytes, size_t writer, size_t last_reader) {
    bytes = (bytes + CACHE_LINE - 1) & -CACHE_LINE;
    for (auto& part : parts_) {
      if (part.bytes == bytes && part.last_reader < writer) {
        part.last_reader = last_reader;
        return part.start;
      }
    }
    parts_.push_back({size_, bytes, last_reader});
    return std::exchange(size_, size_ + bytes);
  }

  size_t size() const {
    return size_;
  }

 private:
  struct Part {
    size_t start, bytes, last_reader;
  };
  std::vector<Part> parts_;
  size_t size_ = 0;
};

void merge(std::span<Node> run, const std::shared_ptr<Scratch>& scratch) {
  auto values = values_of(run);
  auto program = std::make_shared<Program>();
  program->calls.reserve(run.size());
  program->places.reserve(4 * values.size());
  program->buffers.reserve(4 * values.size());
  std::vector<mx::array> inputs, outputs;
  ScratchPlan plan;
  auto add = [&](Place place, const mx::array& array) {
    program->places.push_back(place);
    program->buffers.push_back(place.kind == Place::InScratch ? describe(array) : Buffer{});
  };

  auto made = values.begin();
  for (size_t at = 0; at < run.size(); at++) {
    auto& call = program->calls.emplace_back(kernel_of(run[at])->call);
    for (auto& input : run[at][0].inputs()) {
      if (auto value = find(values, input)) {
        add(value->place, input);
      } else {
        add({Place::Input, inputs.size()}, input);
        inputs.push_back(input);
      }
    }
    for (size_t i = 0; i < call.outputs; i++, made++) {
      auto& array = *made->array;
      if (i < call.overwritten || handles(array) > made->own_handles) {
        made->place = {Place::Output, outputs.size()};
        outputs.push_back(array);
      } else {
        made->place = {Place::InScratch, plan.take(array.nbytes(), at, made->last_reader)};
      }
      add(made->place, array);
    }
  }
  scratch->bytes = std::max(scratch->bytes, plan.size());

  // Others hold the outputs, so those very arrays get the new primitive.
  auto stream = run[0][0].primitive().stream();
  auto merged = std::make_shared<Merged>(stream, std::move(program), scratch);
  for (auto& node : run) {
    node[0].detach();
  }
  for (size_t i = 0; i < outputs.size(); i++) {
    auto siblings = outputs;
    siblings.erase(siblings.begin() + i);
    outputs[i].primitive_ptr() = merged;
    outputs[i].inputs() = inputs;
    outputs[i].set_siblings(std::move(siblings), i);
  }
}

// Whether `node` would write over a value that `run` makes. Only an input of a program can be
// overwritten, so within one this would be a copy.
bool overwrites(const Node& node, std::span<Node> run) {
  auto targets = std::span(node[0].inputs()).first(kernel_of(node)->call.overwritten);
  return std::ranges::any_of(targets, [&](const mx::array& target) {
    auto makes_it = [&](const Node& other) { return other[0].primitive_id() == target.primitive_id(); };
    return is_pending(target) && std::ranges::any_of(run, makes_it);
  });
}

} // namespace
} // namespace mlxcel

// Returns how many nodes are left to evaluate. Neighbours in an order of evaluation can be merged
// without making a circle.
extern "C" size_t mlxcel_merge(const mlx_array* outputs, size_t count) noexcept {
  using namespace mlxcel;
  auto nodes = pending_nodes({outputs, count});
  auto scratch = std::make_shared<Scratch>();
  size_t left = 0;
  for (std::span<Node> rest = nodes; !rest.empty(); left++) {
    size_t length = 0;
    for (size_t values = 0; length < rest.size() && values < MOST_VALUES; length++) {
      if (!kernel_of(rest[length]) || overwrites(rest[length], rest.first(length))) {
        break;
      }
      values += rest[length].size();
    }
    if (length > 1) {
      merge(rest.first(length), scratch);
    }
    rest = rest.subspan(std::max<size_t>(length, 1));
  }
  return left;
}
