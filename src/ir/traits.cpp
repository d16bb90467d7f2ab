#include "ir/traits.h"

#include <algorithm>
#include <array>
#include <initializer_list>

#include "ir/arguments.h"

namespace stoker::ir {
namespace {

using enum Trait;

class TraitSet {
 public:
  constexpr TraitSet(std::initializer_list<Trait> traits) {
    for (const Trait trait : traits) {
      bits_ |= uint64_t{1} << static_cast<unsigned>(trait);
    }
  }

  constexpr bool contains(Trait trait) const { return (bits_ & TraitSet{trait}.bits_) != 0; }

 private:
  uint64_t bits_ = 0;
};

struct TraitRow {
  /// A name, in which one `*` may stand for any text.
  std::string_view ops;
  TraitSet traits;
  /// These are taken away from what other rows give.
  TraitSet without = {};
};

// An op has the traits of every row that matches it. Only `CannotFail` and the traits of
// composites, which are registered by `ops_with`, have rows that name an overload.
constexpr auto kTraitRows = std::to_array<TraitRow>({
    // Libraries.
    {"aten::*", {Aten, Builtin, InfersShapes, OnlyComputes}},
    // Once Python has loaded torch's decompositions, they work out shapes with these.
    {"prims::*", {Builtin, InfersShapes, OnlyComputes}},
    {"stoker::*", {Builtin, OnlyComputes}},
    // Its strings name one of ATen's functions, to which it passes none.
    {"stoker::on_sparse", {HarmlessStrings, SizesFromValues}},
    {"stoker::sparse_coo_like", {NeverExported}, {OnlyComputes}},
    {"profiler::*", {Builtin, Bookkeeping, NeverExported}},
    {"c10d::*", {Builtin, Collective, SideEffect, ReturnsWork, NeverExported}},
    {"_c10d_functional::*",
     {Builtin, Collective, SideEffect, ReturnsPendingTensors, NeverExported}},
    {"_c10d_functional_autograd::*", {Builtin, NeverExported}},
    {"mkl::*", {OnlyComputes}},
    {"mkldnn::*", {OnlyComputes}},
    {"onednn::*", {OnlyComputes}},
    {"quantization::*", {OnlyComputes}},
    {"quantized::*", {OnlyComputes}},
    {"_quantized::*", {OnlyComputes}},
    {"rngprims::*", {OnlyComputes}},
    {"sparse::*", {OnlyComputes}},
    {"debug_mode_ops::*", {NeverExported}},
    {"debugprims::*", {NeverExported}},
    {"_dtensor::*", {NeverExported}},
    {"export::*", {NeverExported}},
    {"fsdp::*", {NeverExported}},
    {"inductor::*", {NeverExported}},
    {"inductor_prims::*", {NeverExported}},
    {"mkldnn_prepacked::*", {NeverExported}},
    {"prim::*", {NeverExported}},
    {"static_runtime::*", {NeverExported}},
    {"symm_mem::*", {NeverExported}},

    // Families.
    {"aten::*_like", {IgnoresContents}},
    {"aten::new_*", {IgnoresContents}},
    {"aten::empty*", {Uninitialized}},
    {"aten::new_empty*", {Uninitialized}},
    {"*empty_strided", {TakesStrides}},
    {"aten::_foreach_*", {Foreach}},
    {"aten::_unique*", {SizesFromValues}},
    {"aten::unique*", {SizesFromValues}},
    {"c10d::*_", {WritesFirstArgument}},
    {.ops = "c10d::monitored_barrier_", .traits = {}, .without = {WritesFirstArgument}},

    // Single ops. `as_strided_copy`, `as_strided_scatter` and `_reshape_alias_copy` must be
    // recorded in parts: they address their operand's whole storage, of which a call sees only a
    // part.
    {"aten::_adaptive_avg_pool2d", {CannotFail}},
    {"aten::_adaptive_avg_pool2d_backward", {CannotFail}},
    {"aten::adaptive_max_pool2d", {CannotFail}},
    {"aten::addmm", {CannotFail}},
    {"aten::addmv", {CannotFail}},
    {"aten::allclose", {RecordedInParts}},
    {"aten::as_strided_copy", {RecordedInParts}},
    {"aten::as_strided_scatter", {RecordedInParts}},
    {"aten::_assert_async", {HarmlessStrings}},
    {"aten::_assert_scalar", {HarmlessStrings}},
    {"aten::_assert_tensor_metadata", {Bookkeeping}},
    {"aten::avg_pool2d", {CannotFail}},
    {"aten::avg_pool2d_backward", {CannotFail}},
    {"aten::baddbmm", {CannotFail}},
    {"aten::batch_norm_update_stats", {UpdatesRunningStats}},
    {"aten::bernoulli_.float", {CannotFail}},
    {"aten::bmm", {CannotFail}},
    {"aten::choose_qparams_optimized", {BypassesDispatcher}},
    {"aten::_chunk_cat", {RecordedInParts}},
    {"aten::convolution", {CannotFail, Convolution}},
    {"aten::convolution_backward", {CannotFail}},
    {"aten::cudnn_batch_norm", {UpdatesRunningStatsInTraining}},
    {"aten::_cudnn_rnn", {CannotFail, HidesDropoutState}},
    {"aten::_cudnn_rnn_backward", {CannotFail, WritesReserve}},
    {"aten::dense_dim", {Bookkeeping}},
    {"aten::detach", {MayExposeMemory}},
    {"aten::digamma", {CannotFail}},
    {"aten::dist", {RecordedInParts}},
    {"aten::div", {HarmlessStrings}},
    {"aten::divide", {HarmlessStrings}},
    {"aten::dot", {CannotFail}},
    {"aten::_efficientzerotensor", {MakesZeroTensor}},
    {"aten::empty", {HostMayFill}},
    {"aten::equal", {ComparesContents}},
    {"aten::erfc", {CannotFail}},
    {"aten::erfinv", {CannotFail}},
    {"aten::_euclidean_dist", {RecordedInParts}},
    {"aten::exponential_", {CannotFail}},
    {"aten::fbgemm_linear_fp16_weight", {BypassesDispatcher}},
    {"aten::fbgemm_linear_fp16_weight.out", {BypassesDispatcher}},
    {"aten::fbgemm_linear_fp16_weight_fp32_activation", {BypassesDispatcher}},
    {"aten::fbgemm_linear_fp16_weight_fp32_activation.out", {BypassesDispatcher}},
    {"aten::fbgemm_linear_int8_weight", {BypassesDispatcher}},
    {"aten::fbgemm_linear_int8_weight_fp32_activation", {BypassesDispatcher}},
    {"aten::fbgemm_linear_quantize_weight", {BypassesDispatcher}},
    {"aten::fbgemm_pack_gemm_matrix_fp16", {BypassesDispatcher}},
    {"aten::fbgemm_pack_quantized_matrix", {BypassesDispatcher}},
    {"aten::fbgemm_pack_quantized_matrix.KN", {BypassesDispatcher}},
    {"aten::_functional_assert_async", {HarmlessStrings}},
    {"aten::_functional_assert_scalar", {HarmlessStrings}},
    {"aten::gelu", {HarmlessStrings}},
    {"aten::gelu_backward", {HarmlessStrings}},
    {"aten::grid_sampler_2d", {CannotFail}},
    {"aten::grid_sampler_2d_backward", {CannotFail}},
    {"aten::_grid_sampler_2d_cpu_fallback_backward", {BypassesDispatcher}},
    {"aten::gru.data", {HostReadsArgument1}},
    {"aten::_has_same_storage_numel", {Bookkeeping}},
    {"aten::index_reduce", {HarmlessStrings}},
    {"aten::is_pinned", {Bookkeeping}},
    {"aten::is_same_size", {Bookkeeping}},
    {"aten::_lazy_clone", {CopiesLazily}},
    {"aten::lgamma", {CannotFail}},
    {"aten::lift_fresh", {LiftsLiteral}},
    {"aten::_linalg_check_errors", {HarmlessStrings}},
    {"aten::linalg_cond", {HarmlessStrings}},
    {"aten::_linalg_eigh", {HarmlessStrings}},
    {"aten::linalg_eigh", {HarmlessStrings}},
    {"aten::linalg_eigvalsh", {HarmlessStrings}},
    {"aten::linalg_lstsq", {HarmlessStrings}},
    {"aten::linalg_matrix_norm", {HarmlessStrings}},
    {"aten::linalg_norm", {HarmlessStrings}},
    {"aten::linalg_qr", {HarmlessStrings}},
    {"aten::_linalg_svd", {HarmlessStrings}},
    {"aten::linalg_svd", {HarmlessStrings}},
    {"aten::linalg_svdvals", {HarmlessStrings}},
    {"aten::_local_scalar_dense", {ReadsNumber}},
    {"aten::lstm.data", {HostReadsArgument1}},
    {"aten::max_pool2d_with_indices", {CannotFail}},
    {"aten::max_pool3d_with_indices", {CannotFail}},
    {"aten::miopen_rnn", {HidesDropoutState}},
    {"aten::mkldnn_rnn_layer", {CannotFail, WorkspaceNeedsGradMode}},
    {"aten::mkldnn_rnn_layer_backward", {CannotFail, RebuildsWorkspace}},
    {"aten::mm", {CannotFail}},
    {"aten::mv", {CannotFail}},
    {"aten::nanquantile", {HarmlessStrings}},
    {"aten::native_batch_norm", {UpdatesRunningStatsInTraining}},
    {"aten::native_dropout", {CannotFail}},
    {"aten::normal_", {CannotFail}},
    {"aten::_pack_padded_sequence", {SizesFromValues}},
    {"aten::_pack_padded_sequence_backward", {HostReadsArgument2}},
    {"aten::_pad_packed_sequence", {HostReadsArgument1}},
    {"aten::_pin_memory", {ActsOnAllocation}},
    {"aten::_print", {HarmlessStrings, SideEffect}},
    {"aten::quantile", {HarmlessStrings}},
    {"aten::rand", {CannotFail}},
    {"aten::rand_like", {CannotFail}},
    {"aten::randint", {CannotFail}},
    {"aten::randint_like", {CannotFail}},
    {"aten::randn", {CannotFail}},
    {"aten::randn_like", {CannotFail}},
    {"aten::record_stream", {ActsOnAllocation}},
    {"aten::_reshape_alias_copy", {RecordedInParts}},
    {"aten::_reshape_from_tensor", {HostReadsArgument1}},
    {"aten::resize_", {View, Resizes}},
    {"aten::resize_as_", {View, Resizes}},
    {"aten::rnn_relu.data", {HostReadsArgument1}},
    {"aten::rnn_tanh.data", {HostReadsArgument1}},
    {"aten::rot90", {RecordedInParts}},
    {"aten::_rowwise_prune", {BypassesDispatcher}},
    {"aten::rrelu_with_noise_backward", {RecordedInParts}},
    {"aten::_saturate_weight_to_fp16", {BypassesDispatcher}},
    {"aten::_scaled_dot_product_cudnn_attention", {CannotFail}},
    {"aten::_scaled_dot_product_cudnn_attention_backward", {CannotFail}},
    {"aten::_scaled_dot_product_efficient_attention", {CannotFail, ReturnsSeed}},
    {"aten::_scaled_dot_product_efficient_attention_backward", {CannotFail, TakesSeed}},
    {"aten::_scaled_dot_product_flash_attention", {CannotFail}},
    {"aten::_scaled_dot_product_flash_attention_backward", {CannotFail}},
    {"aten::_scaled_dot_product_flash_attention_for_cpu", {CannotFail}},
    {"aten::_scaled_dot_product_flash_attention_for_cpu_backward", {CannotFail}},
    {"aten::scatter", {HarmlessStrings}},
    {"aten::scatter_reduce", {HarmlessStrings}},
    {"aten::searchsorted", {HarmlessStrings}},
    {"aten::segment_reduce", {HarmlessStrings, SizesFromValues}},
    {"aten::_segment_reduce_backward", {HarmlessStrings}},
    {"aten::set_", {View, ActsOnAllocation}},
    {"aten::_sobol_engine_draw", {BypassesDispatcher}},
    {"aten::_sobol_engine_ff_", {BypassesDispatcher}},
    {"aten::_sobol_engine_initialize_state_", {BypassesDispatcher}},
    {"aten::_sobol_engine_scramble_", {BypassesDispatcher}},
    {"aten::sort", {CannotFail}},
    {"aten::sparse_dim", {Bookkeeping}},
    {"aten::tensor_split.tensor_indices_or_sections", {HostReadsArgument1}},
    {"aten::_thnn_fused_gru_cell", {CannotFail}},
    {"aten::_thnn_fused_gru_cell_backward", {CannotFail}},
    {"aten::_thnn_fused_lstm_cell", {CannotFail}},
    {"aten::_thnn_fused_lstm_cell_backward_impl", {CannotFail}},
    {"aten::topk", {CannotFail}},
    {"aten::_trilinear", {RecordedInParts}},
    {"aten::unfold_copy", {RecordedInParts}},
    {"aten::uniform_", {CannotFail}},
    {"aten::_unsafe_masked_index", {RecordedInParts}},
    {"aten::_unsafe_masked_index_put_accumulate", {RecordedInParts}},
    {"aten::unsafe_split", {View}},
    {"aten::unsafe_split_with_sizes", {View}},
    {"aten::_unsafe_view", {View}},
    {"aten::upsample_bicubic2d", {CannotFail}},
    {"aten::upsample_bicubic2d_backward", {CannotFail}},
    {"aten::_wrapped_linear_prepack", {BypassesDispatcher}},
    {"aten::_wrapped_quantized_linear_prepacked", {BypassesDispatcher}},
    {"c10d::allreduce_", {KeepsVersions}},
    {"c10d::broadcast_", {KeepsVersions}},
    {"c10d::recv_", {PointToPoint}},
    {"c10d::recv_any_source_", {PointToPoint}},
    {"c10d::send", {PointToPoint}},
    {"_c10d_functional::batch_p2p_ops", {PointToPoint}},
    {"_c10d_functional::irecv", {PointToPoint}},
    {"_c10d_functional::isend", {PointToPoint}},
    {"mkldnn::_convolution_pointwise", {HarmlessStrings}},
    {"mkldnn::_convolution_transpose_pointwise", {HarmlessStrings}},
    {"mkldnn::_linear_pointwise", {HarmlessStrings}},
    {"onednn::qconv1d_pointwise", {HarmlessStrings}},
    {"onednn::qconv2d_pointwise", {HarmlessStrings}},
    {"onednn::qconv3d_pointwise", {HarmlessStrings}},
    {"onednn::qconv_pointwise", {HarmlessStrings}},
    {"onednn::qlinear_pointwise", {HarmlessStrings}},
});

/// A row, as seen from one of its traits.
struct TraitPattern {
  std::string_view prefix;
  std::string_view suffix;
  bool has_wildcard;
  bool grants;

  bool matches(std::string_view op) const {
    return has_wildcard ? op.size() >= prefix.size() + suffix.size() && op.starts_with(prefix) &&
                              op.ends_with(suffix)
                        : op == prefix;
  }
};

/// The recorder asks a dozen questions about each op, and each need look at only a few rows. Those
/// that take a trait away come first.
const std::vector<TraitPattern>& patterns_of(Trait trait) {
  static const auto* const index = [] {
    auto* all = new std::array<std::vector<TraitPattern>, 64>;  // Replays may outlive `main`.
    for (const auto& [ops, traits, without] : kTraitRows) {
      const size_t star = ops.find('*');
      const bool has_wildcard = star != std::string_view::npos;
      for (size_t i = 0; i < all->size(); ++i) {
        const bool grants = traits.contains(static_cast<Trait>(i));
        if (grants || without.contains(static_cast<Trait>(i))) {
          std::vector<TraitPattern>& patterns = (*all)[i];
          patterns.insert(grants ? patterns.end() : patterns.begin(),
                          {ops.substr(0, star), has_wildcard ? ops.substr(star + 1) : "",
                           has_wildcard, grants});
        }
      }
    }
    return all;
  }();
  return (*index)[static_cast<size_t>(trait)];
}

}  // namespace

bool has_trait(std::string_view op, Trait trait) {
  for (const TraitPattern& pattern : patterns_of(trait)) {
    if (pattern.matches(op)) {
      return pattern.grants;
    }
  }
  return false;
}

bool cannot_fail(const CallSpec& call) {
  return (has_trait(call.name, CannotFail) ||
          has_trait(call.name + '.' + call.overload, CannotFail)) &&
         !any_leaf(call.arguments, is_runtime_scalar);
}

std::vector<std::string_view> ops_with(Trait trait) {
  std::vector<std::string_view> found;
  for (const TraitRow& row : kTraitRows) {
    if (row.traits.contains(trait)) {
      found.push_back(row.ops);
    }
  }
  return found;
}

std::string_view short_name(std::string_view op) {
  return has_trait(op, Aten) ? op.substr(op.rfind(':') + 1) : op;
}

}  // namespace stoker::ir
