#pragma once

// Ordinary libtorch training steps, written with no compiler in mind.

#include <torch/torch.h>

#include <cmath>
#include <functional>
#include <memory>
#include <numbers>
#include <string>
#include <vector>

namespace workloads {

namespace nn = torch::nn;
namespace optim = torch::optim;
using torch::Tensor;

using Batch = std::vector<Tensor>;
/// Trains on one batch, and returns the loss.
using Step = std::function<Tensor(const Batch&)>;

struct Workload {
  std::shared_ptr<nn::Module> model;
  std::shared_ptr<optim::Optimizer> optimizer;
  Step step;
  std::function<Batch()> draw_batch;
};

inline nn::Sequential three_layers(int64_t inputs, int64_t outputs) {
  return nn::Sequential(nn::Linear(inputs, 64), nn::Tanh(), nn::Linear(64, 64), nn::Tanh(),
                        nn::Linear(64, outputs));
}

/// Regression with three layers of width 64.
inline Workload mlp() {
  nn::Sequential net = three_layers(64, 64);
  const auto adam = std::make_shared<optim::Adam>(net->parameters(), 1e-3);
  const auto step = [=](const Batch& batch) mutable {
    adam->zero_grad();
    const Tensor loss = torch::mse_loss(net->forward(batch[0]), batch[1]);
    loss.backward();
    adam->step();
    return loss.detach();
  };
  const auto draw_batch = [] { return Batch{torch::randn({64, 64}), torch::randn({64, 64})}; };
  return {net.ptr(), adam, step, draw_batch};
}

struct ActorCritic : nn::Module {
  nn::Sequential actor = register_module("actor", three_layers(17, 6));
  nn::Sequential critic = register_module("critic", three_layers(17, 1));
  Tensor log_std = register_parameter("log_std", torch::zeros(6));
};

/// `nn::utils::clip_grad_norm_` also reads the norm with `item()`, which a pure step cannot do.
inline void clip_gradients(const std::vector<Tensor>& parameters, double max_norm) {
  std::vector<Tensor> norms;
  for (const Tensor& parameter : parameters) {
    norms.push_back(parameter.grad().norm());
  }
  const Tensor scale = (max_norm / (torch::stack(norms).norm() + 1e-6)).clamp_max(1.0);
  for (const Tensor& parameter : parameters) {
    parameter.grad().mul_(scale);
  }
}

/// One minibatch update of a Gaussian policy, as `ppo` in benchmarks/workloads.py.
inline Workload ppo() {
  const auto net = std::make_shared<ActorCritic>();
  const auto adam = std::make_shared<optim::Adam>(net->parameters(), 3e-4);
  const auto step = [=](const Batch& batch) {
    const Tensor& observation = batch[0];
    const Tensor& action = batch[1];
    const Tensor& old_log_prob = batch[2];
    const Tensor& advantage = batch[3];
    const Tensor& returns = batch[4];
    const double log_sqrt_two_pi = 0.5 * std::log(2 * std::numbers::pi);

    adam->zero_grad();
    const Tensor mean = net->actor->forward(observation);
    const Tensor scale = net->log_std.exp().expand_as(mean);
    const Tensor log_prob =
        -(action - mean).pow(2) / (2 * scale.pow(2)) - scale.log() - log_sqrt_two_pi;
    const Tensor entropy = 0.5 + log_sqrt_two_pi + scale.log();
    const Tensor ratio = (log_prob.sum(1) - old_log_prob).exp();
    const Tensor gain = (advantage - advantage.mean()) / (advantage.std() + 1e-8);
    const Tensor surrogate = torch::min(gain * ratio, gain * ratio.clamp(0.8, 1.2)).mean();
    const Tensor value = torch::mse_loss(net->critic->forward(observation).squeeze(1), returns);
    const Tensor loss = 0.5 * value - surrogate - 0.01 * entropy.sum(1).mean();
    loss.backward();
    clip_gradients(net->parameters(), 0.5);
    adam->step();
    return loss.detach();
  };
  const auto draw_batch = [] {
    return Batch{torch::randn({64, 17}), torch::randn({64, 6}), torch::randn(64) - 8,
                 torch::randn(64), torch::randn(64)};
  };
  return {net, adam, step, draw_batch};
}

inline nn::Sequential conv_and_norm(int64_t from, int64_t to, int64_t size, int64_t stride) {
  const auto options =
      nn::Conv2dOptions(from, to, size).stride(stride).padding(size / 2).bias(false);
  return nn::Sequential(nn::Conv2d(options), nn::BatchNorm2d(to));
}

struct ResidualBlock : nn::Module {
  ResidualBlock(int64_t from, int64_t to, int64_t stride)
      : first(register_module("first", conv_and_norm(from, to, 3, stride))),
        second(register_module("second", conv_and_norm(to, to, 3, 1))) {
    if (from != to || stride != 1) {
      shortcut = register_module("shortcut", conv_and_norm(from, to, 1, stride));
    }
  }

  Tensor forward(const Tensor& x) {
    const Tensor y = second->forward(first->forward(x).relu());
    return (y + (shortcut ? shortcut->forward(x) : x)).relu();
  }

  nn::Sequential first;
  nn::Sequential second;
  nn::Sequential shortcut = nullptr;
};

/// ResNet-8 on 32 images of CIFAR's size.
inline Workload convnet() {
  nn::Sequential net = conv_and_norm(3, 16, 3, 1);
  net->push_back(nn::ReLU());
  net->push_back(std::make_shared<ResidualBlock>(16, 16, 1));
  net->push_back(std::make_shared<ResidualBlock>(16, 32, 2));
  net->push_back(std::make_shared<ResidualBlock>(32, 64, 2));
  net->push_back(nn::AdaptiveAvgPool2d(1));
  net->push_back(nn::Flatten());
  net->push_back(nn::Linear(64, 10));
  const auto sgd = std::make_shared<optim::SGD>(
      net->parameters(), optim::SGDOptions(0.01).momentum(0.9).weight_decay(5e-4));
  const auto step = [=](const Batch& batch) mutable {
    sgd->zero_grad();
    const Tensor loss = nn::functional::cross_entropy(net->forward(batch[0]), batch[1]);
    loss.backward();
    sgd->step();
    return loss.detach();
  };
  const auto draw_batch = [] {
    return Batch{torch::randn({32, 3, 32, 32}), torch::randint(10, {32}, torch::kLong)};
  };
  return {net.ptr(), sgd, step, draw_batch};
}

struct Tagger : nn::Module {
  static constexpr int64_t kVocabulary = 1024;
  static constexpr int64_t kTags = 16;
  static constexpr int64_t kLength = 64;
  static constexpr int64_t kWidth = 256;

  Tagger() {
    for (int i = 0; i < 4; ++i) {
      layers->push_back(nn::TransformerEncoderLayer(
          nn::TransformerEncoderLayerOptions(kWidth, 4).dim_feedforward(4 * kWidth)));
    }
  }

  /// `tokens` has a column for each sequence, since libtorch's layers put the batch second.
  Tensor forward(const Tensor& tokens) {
    return head(layers->forward(embedding(tokens) + positions));
  }

  nn::Embedding embedding = register_module("embedding", nn::Embedding(kVocabulary, kWidth));
  Tensor positions = register_parameter("positions", 0.02 * torch::randn({kLength, 1, kWidth}));
  nn::Sequential layers = register_module("layers", nn::Sequential());
  nn::Linear head = register_module("head", nn::Linear(kWidth, kTags));
};

/// Four encoder layers, with their default dropout, that tag each token of 8 sequences.
inline Workload transformer() {
  const auto net = std::make_shared<Tagger>();
  const auto adamw = std::make_shared<optim::AdamW>(net->parameters(), 3e-4);
  const auto step = [=](const Batch& batch) {
    adamw->zero_grad();
    const Tensor logits = net->forward(batch[0]);
    const Tensor loss = nn::functional::cross_entropy(logits.flatten(0, 1), batch[1].flatten());
    loss.backward();
    adamw->step();
    return loss.detach();
  };
  const auto draw_batch = [] {
    return Batch{torch::randint(Tagger::kVocabulary, {Tagger::kLength, 8}, torch::kLong),
                 torch::randint(Tagger::kTags, {Tagger::kLength, 8}, torch::kLong)};
  };
  return {net, adamw, step, draw_batch};
}

struct GraphNetwork : nn::Module {
  static constexpr int64_t kAtoms = 16;
  static constexpr int64_t kWidth = 64;

  GraphNetwork() {
    for (int i = 0; i < 3; ++i) {
      layers.push_back(register_module("layer" + std::to_string(i), nn::Linear(kWidth, kWidth)));
    }
  }

  Tensor forward(const Tensor& atoms, const Tensor& sources, const Tensor& targets) {
    Tensor h = embedding(atoms);
    for (nn::Linear& layer : layers) {
      const Tensor messages =
          torch::zeros_like(h).index_add(0, targets, h.index_select(0, sources));
      h = h + layer(torch::layer_norm(h + messages, {kWidth})).relu();
    }
    return head(h).squeeze(1);
  }

  nn::Embedding embedding = register_module("embedding", nn::Embedding(kAtoms, kWidth));
  std::vector<nn::Linear> layers;
  nn::Linear head = register_module("head", nn::Linear(kWidth, 1));
};

/// Message passing on a graph with new numbers of nodes and of edges at each step.
inline Workload graphs() {
  const auto net = std::make_shared<GraphNetwork>();
  const auto adam = std::make_shared<optim::Adam>(net->parameters(), 1e-3);
  const auto step = [=](const Batch& batch) {
    adam->zero_grad();
    const Tensor loss = torch::mse_loss(net->forward(batch[0], batch[1], batch[2]), batch[3]);
    loss.backward();
    adam->step();
    return loss.detach();
  };
  const auto draw_batch = [] {
    const auto nodes = torch::randint(100, 300, {}).item<int64_t>();
    const auto edges = torch::randint(300, 700, {}).item<int64_t>();
    return Batch{torch::randint(GraphNetwork::kAtoms, {nodes}, torch::kLong),
                 torch::randint(nodes, {edges}, torch::kLong),
                 torch::randint(nodes, {edges}, torch::kLong), torch::randn(nodes)};
  };
  return {net, adam, step, draw_batch};
}

}  // namespace workloads
