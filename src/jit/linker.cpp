#include "jit/linker.h"

#include <c10/util/Half.h>
#include <llvm/ExecutionEngine/Orc/ObjectLinkingLayer.h>
#include <llvm/Object/ObjectFile.h>
#include <llvm/Support/BuryPointer.h>
#include <unistd.h>

#include <cmath>
#include <cstring>
#include <fstream>
#include <utility>

#include "jit/llvm_failures.h"
#include "jit/llvm_version.h"
#include "support/check.h"
#include "support/environment.h"

namespace stoker::jit {
namespace {

namespace orc = llvm::orc;

void require(llvm::Error error) {
  if (error) {
    throw InternalError("LLVM could not link a kernel: " + llvm::toString(std::move(error)));
  }
}

template <class T>
T require(llvm::Expected<T> result) {
  require(result.takeError());
  return std::move(*result);
}

float widen_f16(uint32_t bits) { return c10::Half(bits, c10::Half::from_bits()); }
uint32_t narrow_f16(float x) { return c10::Half(x).x; }

/// All that a kernel may call. Nothing is looked up by name in the process, where libm need not be
/// visible.
orc::SymbolMap callees(orc::ExecutionSession& session) {
  orc::SymbolMap symbols;
  const auto add = [&](const std::string& name, auto* function) {
    symbols[session.intern(name)] = {orc::ExecutorAddr::fromPtr(function),
                                     llvm::JITSymbolFlags::Exported};
  };
  const auto binary = [&](const std::string& name, float (*narrow)(float, float),
                          double (*wide)(double, double)) {
    add(name + "f", narrow);
    add(name, wide);
  };
  add("sin", static_cast<double (*)(double)>(::sin));
  add("cos", static_cast<double (*)(double)>(::cos));
  add("erf", static_cast<double (*)(double)>(::erf));
  binary("pow", ::powf, ::pow);
  binary("atan2", ::atan2f, ::atan2);
  binary("fmod", ::fmodf, ::fmod);
  add("fmaf", &::fmaf);
  add("fma", static_cast<double (*)(double, double, double)>(::fma));
  add("memcpy", &::memcpy);
  add("memmove", &::memmove);
  add("memset", &::memset);
  add("stoker_widen_f16", &widen_f16);
  add("stoker_narrow_f16", &narrow_f16);
  return symbols;
}

/// The place and the format are fixed by `perf`.
void add_to_perf_map(llvm::MemoryBufferRef object, orc::ExecutorAddr address,
                     std::string_view name) {
  const auto file = require(llvm::object::ObjectFile::createObjectFile(object));
  uint64_t bytes = 0;
  for (const llvm::object::SectionRef& section : file->sections()) {
    bytes += section.isText() ? section.getSize() : 0;
  }
  std::ofstream(concat("/tmp/perf-", getpid(), ".map"), std::ios::app)
      << std::hex << address.getValue() << ' ' << bytes << ' ' << name << '\n';
}

}  // namespace

struct Linker::Session {
  /// Works on the calling thread and starts none, which makes it safe to fork.
  orc::ExecutionSession session{require(orc::SelfExecutorProcessControl::Create(
      nullptr, std::make_unique<orc::InPlaceTaskDispatcher>()))};
  orc::ObjectLinkingLayer layer{session};
  orc::JITDylib& library = session.createBareJITDylib("kernels");
  bool perf_map = env_flag("STOKER_PERF_MAP");
  std::string errors;

  /// No constructor, since one that throws destroys the members. See Note [Surviving LLVM].
  void set_up() {
    session.setErrorReporter(
        [this](llvm::Error error) { errors += llvm::toString(std::move(error)) + ". "; });
    require(library.define(orc::absoluteSymbols(callees(session))));
  }

  void* link(std::string_view object, const std::string& symbol, std::string_view name) {
    require(layer.add(library, llvm::MemoryBuffer::getMemBufferCopy(object)));
    auto found = session.lookup({&library}, symbol);
    if (!found) {
      require(llvm::createStringError(errors + llvm::toString(found.takeError())));
    }
    if (perf_map) {
      add_to_perf_map({object, symbol}, found->getAddress(), name);
    }
    return found->getAddress().toPtr<void*>();
  }
};

Linker::Linker() = default;

Linker::~Linker() {
  if (session_) {
    llvm::consumeError(session_->session.endSession());
  }
}

void* Linker::link(std::string_view object, const std::string& symbol, std::string_view name) {
  void* address = nullptr;
  enter_llvm([&] {
    try {
      if (!session_) {
        session_ = std::make_unique<Session>();
        session_->set_up();
      }
      address = session_->link(object, symbol, name);
    } catch (...) {
      // See Note [Surviving LLVM]. The kernels that it has linked stay where they are.
      llvm::BuryPointer(std::move(session_));
      throw;
    }
  });
  return address;
}

}  // namespace stoker::jit
