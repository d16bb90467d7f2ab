// Statements that change the backward pass or the update, or that throw.

#include <torch/torch.h>

#include <stdexcept>
#include <utility>
#include <vector>

#include "statements.h"
#include "trainer.h"

namespace stoker::fuzz {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// A sine whose backward reads and changes the trainer, or throws.
struct GainedSine : torch::autograd::Function<GainedSine> {
  static Tensor forward(AutogradContext* context, const Tensor& x, Trainer* trainer, bool throws) {
    context->save_for_backward({x});
    context->saved_data["trainer"] = reinterpret_cast<int64_t>(trainer);
    context->saved_data["throws"] = throws;
    return x.sin();
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    if (context->saved_data["throws"].toBool()) {
      throw std::domain_error("from a custom backward");
    }
    auto* trainer = reinterpret_cast<Trainer*>(context->saved_data["trainer"].toInt());
    ++trainer->counter;
    return {gradients[0] * context->get_saved_variables()[0].cos() * trainer->gain, {}, {}};
  }
};

template <class Hook>
void hook_value(const Trainer& t, Hook hook) {
  if (t.value.requires_grad()) {
    t.value.register_hook(std::move(hook));
  }
}

Tensor gradient_of_weight(const Trainer& t, bool create_graph) {
  return torch::autograd::grad({t.loss}, {t.net->last->weight}, {}, true, create_graph)[0];
}

const StatementKind kAutograd[] = {
    {"hook_scales", only(kInForward, kAfterForward),
     [](Trainer& t) {
       hook_value(t, [factor = t.number()](const Tensor& gradient) { return gradient * factor; });
     }},
    {"hook_counts", only(kInForward, kAfterForward),
     [](Trainer& t) { hook_value(t, [&t](const Tensor&) { ++t.counter; }); }},
    {"hook_reads", only(kInForward, kAfterForward),
     [](Trainer& t) {
       hook_value(t, [](const Tensor& gradient) {
         return gradient / (1 + gradient.square().sum().item<double>());
       });
     }},
    {"hook_keeps", only(kInForward, kAfterForward),
     [](Trainer& t) {
       hook_value(t, [&t](const Tensor& gradient) { t.kept.push_back(gradient.detach().clone()); });
     }},
    {"lasting_hook_on_parameter", kAnywhere,
     [](Trainer& t) {
       t.gain = t.number();
       if (!std::exchange(t.has_lasting_hook, true)) {
         t.net->last->weight.register_hook([&t](const Tensor& gradient) {
           ++t.counter;
           return gradient * t.gain;
         });
       }
     }},
    {"passing_hook_on_parameter", kForward | only(kBeforeCall, kAfterForward),
     [](Trainer& t) {
       const Tensor& weight = t.net->last->weight;
       const unsigned hook = weight.register_hook([](const Tensor& g) { return g.tanh(); });
       t.at(kAfterBackward, [weight, hook] { weight.remove_hook(hook); });
     }},
    {"retain_grad", only(kInForward, kAfterForward),
     [](Trainer& t) {
       if (t.value.requires_grad()) {
         t.value.retain_grad();
         t.at(kAfterBackward, [&t, value = t.value] { t.show(value.grad()); });
       }
     }},
    {"custom_function", kForward,
     [](Trainer& t) {
       t.value = GainedSine::apply(t.value, &t, false);
       t.later([&t] { t.gain = t.number(); });
     }},
    {"local_leaf", kForward,
     [](Trainer& t) {
       const Tensor leaf = t.buffer.cos().requires_grad_();
       t.value = t.value * leaf;
       t.at(kAfterBackward, [&t, leaf] { t.show(leaf.grad()); });
     }},
    {"autograd_grad", only(kAfterForward),
     [](Trainer& t) { t.show(gradient_of_weight(t, false)); }},
    {"gradient_penalty", only(kAfterForward),
     [](Trainer& t) { t.loss = t.loss + 0.1 * gradient_of_weight(t, true).square().mean(); }},
    {"assign_gradient", only(kBackward),
     [](Trainer& t) {
       // Cloned, since `zero_grad` throws on a gradient that is a view.
       t.net->last->weight.mutable_grad() = gradient_of_weight(t, false).clone();
       t.replaced = true;
     }},
    {"backward_with_gradient", only(kBackward),
     [](Trainer& t) {
       t.loss.backward(torch::full_like(t.loss, t.number()));
       t.replaced = true;
     }},
    {"backward_to_inputs", only(kBackward),
     [](Trainer& t) {
       t.loss.backward({}, false, false, std::vector{t.net->last->weight});
       t.replaced = true;
     }},
    {"create_graph", only(kBackward),
     [](Trainer& t) {
       t.loss.backward({}, true, true);
       t.replaced = true;
     }},
    {"backward_twice", only(kBackward), [](Trainer& t) { t.loss.backward({}, true); }},
    {"backward_again_later", only(kBackward),
     [](Trainer& t) {
       t.loss.backward({}, true);
       t.replaced = true;
       t.at(kAfterBackward, [&t] { (t.loss * t.number()).backward(); });
     }},
    {"second_loss", kInside, [](Trainer& t) { t.plain_loss().backward(); }},
    {"no_backward", only(kBackward), [](Trainer& t) { t.replaced = true; }},
};

template <class Options>
void set_weight_decay(optim::OptimizerOptions& options, double decay) {
  if (auto* concrete = dynamic_cast<Options*>(&options)) {
    concrete->weight_decay(decay);
  }
}

void for_each_gradient(const Trainer& t, void (*visit)(const Tensor& parameter, double number)) {
  const torch::NoGradGuard no_grad;
  for (const Tensor& parameter : t.parameters) {
    if (parameter.grad().defined()) {
      visit(parameter, t.number());
    }
  }
}

const StatementKind kUpdates[] = {
    {"scheduler", kAnywhere, [](Trainer& t) { t.scheduler->step(); }},
    {"set_lr", kAnywhere,
     [](Trainer& t) { t.optimizer().param_groups()[0].options().set_lr(0.01 * t.number()); }},
    {"get_lr", kInside,
     [](Trainer& t) { t.show(t.buffer * t.optimizer().param_groups()[0].options().get_lr()); }},
    {"set_weight_decay", kAnywhere,
     [](Trainer& t) {
       optim::OptimizerOptions& options = t.optimizer().param_groups()[0].options();
       set_weight_decay<optim::SGDOptions>(options, 0.1 * t.number());
       set_weight_decay<optim::AdamOptions>(options, 0.1 * t.number());
       set_weight_decay<optim::AdamWOptions>(options, 0.1 * t.number());
       set_weight_decay<optim::RMSpropOptions>(options, 0.1 * t.number());
       set_weight_decay<optim::AdagradOptions>(options, 0.1 * t.number());
     }},
    {"set_momentum", kAnywhere,
     [](Trainer& t) {
       optim::OptimizerOptions& options = t.optimizer().param_groups()[0].options();
       if (auto* sgd = dynamic_cast<optim::SGDOptions*>(&options)) {
         sgd->momentum(0.4 * t.number());
       } else if (auto* adam = dynamic_cast<optim::AdamOptions*>(&options)) {
         adam->betas({0.4 * t.number(), 0.99});
       }
     }},
    {"reset_optimizer", kAnywhere,
     [](Trainer& t) {
       // Adagrad makes its state in its constructor only.
       if (t.flag() && dynamic_cast<optim::Adagrad*>(&t.optimizer()) == nullptr) {
         t.optimizer().state().clear();
       }
     }},
    {"count_optimizer_parameters", kInside,
     [](Trainer& t) { t.note(t.optimizer().param_groups()[0].params().size()); }},
    {"zero_grad", kAnywhere, [](Trainer& t) { t.zero_grad(t.flag()); }},
    {"zero_grad_of_module", kAnywhere, [](Trainer& t) { t.net->first->zero_grad(t.flag()); }},
    {"clip_grad_norm", only(kAfterBackward),
     [](Trainer& t) { t.note(nn::utils::clip_grad_norm_(t.parameters, t.number())); }},
    {"clip_grad_value", only(kAfterBackward),
     [](Trainer& t) { nn::utils::clip_grad_value_(t.parameters, 0.1 * t.number()); }},
    {"scale_gradients", only(kAfterBackward),
     [](Trainer& t) {
       for_each_gradient(t, [](const Tensor& p, double number) { p.grad().mul_(number); });
     }},
    {"replace_gradients", only(kAfterBackward),
     [](Trainer& t) {
       for_each_gradient(t, [](const Tensor& p, double) { p.mutable_grad() = p.grad().tanh(); });
     }},
    {"accumulate", only(kUpdate),
     [](Trainer& t) { t.replaced = t.accumulating = ++t.counter % 3 != 0; }},
    {"update_by_hand", only(kUpdate),
     [](Trainer& t) {
       for_each_gradient(t, [](const Tensor& p, double rate) { p.sub_(p.grad(), 0.05 * rate); });
       t.replaced = true;
     }},
    {"update_data_by_hand", only(kUpdate),
     [](Trainer& t) {
       for_each_gradient(t,
                         [](const Tensor& p, double rate) { p.data() -= 0.05 * rate * p.grad(); });
       t.replaced = true;
     }},
    {"update_with_closure", only(kUpdate),
     [](Trainer& t) {
       const Tensor loss = t.optimizers[0].step([&t] {
         ++t.counter;
         t.zero_grad(t.flag());
         Tensor inner = t.plain_loss();
         inner.backward();
         return inner;
       });
       t.show(loss.detach());
       t.replaced = true;
     }},
    {"update_twice", only(kUpdate), [](Trainer& t) { t.update(); }},
    {"choose_optimizer", only(kUpdate),
     [](Trainer& t) {
       (t.flag() ? t.optimizers.front() : t.optimizers.back()).step(nullptr);
       t.replaced = true;
     }},
};

const StatementKind kThrows[] = {
    {"throw", kInside, [](Trainer&) { throw std::domain_error("from the step"); }},
    {"throw_on_item", kInside,
     [](Trainer& t) {
       if (t.subject().sum().item<double>() > kThreshold) {
         throw std::domain_error("after a read");
       }
     }},
    {"throw_in_hook", only(kInForward, kAfterForward),
     [](Trainer& t) {
       hook_value(t, [](const Tensor&) { throw std::domain_error("from a hook"); });
     }},
    {"throw_in_custom_backward", only(kInForward),
     [](Trainer& t) { t.value = GainedSine::apply(t.value, &t, true); }},
    {"throw_in_closure", only(kUpdate),
     [](Trainer& t) {
       t.optimizers[0].step([]() -> Tensor { throw std::domain_error("from a closure"); });
     }},
    {"mismatched_shapes", kInside, [](Trainer& t) { t.show(t.buffer + t.net->last->bias); }},
    {"mismatched_shapes_caught", kInside,
     [](Trainer& t) {
       try {
         t.show(t.buffer + t.net->last->bias);
       } catch (const c10::Error&) {
         ++t.counter;
       }
     }},
    {"write_saved_tensor", only(kAfterForward), [](Trainer& t) { t.value.detach().mul_(2); }},
    {"backward_after_free", only(kAfterBackward), [](Trainer& t) { t.loss.backward(); }},
};

}  // namespace

Kinds autograd_statements() { return kAutograd; }
Kinds update_statements() { return kUpdates; }
Kinds throw_statements() { return kThrows; }

}  // namespace stoker::fuzz
