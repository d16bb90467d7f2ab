#include "capture/shape_rules.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "capture/schema.h"

namespace stoker::capture {
namespace {

using ir::Size;
using ir::Sizes;

Shapes one(Sizes sizes) { return std::vector{std::move(sizes)}; }

/// The operands broadcast to each other, and every result has those sizes.
Shapes broadcast(ShapeCall& call) {
  const std::vector<Sizes*> operands = call.sizes_of_inputs();
  Sizes common;
  // The second round gives the early operands what the later ones have settled.
  for (int round = 0; round < 2; ++round) {
    for (Sizes* sizes : operands) {
      common.insert(common.begin(), sizes->size() - std::min(sizes->size(), common.size()), 1);
      for (size_t i = 0; i < sizes->size(); ++i) {
        Size& known = common[common.size() - sizes->size() + i];
        Size& size = (*sizes)[i];
        if (known == 1 || size == 1) {
          known *= size;
        } else if (known.hint() == size.hint()) {
          call.unify(known, size);
        } else {
          return std::nullopt;
        }
      }
    }
  }
  return std::vector(call.results(), common);
}

/// Each size of a result is 0, 1, a size of an operand or an integer argument, and the op needs no
/// more than that some of those are equal. All that have one hint are taken to be equal, so it does
/// not matter which is which. One that has it by chance costs a guard.
Shapes matched(ShapeCall& call) {
  Sizes arguments = call.size_arguments();
  std::vector<Sizes*> sources = call.sizes_of_inputs();
  sources.push_back(&arguments);
  std::unordered_map<int64_t, Size> by_hint{{0, 0}, {1, 1}};
  for (int round = 0; round < 2; ++round) {
    for (Sizes* sizes : sources) {
      for (Size& size : *sizes) {
        call.unify(by_hint.try_emplace(size.hint(), size).first->second, size);
      }
    }
  }
  std::vector<Sizes> results(call.results());
  for (size_t i = 0; i < results.size(); ++i) {
    for (const int64_t real : call.real_sizes(i)) {
      if (!by_hint.contains(real)) {
        return std::nullopt;
      }
      results[i].push_back(by_hint[real]);
    }
  }
  return results;
}

/// With a mask, the sizes would depend on values. The recorder has replaced those that matter.
Shapes indexed(ShapeCall& call) {
  const auto is_mask = [](ir::DType t) { return t == ir::DType::Bool || t == ir::DType::U8; };
  const bool fills = call.has("values") && call.region("values").type.numel() == 1;
  return fills || std::ranges::none_of(call.dtypes("indices"), is_mask) ? matched(call)
                                                                        : std::nullopt;
}

/// `index` may be shorter than the other operands, on every axis but that of `self` which it picks.
Shapes gathered(ShapeCall& call) {
  Shapes results = matched(call);
  const Sizes& index = call.sizes("index");
  for (const char* name : {"self", "src"}) {
    for (const Sizes* other : call.has(name) ? call.sizes_in(name) : std::vector<Sizes*>()) {
      for (int64_t axis = 0; axis < std::ssize(*other) && axis < std::ssize(index); ++axis) {
        const bool is_free =
            other == &call.sizes("self") && axis == call.axis("dim", std::ssize(index));
        if (!is_free && index[axis] > (*other)[axis]) {
          return std::nullopt;
        }
      }
    }
  }
  return results;
}

Shapes ranked(ShapeCall& call) {
  Sizes sizes = call.sizes("self");
  if (sizes.empty()) {
    return matched(call);
  }
  Size& length = sizes[call.axis("dim", std::ssize(sizes))];
  if (call.size("k") > length) {
    return std::nullopt;
  }
  length = call.size("k");
  return std::vector(call.results(), sizes);
}

Shapes strided(ShapeCall& call) {
  const Sizes sizes = call.list("size");
  const Sizes dense =
      ir::Type::dense_like({}, {.sizes = sizes, .strides = call.list("stride")}).strides;
  return dense == call.list("stride") ? one(sizes) : std::nullopt;
}

Shapes range(ShapeCall& call) {
  const auto start = call.has("start") ? call.integral("start") : Size(0);
  const auto step = call.has("step") ? call.integral("step") : Size(1);
  const auto end = call.integral("end");
  if (!start || !step || !end) {
    return std::nullopt;
  }
  return one({-ir::floor_divide(*start - *end, *step)});
}

/// Returns the common sizes, with `axis` left out of the comparison.
Sizes joined(ShapeCall& call, const std::vector<Sizes*>& parts, int64_t axis) {
  Sizes common = *parts.front();
  for (int round = 0; round < 2; ++round) {
    for (Sizes* part : parts) {
      for (int64_t i = 0; i < std::ssize(common); ++i) {
        if (i != axis) {
          call.unify(common[i], (*part)[i]);
        }
      }
    }
  }
  return common;
}

Shapes concatenated(ShapeCall& call) {
  std::vector<Sizes*> parts = call.sizes_in("tensors");
  std::erase_if(parts, [](const Sizes* part) { return *part == Sizes{0}; });
  if (parts.empty()) {
    return std::nullopt;
  }
  const int64_t axis = call.axis("dim", std::ssize(*parts.front()));
  Sizes sizes = joined(call, parts, axis);
  sizes[axis] = 0;
  for (const Sizes* part : parts) {
    sizes[axis] += (*part)[axis];
  }
  return one(sizes);
}

Shapes stacked(ShapeCall& call) {
  const std::vector<Sizes*> parts = call.sizes_in("tensors");
  Sizes sizes = joined(call, parts, -1);
  sizes.insert(sizes.begin() + call.axis("dim", std::ssize(sizes) + 1), parts.size());
  return one(sizes);
}

Shapes repeated(ShapeCall& call) {
  Sizes sizes = call.list("repeats");
  const Sizes& self = call.sizes("self");
  for (size_t i = 0; i < self.size(); ++i) {
    sizes[sizes.size() - self.size() + i] *= self[i];
  }
  return one(sizes);
}

Shapes padded(ShapeCall& call) {
  Sizes sizes = call.sizes("self");
  const Sizes counts = call.list("pad");
  for (size_t i = 0; i < counts.size(); i += 2) {
    Size& size = sizes[sizes.size() - 1 - (i / 2)];
    // A negative count cuts, and must not cut more than there is.
    if (size + std::min(counts[i], Size(0)) + std::min(counts[i + 1], Size(0)) < 0) {
      return std::nullopt;
    }
    size += counts[i] + counts[i + 1];
  }
  return one(sizes);
}

Shapes convolved(ShapeCall& call) {
  Sizes& input = call.sizes("input");
  Sizes& weight = call.sizes("weight");
  const size_t axes = weight.size() - 2;
  const bool is_transposed = call.flag("transposed");
  const Size groups = call.size("groups");
  Size channels = is_transposed ? weight[0] : weight[1] * groups;
  call.unify(input[1], channels);
  Sizes sizes{input[0], is_transposed ? weight[1] * groups : weight[0]};
  if (call.has("bias")) {
    call.unify(sizes[1], call.sizes("bias")[0]);
  }
  for (size_t i = 0; i < axes; ++i) {
    const Size stride = call.list("stride", axes)[i];
    const Size shrinkage = (call.list("dilation", axes)[i] * (weight[2 + i] - 1)) + 1 -
                           (2 * call.list("padding", axes)[i]);
    sizes.push_back(is_transposed ? ((input[2 + i] - 1) * stride) + shrinkage +
                                        call.list("output_padding", axes)[i]
                                  : ir::floor_divide(input[2 + i] - shrinkage, stride) + 1);
  }
  return one(sizes);
}

template <size_t kAxes>
Shapes pooled(ShapeCall& call) {
  Sizes sizes = call.sizes("self");
  const Sizes kernel = call.list("kernel_size", kAxes);
  const Sizes stride = call.list("stride").empty() ? kernel : call.list("stride", kAxes);
  const Sizes padding = call.list("padding", kAxes);
  const Sizes dilation = call.has("dilation") ? call.list("dilation", kAxes) : Sizes(kAxes, 1);
  for (size_t i = 0; i < kAxes; ++i) {
    Size& size = sizes[sizes.size() - kAxes + i];
    Size room = size + (2 * padding[i]) - (dilation[i] * (kernel[i] - 1)) - 1;
    if (call.flag("ceil_mode")) {
      // A last window may hang over the end, but must not start in the padding.
      room = std::min(room + stride[i] - 1, size + padding[i] - 1);
    }
    size = ir::floor_divide(room, stride[i]) + 1;
  }
  return std::vector(call.results(), sizes);
}

// Sizes that depend on values.

Shapes nonzero(ShapeCall& call) {
  const ir::Dims real = call.real_sizes(0);
  return one({call.count(real[0]), real[1]});
}

Shapes counted(ShapeCall& call) { return one({call.count(call.real_sizes(0)[0])}); }

Shapes selected(ShapeCall& call) { return broadcast(call) ? counted(call) : std::nullopt; }

Shapes interleaved(ShapeCall& call) {
  return call.has("output_size") ? one({call.size("output_size")}) : counted(call);
}

/// The values, the inverse and the counts, of which the last two are empty unless asked for.
Shapes unique(ShapeCall& call) {
  const Sizes& self = call.sizes("self");
  const int64_t axis = call.has("dim") ? call.axis("dim", std::ssize(self)) : 0;
  if (call.real_sizes(0).empty()) {
    return std::nullopt;
  }
  Sizes values = call.has("dim") ? self : Sizes{0};
  values[axis] = call.count(call.real_sizes(0)[axis]);
  std::vector<Sizes> results{values, call.has("dim") ? Sizes{self[axis]} : self, {values[axis]}};
  results.resize(call.results());
  for (size_t i = 1; i < results.size(); ++i) {
    results[i] = call.real_result(i).numel() == 0 ? Sizes(call.real_sizes(i)) : results[i];
  }
  return results;
}

struct ShapeRuleRow {
  ShapeRule rule;
  std::vector<std::string_view> ops;
};

// clang-format off
/// An op with the tag `pointwise` needs no row.
const std::vector<ShapeRuleRow>& shape_rule_rows() {
  static const auto* const rows = new std::vector<ShapeRuleRow>{
      {broadcast, {
          "copy", "_to_copy", "fill", "zero", "empty_like", "zeros_like", "ones_like", "full_like",
          "rand_like", "randn_like", "randint_like", "bernoulli", "uniform", "normal", "exponential",
          "native_dropout", "native_dropout_backward", "masked_fill", "floor_divide", "rsub",
          "gelu", "gelu_backward", "silu_backward", "elu", "elu_backward", "leaky_relu",
          "leaky_relu_backward", "hardtanh_backward", "hardsigmoid_backward", "hardswish",
          "hardswish_backward", "mish_backward", "softplus_backward", "log_sigmoid_forward",
          "log_sigmoid_backward", "_prelu_kernel", "_prelu_kernel_backward",
          "_softmax", "_safe_softmax", "_log_softmax", "_softmax_backward_data",
          "_log_softmax_backward_data", "cumsum", "cumprod", "cummax", "cummin", "logcumsumexp",
          "flip", "roll", "tril", "triu", "sort",
          "_local_scalar_dense", "_is_all_true", "_is_any_true", "_assert_async"}},
      {matched, {
          "empty", "zeros", "ones", "full", "rand", "randn", "randint", "randperm", "eye",
          "scalar_tensor", "new_empty", "new_zeros", "new_ones", "new_full",
          "sum", "nansum", "mean", "prod", "max", "min", "amax", "amin", "aminmax", "argmax",
          "argmin", "all", "any", "var", "std", "var_mean", "std_mean", "logsumexp",
          "linalg_vector_norm", "norm", "count_nonzero", "equal",
          "mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot",
          "native_layer_norm", "native_layer_norm_backward", "native_batch_norm",
          "native_batch_norm_backward", "_native_batch_norm_legit", "native_group_norm",
          "native_group_norm_backward",
          "nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward", "nll_loss2d_backward",
          "mse_loss", "mse_loss_backward", "huber_loss", "huber_loss_backward", "smooth_l1_loss",
          "smooth_l1_loss_backward", "binary_cross_entropy", "binary_cross_entropy_backward",
          "binary_cross_entropy_with_logits",
          "embedding", "embedding_dense_backward", "index_select", "index_add", "index_copy",
          "index_fill", "slice_backward", "select_backward", "masked_scatter",
          "_scaled_dot_product_flash_attention_for_cpu",
          "_scaled_dot_product_flash_attention_for_cpu_backward",
          "convolution_backward", "max_pool2d_with_indices_backward", "avg_pool2d_backward",
          "_adaptive_avg_pool2d", "_adaptive_avg_pool2d_backward",
          "_foreach_norm", "_foreach_mul", "_foreach_add"}},
      {indexed, {"index", "index_put", "_index_put_impl"}},
      {gathered, {"gather", "scatter", "scatter_add", "scatter_reduce"}},
      {ranked, {"topk"}},
      {strided, {"empty_strided", "new_empty_strided"}},
      {range, {"arange"}},
      {concatenated, {"cat"}},
      {stacked, {"stack"}},
      {repeated, {"repeat"}},
      {padded, {"constant_pad_nd"}},
      {convolved, {"convolution"}},
      {pooled<2>, {"max_pool2d_with_indices", "avg_pool2d"}},
      {nonzero, {"nonzero"}},
      {selected, {"masked_select"}},
      {counted, {"bincount"}},
      {interleaved, {"repeat_interleave"}},
      {unique, {"_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"}},
  };
  return *rows;
}
// clang-format on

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
    for (const auto& [rule, ops] : shape_rule_rows()) {
      for (const std::string_view name : ops) {
        by_name->emplace(name, rule);
      }
    }
    return by_name;
  }();
  const auto found = rules->find(base_name(op));
  return found != rules->end()                                         ? found->second
         : has_trait(op, Trait::Aten) && op.hasTag(at::Tag::pointwise) ? broadcast
                                                                       : nullptr;
}

bool takes_symbolic_scalar(const c10::OperatorHandle& op, const c10::Argument& parameter) {
  static const auto* const ops = new std::unordered_set<std::string_view>{
      "add", "sub",  "mul",  "div",       "eq",       "ne",     "lt",          "le",           "gt",
      "ge",  "fill", "full", "full_like", "new_full", "arange", "masked_fill", "scalar_tensor"};
  return ops->contains(base_name(op)) && parameter.name() != "alpha";
}

}  // namespace stoker::capture
