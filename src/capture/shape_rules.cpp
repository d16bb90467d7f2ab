#include "capture/shape_rules.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "capture/schema.h"
#include "capture/shape_formulas.h"
#include "capture/shape_signature.h"
#include "capture/sparse_call.h"

namespace stoker::capture {
namespace {

/// What an op needs of its sizes besides the equalities of its signature.
using ShapeCondition = bool (*)(ShapeCall&);

/// See Note [Shape signatures].
ShapeRule signature(std::string_view text, ShapeCondition condition = nullptr) {
  return [=](ShapeCall& call) {
    return condition == nullptr || condition(call) ? apply_signature(text, call) : std::nullopt;
  };
}

ShapeRule backward_of(ShapeRule forward) {
  return [forward = std::move(forward)](ShapeCall& call) {
    return formulas::gradient_of(call, forward(call));
  };
}

ShapeRule pooled_over(size_t axes) {
  return [axes](ShapeCall& call) { return formulas::pooled(call, axes); };
}

/// For an op with two forms, of which the first has this argument.
ShapeRule either(std::string_view argument, ShapeRule with, ShapeRule without) {
  return [argument, with = std::move(with), without = std::move(without)](ShapeCall& call) {
    return call.has(argument) ? with(call) : without(call);
  };
}

Shapes copied_view(ShapeCall& call) {
  const std::optional<ir::Sizes> sizes = viewed_sizes(call, call.sizes("self"));
  return sizes ? formulas::one(*sizes) : std::nullopt;
}

bool has_k_elements(ShapeCall& call) {
  const ir::Sizes& self = call.sizes("self");
  return self.empty() || call.size("k") <= self[call.axis("dim", std::ssize(self))];
}

/// The rows of a grouped product are padded to an alignment, and so are dense only at some widths.
bool has_constant_columns(ShapeCall& call) { return call.sizes("mat2").back().is_constant(); }

bool has_whole_groups(ShapeCall& call) {
  const ir::Type& images = call.region(call.has("input") ? "input" : "self").type;
  return ir::guard_equal(images.sizes[1] % call.size(call.has("group") ? "group" : "groups"), 0) &&
         (!call.has("HxW") ||
          ir::guard_equal(images.numel(), images.sizes[0] * images.sizes[1] * call.size("HxW")));
}

struct ShapeRuleRow {
  std::vector<std::string_view> ops;
  ShapeRule rule;
};

// clang-format off
/// An op with the tag `pointwise` needs no row.
std::vector<ShapeRuleRow> shape_rule_rows() {
  using namespace formulas;  // NOLINT(google-build-using-namespace)
  return {
      // Element by element.
      {{"copy", "_to_copy", "fill", "zero", "empty_like", "zeros_like", "ones_like", "full_like",
        "masked_fill", "floor_divide", "rsub", "gelu", "gelu_backward", "silu_backward", "elu",
        "elu_backward", "leaky_relu", "leaky_relu_backward", "hardtanh_backward",
        "hardsigmoid_backward", "hardswish", "hardswish_backward", "mish_backward",
        "softplus_backward", "log_sigmoid_forward", "log_sigmoid_backward", "_prelu_kernel",
        "_prelu_kernel_backward", "hardshrink_backward", "softshrink_backward"},
       broadcast},
      {{"_foreach_add", "_foreach_mul"}, broadcast_items},
      {{"glu"}, halved},
      {{"glu_backward"}, backward_of(halved)},

      // Factories and draws.
      {{"empty", "zeros", "ones", "full", "rand", "randn", "randint", "new_empty", "new_zeros",
        "new_ones", "new_full"},
       signature("size: S -> S")},
      {{"empty_strided", "new_empty_strided"}, strided},
      {{"arange"}, range},
      {{"randperm"}, signature("n: n -> n")},
      {{"eye"}, either("m", signature("n: n, m: m -> n m"), signature("n: n -> n n"))},
      {{"rand_like", "randn_like", "randint_like", "bernoulli", "uniform", "exponential", "cauchy",
        "geometric", "log_normal", "poisson", "_standard_gamma", "_standard_gamma_grad",
        "_sample_dirichlet", "_dirichlet_grad", "native_dropout_backward"},
       broadcast},
      {{"normal"}, either("size", signature("size: S -> S"), broadcast)},
      {{"multinomial"}, signature("self: B n, num_samples: k -> B k")},

      // Along axes.
      {{"sum", "nansum", "mean", "prod", "max", "min", "amax", "amin", "aminmax", "argmax",
        "argmin", "all", "any", "var", "std", "var_mean", "std_mean", "logsumexp", "median",
        "nanmedian", "mode", "kthvalue", "linalg_vector_norm", "norm", "count_nonzero", "trace"},
       reduced},
      {{"_softmax", "_safe_softmax", "_log_softmax", "cumsum", "cumprod", "cummax", "cummin",
        "logcumsumexp", "flip", "roll", "tril", "triu", "sort", "renorm"},
       signature("self: S -> S, S")},
      {{"_softmax_backward_data", "_log_softmax_backward_data"},
       signature("grad_output: S, output: S -> S")},
      {{"topk"}, signature("self: L n T, k: k -> L k T, L k T", has_k_elements)},
      {{"scalar_tensor", "_local_scalar_dense", "_is_all_true", "_is_any_true", "_assert_async",
        "equal", "_linalg_check_errors"},
       signature("->")},
      {{"_foreach_norm"}, [](ShapeCall& call) { return std::vector<ir::Sizes>(call.results()); }},

      // Products.
      {{"dot", "vdot"}, signature("self: k, tensor: k, other: k ->")},
      {{"mv"}, signature("self: m k, vec: k -> m")},
      {{"mm", "bmm"}, signature("self: B m k, mat2: B k n -> B m n")},
      {{"addmv"}, signature("mat: m k, vec: k, self: ~ m -> m")},
      {{"addr"}, signature("vec1: m, vec2: n, self: ~ m n -> m n")},
      {{"addmm"}, signature("mat1: m k, mat2: k n, self: ~ m n -> m n")},
      {{"addbmm"}, signature("batch1: b m k, batch2: b k n, self: ~ m n -> m n")},
      {{"baddbmm"}, signature("batch1: b m k, batch2: b k n, self: ~ b m n -> b m n")},
      {{"_grouped_mm"},
       signature("self: m k, mat2: g k n, offs: g -> m n | self: m k, mat2: k n, offs: g -> g m n",
                 has_constant_columns)},
      {{"linalg_cross"}, signature("self: L 3 T, other: ~ L 3 T -> L 3 T")},
      {{"_cdist_forward"}, signature("x1: B m k, x2: B n k -> B m n")},
      {{"_cdist_backward"}, signature("x1: B m k, x2: B n k, grad: B m n, cdist: B m n -> B m k")},
      {{"linalg_cholesky_ex"}, signature("self: B n n -> B n n, B")},
      {{"linalg_inv_ex"}, signature("A: B n n -> B n n, B")},
      {{"linalg_solve_triangular"}, signature("B: C m n, self: C k k -> C m n")},

      // Normalisation.
      {{"native_layer_norm"},
       signature("normalized_shape: N, input: R N, weight: N, bias: N -> R N, R N1, R N1")},
      {{"native_layer_norm_backward"},
       signature("normalized_shape: N, input: R N, grad_out: R N, mean: R N1, rstd: R N1,"
                 "weight: N, bias: N -> R N, N, N")},
      {{"native_batch_norm", "_native_batch_norm_legit"},
       signature("input: n c S, weight: c, bias: c, running_mean: c, running_var: c"
                 "-> n c S, c, c")},
      {{"native_batch_norm_backward"},
       signature("input: n c S, grad_out: n c S, weight: c, running_mean: c, running_var: c,"
                 "save_mean: c, save_invstd: c -> n c S, c, c |"
                 "input: n c S, grad_out: n c S, weight: c, running_mean: c, running_var: c,"
                 "save_mean: 0, save_invstd: 0 -> n c S, c, c")},
      {{"native_group_norm"},
       signature("input: n c S, N: n, C: c, group: g, weight: c, bias: c -> n c S, n g, n g",
                 has_whole_groups)},
      {{"native_group_norm_backward"},
       signature("input: n c S, grad_out: n c S, N: n, C: c, group: g, mean: n g, rstd: n g,"
                 "weight: c -> n c S, c, c",
                 has_whole_groups)},

      // Losses.
      {{"mse_loss", "mse_loss_backward", "huber_loss", "huber_loss_backward", "smooth_l1_loss",
        "smooth_l1_loss_backward", "soft_margin_loss", "soft_margin_loss_backward"},
       broadcast},
      {{"binary_cross_entropy", "binary_cross_entropy_backward", "binary_cross_entropy_with_logits"},
       signature("self: S, target: S, weight: ~ S, pos_weight: ~ S, grad_output: ~ S -> S")},
      {{"nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"},
       signature("self: n c S, target: n S, weight: c -> n S, | self: c, target: ~, weight: c -> ,")},
      {{"nll_loss_backward", "nll_loss2d_backward", "multi_margin_loss_backward"},
       signature("self: n c S, target: n S, weight: c, grad_output: ~ n S -> n c S |"
                 "self: c, target: ~, weight: c, grad_output: ~ -> c")},
      {{"_ctc_loss"}, signature("log_probs: t n c -> n, n t ?")},
      {{"_ctc_loss_backward"}, signature("log_probs: S -> S")},

      // Attention and recurrences.
      {{"_scaled_dot_product_flash_attention_for_cpu"},
       signature("query: b h l e, key: b g s e, value: b g s e, attn_mask: ~ b h l s"
                 "-> b h l e, b h l")},
      {{"_scaled_dot_product_flash_attention_for_cpu_backward"},
       signature("query: b h l e, key: b g s e, value: b g s e, attn_mask: ~ b h l s,"
                 "grad_out: b h l e, out: b h l e, logsumexp: b h l -> b h l e, b g s e, b g s e")},
      {{"_transformer_encoder_layer_fwd"}, signature("src: S -> S")},
      {{"_native_multi_head_attention"},
       signature("query: b l e, key: b l e, value: b l e -> b l e, b l l")},
      {{"mkldnn_rnn_layer"}, recurrent},
      {{"mkldnn_rnn_layer_backward"},
       signature("input: t b i, weight1: g i, weight2: g h, hx_: b h, cx_tmp: b h,"
                 "grad_output: t b h, grad_hy: b h, grad_cy: b h -> t b i, g i, g h, g, g, b h, b h")},

      // Indexing.
      {{"index", "index_put", "_index_put_impl"}, indexed},
      {{"gather", "scatter", "scatter_add", "scatter_reduce"}, gathered},
      {{"index_select"}, signature("self: L n T, index: i -> L i T | self: L n T, index: -> L 1 T")},
      {{"index_add", "index_copy", "index_reduce"},
       signature("self: L n T, index: i, source: L i T -> L n T")},
      {{"index_fill"}, signature("self: S -> S")},
      {{"take"}, signature("index: I -> I")},
      {{"put"}, signature("self: S, index: I, source: I -> S")},
      {{"masked_scatter"}, signature("self: S, mask: ~ S -> S")},
      {{"masked_scatter_backward"}, signature("sizes: S -> S")},
      {{"histc"}, signature("bins: n -> n")},
      {{"searchsorted", "bucketize"}, signature("self: S -> S | ->")},
      {{"isin"}, signature("elements: S -> S")},
      {{"embedding"}, signature("weight: v d, indices: I -> I d")},
      {{"embedding_dense_backward"}, signature("indices: I, grad_output: I d, num_weights: v -> v d")},
      {{"_embedding_bag", "_embedding_bag_forward_only"}, bagged},
      {{"_embedding_bag_backward"},
       signature("grad: b d, indices: n, per_sample_weights: n, num_weights: v -> v d")},
      {{"_embedding_bag_per_sample_weights_backward"}, signature("indices: n -> n")},

      // Copies.
      {{"cat"}, concatenated},
      {{"stack"}, stacked},
      {{"repeat"}, repeated},
      {{"diagonal_copy"}, copied_view},
      {{"diag_embed"}, diagonal_embedded},
      {{"slice_backward", "select_backward", "diagonal_backward", "unfold_backward",
        "slice_scatter", "select_scatter", "diagonal_scatter"},
       embedded},

      // Images.
      {{"constant_pad_nd"}, padded_with_constant},
      {{"replication_pad1d", "replication_pad2d", "replication_pad3d"}, padded},
      {{"replication_pad1d_backward", "replication_pad2d_backward", "replication_pad3d_backward"},
       backward_of(padded)},
      {{"reflection_pad1d", "reflection_pad2d", "reflection_pad3d"}, reflected},
      {{"reflection_pad1d_backward", "reflection_pad2d_backward", "reflection_pad3d_backward"},
       backward_of(reflected)},
      {{"convolution"}, convolved},
      {{"convolution_backward"}, convolved_backward},
      {{"max_pool2d_with_indices", "avg_pool2d"}, pooled_over(2)},
      {{"max_pool3d_with_indices", "avg_pool3d"}, pooled_over(3)},
      {{"max_pool2d_with_indices_backward", "avg_pool2d_backward"}, backward_of(pooled_over(2))},
      {{"max_pool3d_with_indices_backward", "avg_pool3d_backward"}, backward_of(pooled_over(3))},
      {{"_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "adaptive_max_pool2d", "adaptive_max_pool3d"},
       signature("output_size: h w, self: B y x -> B h w, B h w |"
                 "output_size: d h w, self: B z y x -> B d h w, B d h w")},
      {{"_adaptive_avg_pool2d_backward", "adaptive_max_pool2d_backward"},
       signature("self: B y x, grad_output: B h w, indices: B h w -> B y x")},
      {{"_adaptive_avg_pool3d_backward", "adaptive_max_pool3d_backward"},
       signature("self: B z y x, grad_output: B d h w, indices: B d h w -> B z y x")},
      {{"max_unpool2d"}, signature("self: B y x, indices: B y x, output_size: h w -> B h w")},
      {{"upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "upsample_linear1d",
        "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d",
        "_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d",
        "_upsample_bilinear2d_aa"},
       signature("self: n c S, output_size: O -> n c O")},
      {{"upsample_nearest1d_backward", "upsample_nearest2d_backward", "upsample_nearest3d_backward",
        "upsample_linear1d_backward", "upsample_bilinear2d_backward",
        "upsample_trilinear3d_backward", "upsample_bicubic2d_backward",
        "_upsample_nearest_exact1d_backward", "_upsample_nearest_exact2d_backward",
        "_upsample_nearest_exact3d_backward", "_upsample_bilinear2d_aa_backward"},
       signature("input_size: n c S, output_size: O, grad_output: n c O -> n c S")},
      {{"grid_sampler_2d"}, signature("input: n c y x, grid: n h w 2 -> n c h w")},
      {{"grid_sampler_2d_backward"},
       signature("input: n c y x, grid: n h w 2, grad_output: n c h w -> n c y x, n h w 2")},
      {{"affine_grid_generator"}, signature("size: n c h w, theta: n 2 3 -> n h w 2")},
      {{"im2col"}, to_columns},
      {{"col2im"}, from_columns},
      {{"pixel_shuffle"}, shuffled},
      {{"pixel_unshuffle"}, unshuffled},
      {{"channel_shuffle"}, signature("self: S -> S", has_whole_groups)},

      // Sizes that depend on values.
      {{"nonzero"}, nonzero},
      {{"masked_select"}, selected},
      {{"bincount"}, signature("-> ?")},
      {{"repeat_interleave"}, either("output_size", signature("output_size: n -> n"), signature("-> ?"))},
      {{"_unique", "_unique2", "unique_dim", "unique_consecutive"}, unique},
  };
}
// clang-format on

/// A result may be a scalar or a placeholder whatever the sizes are, as a reduced loss is, or the
/// counts that nobody has asked `unique` for.
Shapes with_constant_results(const ShapeCall& call, Shapes shapes) {
  for (size_t i = 0; shapes && i < std::min(shapes->size(), call.results()); ++i) {
    if (const ir::Dims real = call.real_sizes(i); real.empty() || real == ir::Dims{0}) {
      (*shapes)[i] = (*shapes)[i].hints() == real ? (*shapes)[i] : ir::Sizes(real);
    }
  }
  return shapes;
}

}  // namespace

std::string_view base_name(const c10::OperatorHandle& op) {
  if (!has_trait(op, Trait::Aten)) {
    return {};
  }
  std::string_view name = ir::short_name(op.operator_name().name);
  name.remove_suffix(name.ends_with('_') && !name.ends_with("__") ? 1 : 0);
  return name;
}

ShapeRule find_shape_rule(const c10::OperatorHandle& op) {
  static const auto* const rules = [] {
    auto* by_name = new std::unordered_map<std::string_view, ShapeRule>;
    for (const auto& [ops, rule] : shape_rule_rows()) {
      for (const std::string_view name : ops) {
        by_name->emplace(name, rule);
      }
    }
    return by_name;
  }();
  if (op.operator_name().name == runtime::kOnSparse) {
    return sparse_result;
  }
  if (const auto found = rules->find(base_name(op)); found != rules->end()) {
    return [&rule = found->second](ShapeCall& call) {
      return with_constant_results(call, rule(call));
    };
  }
  return has_trait(op, Trait::Aten) && op.hasTag(at::Tag::pointwise) ? formulas::broadcast
                                                                     : nullptr;
}

bool takes_symbolic_scalar(const c10::OperatorHandle& op, const c10::Argument& parameter) {
  static const auto* const ops = new std::unordered_set<std::string_view>{
      "add", "sub",  "mul",  "div",       "eq",       "ne",     "lt",          "le",           "gt",
      "ge",  "fill", "full", "full_like", "new_full", "arange", "masked_fill", "scalar_tensor"};
  return ops->contains(base_name(op)) && parameter.name() != "alpha";
}

}  // namespace stoker::capture
