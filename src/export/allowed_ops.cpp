// Which ops a file may call: those of torch's libraries that only compute, and the custom ops that
// the loading process has chosen to register. An op can reach outside the process only by a name or
// a handle, so a handle is never allowed, and one of torch's ops may take a string only if it is
// listed here.

#include "export/allowed_ops.h"

#include <algorithm>
#include <array>

#include "ir/opaque.h"
#include "support/check.h"

namespace stoker::exporting {
namespace {

using Names = std::span<const std::string_view>;

constexpr auto kComputingLibraries = std::to_array<std::string_view>(
    {"aten", "prims", "stoker", "mkl", "mkldnn", "onednn", "quantization", "quantized",
     "_quantized", "rngprims", "sparse"});

/// The rest of what torch registers, whose ops would otherwise pass for custom ones.
constexpr auto kOtherLibrariesOfTorch = std::to_array<std::string_view>(
    {"c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "symm_mem", "fsdp",
     "debugprims", "debug_mode_ops", "profiler", "export", "inductor", "inductor_prims",
     "mkldnn_prepacked", "prim", "static_runtime"});

// clang-format off
/// Their strings choose a variant of the computation, or word a message. An in-place form counts.
constexpr auto kOpsWithStrings = std::to_array<std::string_view>({
    "aten::_assert_async", "aten::_assert_scalar", "aten::_functional_assert_async",
    "aten::_functional_assert_scalar", "aten::_linalg_check_errors", "aten::_print",
    "aten::div", "aten::divide", "aten::gelu", "aten::gelu_backward", "aten::searchsorted",
    "aten::index_reduce", "aten::scatter", "aten::scatter_reduce", "aten::segment_reduce",
    "aten::_segment_reduce_backward", "aten::quantile", "aten::nanquantile",
    "aten::_linalg_eigh", "aten::_linalg_svd", "aten::linalg_cond", "aten::linalg_eigh",
    "aten::linalg_eigvalsh", "aten::linalg_lstsq", "aten::linalg_matrix_norm", "aten::linalg_norm",
    "aten::linalg_qr", "aten::linalg_svd", "aten::linalg_svdvals",
    "mkldnn::_convolution_pointwise", "mkldnn::_convolution_transpose_pointwise",
    "mkldnn::_linear_pointwise", "onednn::qconv_pointwise", "onednn::qconv1d_pointwise",
    "onednn::qconv2d_pointwise", "onednn::qconv3d_pointwise", "onednn::qlinear_pointwise"});
// clang-format on

bool is_among(Names names, std::string_view name) { return std::ranges::count(names, name) > 0; }

/// Strings in a list do not count: they are the names of modes. See `ir::CallSpec::arguments`.
bool takes_a_string(const ir::CallSpec& spec) {
  return std::ranges::any_of(spec.arguments, [](const ir::Argument& argument) {
    return std::holds_alternative<std::string>(argument.value);
  });
}

std::string obstacle_in(const ir::CallSpec& spec) {
  if (ir::has_opaque(spec.arguments)) {
    return concat(spec.name, " takes an object of this process, such as a process group");
  }
  const std::string_view name = spec.name;
  const std::string_view library = name.substr(0, name.find("::"));
  const bool is_allowed =
      is_among(kComputingLibraries, library)
          ? !takes_a_string(spec) ||
                is_among(kOpsWithStrings, name.substr(0, name.find_last_not_of('_') + 1))
          : !is_among(kOtherLibrariesOfTorch, library);
  return is_allowed ? ""
                    : concat(name,
                             " is not among the ops that a file may call, which reach no other "
                             "files or processes");
}

}  // namespace

std::string obstacle_to_export(const ir::Graph& graph) {
  for (const ir::Node& node : graph.nodes()) {
    if (node.op == ir::Op::Group) {
      return "it has a group, which only a backend makes";
    }
    if (node.op == ir::Op::Call) {
      if (std::string obstacle = obstacle_in(node.call()); !obstacle.empty()) {
        return obstacle;
      }
    }
  }
  return {};
}

}  // namespace stoker::exporting
