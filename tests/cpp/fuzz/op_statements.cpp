// Statements that vary the ops of a step: their numbers, tensors, views, modes and random draws.

#include <torch/torch.h>

#include <algorithm>
#include <vector>

#include "statements.h"
#include "trainer.h"

namespace stoker::fuzz {
namespace {

void take_batch(Trainer& t, int64_t offset, int64_t rows) {
  t.x = t.inputs.narrow(0, offset, rows);
  t.y = t.targets.narrow(0, offset, rows);
}

const StatementKind kNumbers[] = {
    {"factor", kForward, [](Trainer& t) { t.value = t.value * t.number(); }},
    {"integer_factor", kForward, [](Trainer& t) { t.value = t.value * t.integer(); }},
    {"addend", kForward, [](Trainer& t) { t.value = t.value + t.number(); }},
    {"minuend", kForward, [](Trainer& t) { t.value = t.number() - t.value; }},
    {"divisor", kForward, [](Trainer& t) { t.value = t.value / (t.number() + 0.5); }},
    {"divisor_that_may_be_zero", kInside, [](Trainer& t) { t.show(t.buffer.exp() / t.number()); }},
    {"exponent", kForward, [](Trainer& t) { t.value = (t.value.sigmoid() + 0.5).pow(t.number()); }},
    {"integer_exponent", kForward, [](Trainer& t) { t.value = t.value.tanh().pow(t.integer()); }},
    {"base", kForward, [](Trainer& t) { t.value = torch::pow(t.number() + 0.5, t.value.tanh()); }},
    {"upper_bound", kForward, [](Trainer& t) { t.value = t.value.clamp_max(t.number()); }},
    {"both_bounds", kForward, [](Trainer& t) { t.value = t.value.clamp(-t.number(), 1.37); }},
    {"alpha", kForward, [](Trainer& t) { t.value = t.value.add(t.value.sin(), t.number()); }},
    {"addmm_alpha_and_beta", kForward,
     [](Trainer& t) {
       t.value = torch::addmm(t.value, t.value, t.net->first->weight, t.number(), 2 - t.number());
     }},
    {"lerp_weight", kForward,
     [](Trainer& t) { t.value = t.value.lerp(t.value.cos(), t.number()); }},
    {"slope", kForward,
     [](Trainer& t) { t.value = torch::leaky_relu(t.value + kThreshold, t.number()); }},
    {"softplus_beta", kForward,
     [](Trainer& t) { t.value = torch::softplus(t.value, t.number() + 0.5); }},
    {"logit_eps", kForward,
     [](Trainer& t) { t.value = t.value.tanh().sigmoid().logit(t.number() / 5); }},
    {"arange_start", kForward,
     [](Trainer& t) {
       t.value = t.value + torch::arange(t.number(), t.number() + kWidth - 0.5, torch::kDouble) / 4;
     }},
    {"arange_length", kForward,
     [](Trainer& t) { t.value = t.value + torch::arange(t.integer(), torch::kDouble).sum() / 4; }},
    {"full", kForward,
     [](Trainer& t) { t.value = t.value * torch::full_like(t.value, t.number()); }},
    {"tensor_of_number", kForward,
     [](Trainer& t) { t.value = t.value * torch::tensor(t.number(), torch::kDouble); }},
    {"masked_fill", kForward,
     [](Trainer& t) {
       t.value = t.value.masked_fill(t.value > t.number() + kThreshold, t.number());
     }},
    {"roll", kForward, [](Trainer& t) { t.value = t.value.roll(t.integer(), 1); }},
    {"softmax_dimension", kForward, [](Trainer& t) { t.value = t.value.softmax(t.flag()); }},
    {"loss_weight", only(kAfterForward), [](Trainer& t) { t.loss = t.loss * t.number(); }},
    {"penalty", only(kAfterForward),
     [](Trainer& t) { t.loss = t.loss + t.number() * t.net->first->weight.square().mean(); }},
    {"double_argument", only(kBeforeCall),
     [](Trainer& t) {
       t.double_argument = t.number();
       t.at(kInForward, [&t] { t.value = t.value * t.double_argument; });
     }},
    {"integer_argument", only(kBeforeCall),
     [](Trainer& t) {
       t.integer_argument = t.integer();
       t.at(kAfterForward, [&t] { t.loss = t.loss / (t.integer_argument + 1); });
     }},
};

const StatementKind kCaptures[] = {
    {"count", kAnywhere, [](Trainer& t) { ++t.counter; }},
    {"use_counter", kForward, [](Trainer& t) { t.value = t.value * (1 + 1.0 / ++t.counter); }},
    {"branch_on_flag", kForward,
     [](Trainer& t) { t.value = t.flag() ? t.value.sin() : t.value.cos(); }},
    {"choose_operand", kForward,
     [](Trainer& t) { t.value = t.value + (t.flag() ? t.buffer : t.carried); }},
    {"swap_operands", kForward,
     [](Trainer& t) {
       const Tensor other = t.value.sin();
       t.value = t.flag() ? t.value - other : other - t.value;
     }},
    {"use_buffer", kForward, [](Trainer& t) { t.value = t.value * t.buffer; }},
    {"use_carried", kForward, [](Trainer& t) { t.value = t.value * t.carried; }},
    {"replace_carried", only(kBeforeCall),
     [](Trainer& t) {
       t.carried = t.carried.cos() * t.number();
       t.at(kInForward, [&t] { t.value = t.value + t.carried; });
     }},
    {"carry", kForward,
     [](Trainer& t) {
       t.carried = 0.9 * t.carried + 0.1 * t.value.detach().mean(0);
       t.value = t.value - t.carried;
     }},
    {"average_into_buffer", kInside,
     [](Trainer& t) { t.buffer.mul_(0.9).add_(t.subject().detach().mean(), 0.1); }},
    {"keep", kAnywhere, [](Trainer& t) { t.kept.push_back(t.subject().detach()); }},
    {"keep_copy", kAnywhere, [](Trainer& t) { t.kept.push_back(t.subject().detach().clone()); }},
    {"keep_with_graph", kAnywhere, [](Trainer& t) { t.kept.push_back(t.subject()); }},
    {"keep_and_use_next_call", kForward,
     [](Trainer& t) {
       const Tensor previous = t.kept.empty() ? t.buffer : t.kept.back().detach();
       t.kept.push_back(t.value.detach().sin());
       t.value = t.value + previous.mean();
     }},
    {"return_tensor", kInside, [](Trainer& t) { t.returned_tensor = t.subject(); }},
    {"return_view", kInside, [](Trainer& t) { t.returned_tensor = t.subject().detach().t(); }},
    {"return_number", kInside, [](Trainer& t) { t.returned_number = t.number(); }},
    {"defer", kInside,
     [](Trainer& t) {
       stoker::defer(
           [&t](const Tensor& sum, double number) {
             t.deferred.insert(t.deferred.end(), {sum.item<double>(), number});
           },
           t.subject().detach().sum(), t.number());
     }},
};

const StatementKind kBatches[] = {
    {"slice_as_argument", only(kBeforeCall),
     [](Trainer& t) { take_batch(t, 3 * t.call, t.rows()); }},
    {"slice_inside", only(kBeforeForward),
     [](Trainer& t) {
       take_batch(t, 2 * t.call + t.integer(), t.rows());
       t.value = t.x;
     }},
    {"gather_inside", only(kBeforeForward),
     [](Trainer& t) {
       const Tensor rows = torch::randint(kDatasetRows, {t.rows()}, torch::kLong);
       t.value = t.x = t.inputs.index_select(0, rows);
       t.y = t.targets.index({rows});
     }},
    {"batch_size", only(kBeforeCall), [](Trainer& t) { take_batch(t, 0, 1 + 2 * t.integer()); }},
    {"transposed_argument", only(kBeforeCall), [](Trainer& t) { t.x = t.x.t().contiguous().t(); }},
    {"aliased_arguments", only(kBeforeCall), [](Trainer& t) { t.y = t.x.narrow(1, 1, kOutputs); }},
    {"argument_aliases_buffer", only(kBeforeCall),
     [](Trainer& t) {
       t.x = t.buffer.unsqueeze(0);
       t.y = t.y.narrow(0, 0, 1);
     }},
    {"argument_requires_grad", only(kBeforeCall),
     [](Trainer& t) {
       t.x = t.x.detach().requires_grad_();
       t.at(kAfterCall, [&t] { t.show(t.x.grad()); });
     }},
    {"scale_by_rows", kForward, [](Trainer& t) { t.value = t.value * 6 / t.value.size(0); }},
    {"positions", kForward,
     [](Trainer& t) {
       t.value = t.value + torch::arange(t.value.size(0), torch::kDouble).cos().unsqueeze(1);
     }},
    {"mix_rows", kForward,
     [](Trainer& t) { t.value = t.value.mm(t.value.t()).tril().softmax(1).mm(t.value); }},
    {"shift_rows", kForward,
     [](Trainer& t) {
       const int64_t first = std::min(t.integer(), t.value.size(0));
       t.value = torch::cat({t.value.slice(0, first), t.value.slice(0, 0, first)});
     }},
    {"halve_rows", kForward,
     [](Trainer& t) { t.value = t.value + t.value.slice(0, t.value.size(0) / 2).mean(0); }},
    {"choose_rows", kForward,
     [](Trainer& t) {
       t.value = t.value + t.value.index({t.value.select(1, 0) > 0}).tanh().sum(0) / 4;
     }},
    {"row_at_offset", kForward,
     [](Trainer& t) { t.value = t.value + t.inputs[t.call + t.integer()]; }},
};

const StatementKind kAliases[] = {
    {"reshape", kForward,
     [](Trainer& t) { t.value = t.value.t().reshape({-1}).sin().view({kWidth, -1}).t(); }},
    {"chunk_and_cat", kForward,
     [](Trainer& t) {
       const std::vector<Tensor> halves = t.value.chunk(2, 1);
       t.value = torch::cat({halves[1], halves[0] * t.number()}, 1);
     }},
    {"write_value", kForward, [](Trainer& t) { t.value.add_(t.number()); }},
    {"write_view", kForward,
     [](Trainer& t) {
       t.value = t.value.clone();
       t.value.select(1, t.integer() % kWidth).mul_(t.number());
     }},
    {"write_view_of_buffer", kAnywhere,
     [](Trainer& t) { t.buffer.narrow(0, t.integer() % 3, 2).fill_(t.number()); }},
    {"write_under_view", kAnywhere,
     [](Trainer& t) {
       const Tensor view = t.buffer.narrow(0, 1, 2);
       t.buffer.cos_();
       t.later([&t, view] { t.show(view * 2); });
     }},
    {"write_without_grad", kAnywhere,
     [](Trainer& t) {
       const torch::NoGradGuard no_grad;
       t.subject().mul_(0.9);
     }},
    {"write_detached", kAnywhere, [](Trainer& t) { t.subject().detach().add_(0.1 * t.number()); }},
    {"write_data", kAnywhere, [](Trainer& t) { t.subject().data().clamp_(-0.4, 0.4); }},
    {"out_to_buffer", kAnywhere,
     [](Trainer& t) { torch::add_out(t.buffer, t.carried, t.carried.sin(), t.number()); }},
    {"out_to_operand", kAnywhere,
     [](Trainer& t) { torch::mul_out(t.buffer, t.buffer, t.buffer.cos()); }},
    {"out_with_resize", kInside,
     [](Trainer& t) {
       Tensor out = torch::empty({0}, torch::kDouble);
       t.show(torch::sin_out(out, t.subject().detach()));
     }},
    {"same_operand_twice", kForward,
     [](Trainer& t) {
       const Tensor bounded = t.value.tanh();
       t.value = bounded * (t.flag() ? bounded : t.value);
     }},
    {"carried_aliases_buffer", kAnywhere, [](Trainer& t) { t.carried = t.buffer; }},
    {"swap_in_place", kAnywhere,
     [](Trainer& t) {
       const Tensor old = t.buffer.clone();
       t.buffer.copy_(t.carried.sin());
       t.carried.copy_(old);
     }},
    {"detach", kForward, [](Trainer& t) { t.value = t.value.detach(); }},
    {"straight_through", kForward,
     [](Trainer& t) { t.value = t.value + (t.value.sin() - t.value).data(); }},
    {"set_data_of_carried", kAnywhere,
     [](Trainer& t) {
       if (!t.carried.is_same(t.buffer)) {
         t.carried.set_data(t.carried.cos());
       }
     }},
    {"set_data_of_parameter", kAnywhere,
     [](Trainer& t) {
       const Tensor& weight = t.flag() ? t.net->last->weight : t.net->first->weight;
       t.kept.push_back(weight.detach());
       const Tensor scaled = weight.detach() * 0.9;
       weight.set_data(t.integer() % 2 == 0 ? scaled : scaled.t().contiguous().t());
     }},
};

const StatementKind kModesAndDraws[] = {
    {"train_or_eval", kAnywhere, [](Trainer& t) { t.net->train(t.flag()); }},
    {"evaluate", kInside,
     [](Trainer& t) {
       const torch::NoGradGuard no_grad;
       t.show(t.plain_loss());
     }},
    {"grad_mode", kForward,
     [](Trainer& t) {
       const torch::AutoGradMode mode(t.flag());
       t.value = t.value.sin();
     }},
    {"freeze_layer", kAnywhere,
     [](Trainer& t) {
       t.net->first->weight.set_requires_grad(t.flag());
       t.net->first->bias.set_requires_grad(t.flag());
     }},
    {"freeze_bias", only(kBeforeCall),
     [](Trainer& t) { t.net->last->bias.set_requires_grad(t.flag()); }},
    {"dropout_rate", kForward,
     [](Trainer& t) { t.value = torch::dropout(t.value, std::min(t.number(), 1.0), true).tanh(); }},
    {"module_options", only(kBeforeCall, kBeforeForward),
     [](Trainer& t) {
       t.net->dropout->options.p(t.number() / 4);
       if (t.net->norm) {
         t.net->norm->options.momentum(t.number() / 2);
       }
     }},
    {"noise", kForward,
     [](Trainer& t) { t.value = t.value + t.number() * torch::randn_like(t.value); }},
    {"uniform_bounds", kForward,
     [](Trainer& t) { t.value = t.value + torch::empty_like(t.value).uniform_(-1, t.number()); }},
    {"unused_draw", kAnywhere, [](Trainer&) { torch::rand({3}, torch::kDouble); }},
    {"explicit_generator", kForward,
     [](Trainer& t) { t.value = t.value * torch::rand({kWidth}, t.generator, torch::kDouble); }},
    {"choose_generator", kInside,
     [](Trainer& t) {
       const at::Generator local = at::detail::createCPUGenerator(t.call);
       t.show(torch::randn({3}, t.flag() ? local : t.generator, torch::kDouble));
     }},
    {"manual_seed", kAnywhere,
     [](Trainer& t) {
       t.show(torch::rand({2}, torch::kDouble));
       torch::manual_seed(t.integer());
       t.show(torch::rand({2}, torch::kDouble));
     }},
    {"seed_explicit_generator", kAnywhere,
     [](Trainer& t) {
       t.show(torch::rand({2}, t.generator, torch::kDouble));
       t.generator.set_current_seed(t.integer());
     }},
    {"restore_generator", kAnywhere,
     [](Trainer& t) {
       at::Generator generator = t.flag() ? t.generator : at::detail::getDefaultCPUGenerator();
       t.show(torch::randn({3}, generator, torch::kDouble));
       const Tensor state = generator.get_state();
       t.show(torch::randn({3}, generator, torch::kDouble));
       t.later([generator, state]() mutable { generator.set_state(state); });
     }},
};

}  // namespace

Kinds number_statements() { return kNumbers; }
Kinds capture_statements() { return kCaptures; }
Kinds batch_statements() { return kBatches; }
Kinds alias_statements() { return kAliases; }
Kinds mode_and_draw_statements() { return kModesAndDraws; }

}  // namespace stoker::fuzz
