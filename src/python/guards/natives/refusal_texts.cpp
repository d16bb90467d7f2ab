// Why native code that is not listed is refused. The patterns here only choose the message, and
// allow nothing.

#include <algorithm>
#include <span>

#include "python/guards/native_rule.h"
#include "python/guards/natives.h"
#include "python/snapshot/refusal.h"
#include "python/snapshot/values.h"

namespace stoker::python {
namespace {

constexpr RefusalText kPrints{"which prints or uses a file", kDefer};
constexpr RefusalText kClock{"which uses the clock", kDefer};
constexpr RefusalText kRandom{
    "which makes a generator, or draws from one unseen",
    "Make the generator outside the function, and call its methods directly."};
constexpr RefusalText kMemory{"which reaches a tensor's memory without torch's dispatcher",
                              "Use torch ops, wrap that code in a torch.library custom op, or hand "
                              "it to stoker.defer."};
constexpr RefusalText kSeeds{"which sets or reads the seed of a generator", kOutside};
constexpr RefusalText kThreads{"which works with other threads", kDefer};
constexpr RefusalText kLock{"a lock, which a replay would not take",
                            "Take the lock around the call."};
constexpr RefusalText kStreams{"which works with other streams",
                               "Choose the stream around the call."};
constexpr RefusalText kEffects{"whose effects cannot be replayed", kOutside};
constexpr RefusalText kUnknownCode{
    "native code whose effects cannot be seen",
    "Call it outside the function, wrap it in a torch.library custom op, or hand it to "
    "stoker.defer."};
constexpr RefusalText kArray{"a NumPy array, in code that cannot be repeated",
                             "Make a tensor of it first, with torch.as_tensor."};
constexpr RefusalText kIterator{"an iterator that outlives the call", "Advance it with `next`."};
constexpr RefusalText kScript{"a TorchScript module, whose state cannot be seen",
                              "Use the module as it was before scripting."};
constexpr RefusalText kUnknownState{"a native object whose state cannot be seen",
                                    "Read it outside the function and pass what is needed."};

struct Reason {
  /// How the name starts. The first that fits decides.
  std::string_view start;
  const RefusalText& refusal_text;
};

// clang-format off
constexpr Reason kReasons[] = {
    {"torch._C.TensorBase.", kMemory}, {"torch._C.StorageBase", kMemory},
    {"torch._C._to_dlpack", kMemory}, {"torch._C._swap_tensor_impl", kMemory},
    {"torch._C.Generator.", kSeeds}, {"torch._C.PyTorchFile", kPrints}, {"torch.from_file", kPrints},
    {"torch._C.ScriptMethod", kScript}, {"torch._C.ScriptModule", kScript},
    {"torch._C._distributed_c10d.Reducer", kEffects}, {"torch._C.Future", kThreads},
    {"torch.Stream", kStreams}, {"torch.Event", kStreams}, {"torch._C._CudaStreamBase", kStreams},
    {"torch._C._CudaEventBase", kStreams}, {"torch._C._cuda_setStream", kStreams},
    {"torch._C._accelerator_setStream", kStreams},
    {"builtins.print", kPrints}, {"builtins.input", kPrints}, {"_io.", kPrints}, {"io.open", kPrints},
    {"numpy.random.", kRandom}, {"_random.", kRandom}, {"posix.urandom", kRandom},
    {"numpy.from_dlpack", kMemory},
    {"numpy.fromfile", kPrints}, {"numpy.ndarray.tofile", kPrints}, {"numpy.ndarray", kArray},
    {"time.", kClock}, {"datetime.datetime.now", kClock}, {"datetime.date.today", kClock},
    {"_thread.lock", kLock}, {"_thread.RLock", kLock}, {"_thread.", kThreads}, {"_queue.", kThreads},
};
// clang-format on

RefusalText refusal_text_for(std::string_view name, const RefusalText& otherwise) {
  const auto* found = std::ranges::find_if(
      kReasons, [name](const Reason& reason) { return name.starts_with(reason.start); });
  return found == std::end(kReasons) ? otherwise : found->refusal_text;
}

}  // namespace

RefusalText refusal_text_for_call(std::string_view name) {
  return refusal_text_for(name, kUnknownCode);
}

std::optional<RefusalText> refusal_text_for_state(PyTypeObject* type) {
  PyTypeObject* base = native_base(type);
  if (is_stateless(base)) {
    return std::nullopt;
  }
  return refusal_text_for(full_name(base),
                          base->tp_iternext != nullptr ? kIterator : kUnknownState);
}

}  // namespace stoker::python
