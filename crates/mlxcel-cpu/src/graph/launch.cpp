// Adds a kernel to MLX's lazy graph.

#include <string_view>

#include "mlx/c/private/array.h"
#include "mlx/c/private/enums.h"
#include "program.h"

using namespace mlxcel;

// Mirrors `Output` in mod.rs.
struct Output {
  const int* dims;
  size_t rank;
  mlx_dtype dtype;
};

// Owns `closure` even when it fails.
extern "C" bool mlxcel_launch(
    const char* name,
    Run run,
    void* closure,
    void (*drop)(void*),
    const mlx_array* inputs,
    size_t input_count,
    const Output* wanted,
    mlx_array* outputs,
    size_t output_count,
    size_t overwritten) noexcept {
  try {
    auto kernel = std::make_shared<Kernel>(Call{
        name, run, std::shared_ptr<void>(closure, drop), input_count, output_count, overwritten});
    std::vector<mx::array> operands;
    operands.reserve(input_count);
    for (size_t i = 0; i < input_count; i++) {
      operands.push_back(mlx_array_get_(inputs[i]));
    }
    auto shape = [&](size_t i) { return mx::Shape(wanted[i].dims, wanted[i].dims + wanted[i].rank); };
    auto dtype = [&](size_t i) { return mlx_dtype_to_cpp(wanted[i].dtype); };
    if (output_count == 1) {
      // `make_arrays` takes several allocations more.
      outputs[0] = mlx_array_new_(mx::array(shape(0), dtype(0), kernel, std::move(operands)));
      return true;
    }
    std::vector<mx::Shape> shapes;
    std::vector<mx::Dtype> dtypes;
    shapes.reserve(output_count);
    for (size_t i = 0; i < output_count; i++) {
      shapes.push_back(shape(i));
      dtypes.push_back(dtype(i));
    }
    auto results = mx::array::make_arrays(std::move(shapes), dtypes, kernel, operands);
    for (size_t i = 0; i < output_count; i++) {
      outputs[i] = mlx_array_new_(std::move(results[i]));
    }
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

// Part `index` of a concatenation that has not been evaluated. False if there is no such part.
extern "C" bool mlxcel_joined_part(mlx_array whole, size_t index, mlx_array* part) noexcept {
  auto& array = mlx_array_get_(whole);
  bool is_there = array.status() == mx::array::Status::unscheduled && array.has_primitive() &&
      std::string_view(array.primitive().name()) == "Concatenate" && index < array.inputs().size();
  if (is_there) {
    *part = mlx_array_new_(array.inputs()[index]);
  }
  return is_there;
}
