// What Metal dispatches for one node. Each rule names its file in MLX's mlx/backend/metal.

#pragma once

#include <bit>
#include <set>
#include <string>

#include "fused.h"

namespace dispatches {

struct Cost {
  // The inputs that are copied first, with a dispatch each.
  std::vector<size_t> copied;
  // The node's own dispatches, and the longest run of them in which each waits for the last.
  int dispatches = 1;
  int depth = 1;
};

inline const Cost no_cost{{}, 0, 0};

inline bool is_view(const std::string& name) {
  static const std::set<std::string> names{
      "AsStrided", "Broadcast", "BroadcastAxes", "Copy", "Depends", "ExpandDims", "Load", "Slice",
      "Split", "Squeeze", "StopGradient", "Transpose"};
  return names.contains(name);
}

// These copy on Metal just where they do on the CPU, so their result tells.
inline bool may_be_view(const std::string& name) {
  static const std::set<std::string> names{"Contiguous", "Flatten", "Reshape", "Unflatten", "View"};
  return names.contains(name);
}

// copy.cpp: an operation that writes into its input takes the buffer if nothing else holds it.
inline bool can_write_in_place(const array& x) {
  return is_row_major(x) && x.is_donatable();
}

// quantized.cpp
inline bool is_row_major_matrix(const array& x) {
  return is_row_major(x) || (x.ndim() > 1 && x.strides(-1) == 1 && x.strides(-2) == x.shape(-1));
}

// matmul.cpp
inline bool is_matrix_operand(const array& x, bool is_vector) {
  return (x.strides(-1) == 1 && (!is_vector || x.strides(-2) == x.shape(-1))) ||
      (x.strides(-2) == 1 && (!is_vector || x.strides(-1) == x.shape(-2)));
}

// rope.cpp, for `[B, H, L, D]`.
inline bool rotates_directly(const array& x, int rotated) {
  if (rotated < x.shape(-1)) {
    return can_write_in_place(x);
  }
  if (is_row_major(x) || x.ndim() == 3 || x.shape(0) == 1) {
    return true;
  }
  int64_t width = x.shape(3), row = x.shape(1) * width;
  return x.strides(0) == x.shape(2) * row && x.strides(1) == width && x.strides(2) == row;
}

// scaled_dot_product_attention.cpp
inline bool attends_directly(const Arrays& inputs, size_t index, bool has_mask) {
  const array &x = inputs[index], &queries = inputs[0];
  bool is_sinks = index > (has_mask ? 3 : 2);
  if (queries.shape(2) > vector_queries || is_sinks) {
    return x.strides(-1) == 1;
  }
  bool has_one_outer_axis = x.shape(0) == 1 || x.shape(1) == 1;
  if (index == 0) {
    int outer = x.shape(0) == 1;
    return is_row_major(x) ||
        (has_one_outer_axis && x.strides(3) == 1 && x.strides(outer) == x.shape(3) &&
         x.strides(2) == x.shape(3) * x.shape(outer));
  }
  bool merges_outer_axes = has_one_outer_axis || x.strides(0) == x.strides(1) * x.shape(1);
  return index == 3 ? is_row_major(x) || merges_outer_axes : x.strides(3) == 1 && merges_outer_axes;
}

// Whether Metal takes an input of `node` with the strides that it has.
inline bool takes_directly(const array& node, const std::string& name, size_t index) {
  const Arrays& inputs = node.inputs();
  const array& x = inputs[index];
  auto* fused = dynamic_cast<const Fused*>(&node.primitive());
  if (name == "QuantizedMatmul" || name == "GatherQMM") {
    bool is_indices = name == "GatherQMM" && index + 2 >= inputs.size();
    return is_indices || is_row_major_matrix(x);
  }
  if (name == "Matmul" || name == "AddMM" || name == "GatherMM") {
    return index > 1 || is_matrix_operand(x, x.shape(index == 0 ? -2 : -1) == 1);
  }
  // conv.cpp, and the gated delta rule.
  if (name == "Convolution" || name == "GatedDeltaUpdate") {
    return is_row_major(x);
  }
  if (name == "ScaledDotProductAttention") {
    return attends_directly(inputs, index, fused->has_mask);
  }
  if (index > 0) {
    return true;
  }
  // indexing.cpp
  if (name.ends_with("SliceUpdate") || name.starts_with("Scatter")) {
    return can_write_in_place(x);
  }
  if (name == "RMSNorm" || name == "LayerNorm") {
    return has_dense_rows(x);
  }
  // softmax.cpp and logsumexp.cpp
  if (name == "Softmax" || name == "LogSumExp") {
    return x.flags().contiguous && x.strides(-1) == 1;
  }
  // scan.cpp
  if (name.starts_with("Cum")) {
    return x.flags().contiguous;
  }
  return name != "RoPE" || rotates_directly(x, fused->rotated);
}

// The cost of `node`, whose inputs have been evaluated.
inline Cost cost_of(const array& node) {
  std::string name = node.primitive().name();
  const Arrays& inputs = node.inputs();
  if (is_view(name) || node.size() == 0) {
    return no_cost;
  }
  Cost cost;
  for (size_t index = 0; index < inputs.size(); index++) {
    if (!takes_directly(node, name, index)) {
      cost.copied.push_back(index);
    }
  }
  // slicing.cpp: the parts are copied side by side.
  if (name == "Concatenate") {
    cost.dispatches = inputs.size();
  }
  // sort.cpp: blocks are sorted, merged in rounds of two dispatches, and copied out.
  if (name.ends_with("Sort") || name.ends_with("Partition")) {
    if (unsigned blocks = (node.shape(-1) + 2047) / 2048; blocks > 1) {
      cost.dispatches = cost.depth = 2 + 2 * std::bit_width(blocks - 1);
    }
  }
  // Padding fills before it copies, and the larger GPUs attend to a long context in two passes.
  bool is_long_attention = name == "ScaledDotProductAttention" &&
      node.shape(2) <= vector_queries && inputs[1].shape(2) >= 1024;
  if (name == "Pad" || is_long_attention) {
    cost.dispatches = cost.depth = 2;
  }
  return cost;
}

} // namespace dispatches
