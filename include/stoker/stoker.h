#pragma once

// Compiles libtorch code: a whole training step, or a forward whose outputs need gradients.
//
//   auto step = stoker::compile(
//       [&](torch::Tensor x, torch::Tensor y) {
//         adam.zero_grad();
//         auto loss = torch::mse_loss(net->forward(x), y);
//         loss.backward();
//         adam.step();
//         return loss.detach();
//       });
//
// The function runs on every call, so it may read and change whatever it likes. Its tensor ops are
// held back, and then run as one program.

#include <stoker/compiled_autograd.h>
#include <stoker/detail/flat.h>
#include <stoker/errors.h>
#include <stoker/export.h>
#include <stoker/stats.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <source_location>
#include <string>
#include <string_view>
#include <vector>

namespace torch::nn {
class Module;
}
namespace torch::optim {
class Optimizer;
}

namespace stoker {

/// A module holder such as `torch::nn::Linear`, a shared pointer, or the address of a module that
/// outlives the compiled function.
struct ModuleRef {
  template <class Holder>
    requires requires(const Holder& holder) { holder.ptr(); }
  ModuleRef(const Holder& holder) : pointer(holder.ptr()) {}
  template <class Module>
  ModuleRef(std::shared_ptr<Module> module) : pointer(std::move(module)) {}
  ModuleRef(torch::nn::Module* module) : pointer(std::shared_ptr<void>(), module) {}

  std::shared_ptr<torch::nn::Module> pointer;
};

struct Options {
  /// The modules and the optimizers that the function uses. They give an exported file its names,
  /// and a pure function may depend on them. Optimizers must outlive the function.
  std::vector<ModuleRef> modules = {};
  std::vector<torch::optim::Optimizer*> optimizers = {};
  /// Throw `Unsupported` where the function would otherwise run eagerly.
  bool fullgraph = false;
  /// "eager" or "fast". Both draw eager's exact random numbers.
  std::string rng = "eager";
  /// From 1 to 0: trades the bytes that a pure step or forward saves for recomputation.
  double memory_budget = 1.0;
  std::string backend = "auto";
  /// A promise that the function depends on nothing but its arguments, the contents of tensors, and
  /// `modules` and `optimizers`, and that it changes only tensors. Replays then skip its code.
  bool pure = false;
};

namespace detail {

/// One call, with the types of its arguments and result hidden.
class Invocation {
 public:
  /// Runs the user's code and keeps the result.
  virtual void run() = 0;
  virtual void write_result(Flat& flat) const = 0;
  virtual void read_result(Reader& reader) = 0;

  Flat arguments;

 protected:
  ~Invocation() = default;
};

/// Runs the user's code on the arguments in the reader, and appends its result.
using Rerun = std::function<void(Reader, Flat&)>;

void defer(std::function<void(Reader&)> work, Flat arguments);

/// A pointer into a tensor may be taken long before a function is compiled, and used inside it. So
/// they are watched for from the start of any program that includes this file.
struct PointerWatch {
  PointerWatch();
};
#ifndef STOKER_IMPLEMENTATION
[[gnu::init_priority(101)]] inline const PointerWatch kPointerWatch;
#endif

class CompiledBase {
 public:
  /// How much is replayed, what keeps the rest from it, and why the latest recordings happened.
  /// `kernels` adds every program with its kernels.
  std::string explain(bool kernels = false) const;
  /// The IR text of the latest program at one of the stages "captured", "joint", "forward",
  /// "backward" and "optimized". Throws `std::invalid_argument` if there is no such graph.
  std::string graph(std::string_view stage = "optimized") const;
  /// Writes an HTML page on the most replayed program: source lines, kernels, time and memory.
  void report(const std::string& path) const;
  Stats stats() const;
  /// Writes the program that the next call would run, with its state, to a file that `stoker::load`
  /// opens. Throws `std::invalid_argument`, saying why, if no single program covers all its calls.
  void export_to(const std::filesystem::path& path) const;

  class Host;

 protected:
  CompiledBase(Options options, Rerun rerun, const std::source_location& where);

  void call(Invocation& invocation) const;

 private:
  std::shared_ptr<Host> host_;
};

}  // namespace detail

template <class Signature>
class Compiled;

/// A compiled function. Copies share their programs, and it may be called from several threads.
template <class Result, class... Parameters>
class Compiled<Result(Parameters...)> : public detail::CompiledBase {
  static_assert(!std::is_reference_v<Result>, "A compiled function returns its result by value.");
  static_assert((std::is_convertible_v<const std::decay_t<Parameters>&, Parameters> && ...),
                "A compiled function takes its arguments by value or by const reference.");

 public:
  using Function = std::function<Result(Parameters...)>;

  /// Throws `std::invalid_argument`, naming the value, for a wrong option.
  explicit Compiled(Function function, Options options = {},
                    const std::source_location& where = std::source_location::current())
      : Compiled(std::make_shared<const Function>(std::move(function)), std::move(options), where) {
  }

  Result operator()(const std::decay_t<Parameters>&... arguments) const {
    Call invocation(*function_, arguments...);
    call(invocation);
    if constexpr (!std::is_void_v<Result>) {
      return *std::move(invocation.result);
    }
  }

 private:
  using Kept = std::conditional_t<std::is_void_v<Result>, std::tuple<>, std::decay_t<Result>>;
  using Arguments = std::tuple<std::decay_t<Parameters>...>;

  template <class Tuple>
  static Kept apply(const Function& function, const Tuple& arguments) {
    if constexpr (std::is_void_v<Result>) {
      std::apply(function, arguments);
      return {};
    } else {
      return std::apply(function, arguments);
    }
  }

  struct Call final : detail::Invocation {
    explicit Call(const Function& function, const std::decay_t<Parameters>&... given)
        : function(function), given(given...) {
      detail::flatten(arguments, given...);
    }

    void run() override { result = Compiled::apply(function, given); }
    void write_result(detail::Flat& flat) const override { detail::flatten(flat, *result); }
    void read_result(detail::Reader& reader) override {
      result = detail::Codec<Kept>::read(reader);
    }

    const Function& function;
    std::tuple<const std::decay_t<Parameters>&...> given;
    std::optional<Kept> result;
  };

  static detail::Rerun rerun_of(std::shared_ptr<const Function> function) {
    if (!*function) {
      throw std::invalid_argument("stoker::compile: the function is empty");
    }
    return [function = std::move(function)](detail::Reader reader, detail::Flat& result) {
      detail::flatten(result, Compiled::apply(*function, detail::Codec<Arguments>::read(reader)));
    };
  }

  Compiled(std::shared_ptr<const Function> function, Options options,
           const std::source_location& where)
      : CompiledBase(std::move(options), rerun_of(function), where),
        function_(std::move(function)) {}

  std::shared_ptr<const Function> function_;
};

/// For a generic lambda, name the signature: `stoker::Compiled<Tensor(Tensor)> f(lambda, options)`.
template <class Callable>
auto compile(Callable callable, Options options = {},
             const std::source_location& where = std::source_location::current()) {
  return [&]<class Signature>(std::function<Signature> function) {
    return Compiled<Signature>(std::move(function), std::move(options), where);
  }(std::function(std::move(callable)));
}

/// Inside a compiled function: runs `work(arguments...)` after every call, replays included, with
/// that call's tensors. By then the function's local variables are gone, so `work` must capture
/// none: pass those as arguments. Elsewhere it runs at once.
template <class Work, class... Arguments>
void defer(Work work, const Arguments&... arguments) {
  detail::Flat flat;
  detail::flatten(flat, arguments...);
  detail::defer(
      [work = std::move(work)](detail::Reader& reader) mutable {
        std::apply(work, detail::Codec<std::tuple<Arguments...>>::read(reader));
      },
      std::move(flat));
}

}  // namespace stoker
