#include "jit/compiler.h"

#include <llvm-c/Target.h>
#include <llvm/Analysis/TargetTransformInfo.h>
#include <llvm/IR/DiagnosticInfo.h>
#include <llvm/IR/DiagnosticPrinter.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Module.h>
#include <llvm/IR/Verifier.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Pass.h>
#include <llvm/Support/BuryPointer.h>
#include <llvm/Target/TargetMachine.h>
#include <llvm/Transforms/Scalar.h>

#include <array>
#include <mutex>
#include <utility>

#include "jit/llvm_failures.h"
#include "jit/llvm_version.h"
#include "jit/vector_builder.h"
#include "support/check.h"

namespace stoker::jit {
namespace {

struct Machine {
  const char* triple;
  const char* cpu;
  const char* features;
};

/// By `Isa`. Generic processors, so that a cached kernel serves every machine of its kind.
constexpr std::array<Machine, 5> kMachines{{
    {"x86_64-unknown-linux-gnu", "x86-64-v2", ""},
    {"x86_64-unknown-linux-gnu", "x86-64-v3", ""},
    {"x86_64-unknown-linux-gnu", "x86-64-v4", "-prefer-256-bit"},
    {"aarch64-unknown-linux-gnu", "generic", "+neon"},
    // The first whose kernels take more than 4 KiB of arguments. The driver compiles it for later
    // GPUs.
    {"nvptx64-nvidia-cuda", "sm_70", "+ptx81"},
}};

void initialize_llvm() {
  LLVMInitializeX86TargetInfo();
  LLVMInitializeX86Target();
  LLVMInitializeX86TargetMC();
  LLVMInitializeX86AsmPrinter();
  LLVMInitializeAArch64TargetInfo();
  LLVMInitializeAArch64Target();
  LLVMInitializeAArch64TargetMC();
  LLVMInitializeAArch64AsmPrinter();
  LLVMInitializeNVPTXTargetInfo();
  LLVMInitializeNVPTXTarget();
  LLVMInitializeNVPTXTargetMC();
  LLVMInitializeNVPTXAsmPrinter();
}

std::unique_ptr<llvm::TargetMachine> make_machine(const Target& target) {
  static std::once_flag once;
  std::call_once(once, initialize_llvm);
  const Machine& machine = kMachines.at(static_cast<size_t>(target.isa));
  const TargetTriple triple(machine.triple);
  std::string error;
  const llvm::Target* found = llvm::TargetRegistry::lookupTarget(triple, error);
  STOKER_ASSERT(found != nullptr, error);
  llvm::TargetOptions options;
  options.AllowFPOpFusion = llvm::FPOpFusion::Strict;
  return std::unique_ptr<llvm::TargetMachine>(found->createTargetMachine(
      triple, machine.cpu, machine.features, options, llvm::Reloc::PIC_, llvm::CodeModel::Small));
}

/// Without a handler, LLVM prints an error and exits.
void collect_error(const llvm::DiagnosticInfo* info, void* errors) {
  if (info->getSeverity() == llvm::DS_Error) {
    llvm::raw_string_ostream stream(*static_cast<std::string*>(errors));
    llvm::DiagnosticPrinterRawOStream printer(stream);
    info->print(printer);
  }
}

struct Unit {
  llvm::LLVMContext context;
  llvm::Module module;
  std::string errors;

  explicit Unit(const std::string& symbol) : module(symbol, context) {
    context.setDiscardValueNames(true);
    context.setDiagnosticHandlerCallBack(collect_error, &errors);
  }

  void fill(const llvm::TargetMachine& machine, const Target& target, const Emitter& emit) {
    module.setTargetTriple(TargetTriple(machine.getTargetTriple().str()));
    module.setDataLayout(machine.createDataLayout());
    VectorBuilder builder(module, target);
    emit(builder);
    STOKER_ASSERT(module.getFunction(module.getName()) != nullptr, "the emitter began no kernel");
  }
};

}  // namespace

struct LlvmCompiler::Pipeline {
  std::unique_ptr<llvm::TargetMachine> machine;
  llvm::SmallString<0> code;
  llvm::raw_svector_ostream stream{code};
  llvm::legacy::PassManager passes;

  /// No constructor, since one that throws destroys the members. See Note [Surviving LLVM].
  void set_up(const Target& target, Output output) {
    machine = make_machine(target);
    // Without this, passes take the target to have no masked loads and no addressing modes.
    passes.add(llvm::createTargetTransformInfoWrapperPass(machine->getTargetIRAnalysis()));
    passes.add(llvm::createEarlyCSEPass());
    passes.add(llvm::createLICMPass());
    passes.add(llvm::createDeadCodeEliminationPass());
    const auto file = output == Output::Object ? llvm::CodeGenFileType::ObjectFile
                                               : llvm::CodeGenFileType::AssemblyFile;
    const bool failed = machine->addPassesToEmitFile(passes, stream, nullptr, file);
    STOKER_ASSERT(!failed, "LLVM cannot emit code for ", target.name);
  }

  std::string run(Unit& unit) {
    llvm::raw_string_ostream faults(unit.errors);
    STOKER_ASSERT(!llvm::verifyModule(unit.module, &faults), unit.errors);
    code.clear();
    passes.run(unit.module);
    STOKER_ASSERT(unit.errors.empty(), unit.errors);
    return std::string(code);
  }
};

LlvmCompiler::LlvmCompiler(const Target& target, Output output)
    : target_(target), output_(output) {}

LlvmCompiler::~LlvmCompiler() = default;

std::string LlvmCompiler::compile(const std::string& symbol, const Emitter& emit) {
  std::string code;
  enter_llvm([&] {
    std::unique_ptr<Unit> unit;
    try {
      if (!pipeline_) {
        pipeline_ = std::make_unique<Pipeline>();
        pipeline_->set_up(target_, output_);
      }
      unit = std::make_unique<Unit>(symbol);
      unit->fill(*pipeline_->machine, target_, emit);
      code = pipeline_->run(*unit);
    } catch (...) {
      // See Note [Surviving LLVM].
      llvm::BuryPointer(std::move(pipeline_));
      llvm::BuryPointer(std::move(unit));
      throw;
    }
  });
  return code;
}

std::string assembly(const Target& target, const Emitter& emit, const std::string& symbol) {
  return LlvmCompiler(target, LlvmCompiler::Output::Assembly).compile(symbol, emit);
}

}  // namespace stoker::jit
