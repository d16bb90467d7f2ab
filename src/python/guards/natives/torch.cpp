// torch's native code. See Note [Native code].

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <array>
#include <regex>
#include <string>
#include <unordered_set>

#include <ATen/DeviceAccelerator.h>
#include "capture/recording.h"
#include "python/guards/native_rule.h"
#include "python/guards/size_reads.h"
#include "python/snapshot/tensors.h"
#include "support/check.h"

namespace stoker::python {
namespace {

using namespace std::string_view_literals;

/// Ops may be registered at any time, so a name that is missing is looked for afresh.
bool is_dispatched(const std::string& op) {
  // Before torch 2.13, these questions about a tensor's metadata are known only to TorchScript.
  static std::unordered_set<std::string> known{"aten::dim", "aten::get_device",
                                               "aten::is_contiguous", "aten::numel"};
  if (!known.contains(op)) {
    for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
      known.insert(name.name);
    }
  }
  return known.contains(op);
}

Continuation makes_list(const NativeCall& call) {
  if (is_tensor(call[0])) {
    check_contents(call[0]);
  }
  return kNative;
}

Continuation reads_classes_of_items(const NativeCall& call) {
  for (PyObject* operand : call.operands) {
    const bool is_sequence = PyTuple_CheckExact(operand) || PyList_CheckExact(operand);
    call.reader.use(operand, is_sequence ? Depth::kItems : Depth::kDeep);
    for (const py::handle item : is_sequence ? members_of(operand) : py::list()) {
      call.reader.use(item.ptr(), Depth::kClass);
    }
  }
  return kNative;
}

/// The tensor may share the memory of an array among the operands.
Continuation wraps_array(const NativeCall& call) {
  reads<Depth::kDeep>(call);
  for (PyObject* operand : call.operands) {
    if (is_array(operand)) {
      call.reader.tape().note_shared_array(operand);
    }
  }
  return kNative;
}

template <Measure measure>
Continuation measures(const NativeCall& call) {
  reads<Depth::kDeep>(call);
  if (!call.is_open && call.size() <= 2) {
    read_sizes(call.reader.tape(), call[0], measure, call.size() == 2 ? call[1] : Py_None);
  }
  return call.is_open ? kNative : kDirect;
}

Continuation counts_elements(const NativeCall& call) {
  reads<Depth::kDeep>(call);
  if (!call.is_open) {
    read_element_count(call.reader.tape(), call[0]);
  }
  return call.is_open ? kNative : kDirect;
}

constexpr const char* kOffset = "storage_offset";
constexpr const char* kIsView = "_is_view";

/// The guards on a tensor leave out where it starts in its storage, and whether it is a view.
template <const char* const& property>
Continuation reads_position(const NativeCall& call) {
  call.reader.guard_property_of_aliases(call[0], property);
  return reads<Depth::kDeep>(call);
}

/// With `count` operands, one is an offset from the start of a storage.
template <size_t count>
Continuation takes_offset(const NativeCall& call) {
  for (PyObject* operand : call.size() >= count ? call.operands : Operands()) {
    call.reader.guard_property_of_aliases(operand, kOffset);
  }
  return reads<Depth::kDeep>(call);
}

Continuation retains_gradient(const NativeCall& call) {
  if (is_tensor(call[0]) && has_history(call[0]) && call.reader.find(call[0]) != kNoEntry) {
    call.reader.refuse(concat("it calls retain_grad on ", call.reader.mention(call[0]),
                              ", which outlives the call"),
                       kOutside);
  }
  return kNative;
}

/// A checkpoint sets a state that `get_state` gave it. The recorder places draws by their states,
/// so it could not tell any other from one that happened to be equal.
Continuation restores_generator(const NativeCall& call) {
  if (call.reader.find(call[1]) != kNoEntry || !note_generator_restored(call[0], call[1])) {
    return refuses(call);
  }
  return kNative;
}

Continuation runs_backward(const NativeCall& call) {
  call.reader.use_tensor_hooks();
  return reads<Depth::kDeep>(call);
}

/// A checkpoint's hooks count too: it recomputes from the state that it finds in the backward pass.
Continuation sets_saved_tensor_hooks(const NativeCall& call) {
  call.reader.set_saved_tensor_hooks = true;
  return calls_back(call);
}

Continuation applies_function(const NativeCall& call) {
  static const std::array methods = {intern("forward"), intern("setup_context"), intern("backward"),
                                     intern("vjp")};
  for (PyObject* name : methods) {
    call.reader.get_attribute(call[0], name);
    note_callback(call.reader, peek_attribute(call[0], name).ptr());
  }
  // The arguments go to Python code as they are, and so do the results.
  return reads<Depth::kClass>(call);
}

/// The operand is a stream or the index of a device. With none, it is the current device.
Continuation synchronizes(const NativeCall& call) {
  if (const auto type =
          call.name.ends_with("_cuda_synchronize") ? at::kCUDA : at::getAccelerator()) {
    const py::object index =
        call.size() == 0 ? py::int_(-1) : py::getattr(call[0], "device_index", call[0]);
    capture::note_synchronization({*type, index.cast<c10::DeviceIndex>()});
  }
  return reads<Depth::kDeep>(call);
}

Continuation reads_multithreading(const NativeCall& call) {
  capture::restore_multithreading();
  return reads_setting(call);
}

/// Each setter, and the getter of what it sets.
constexpr std::pair<std::string_view, const char*> kSetters[] = {
    {"set_autocast_dtype", "get_autocast_dtype"},
    {"set_autocast_cache_enabled", "is_autocast_cache_enabled"},
    {"set_anomaly_enabled", "is_anomaly_enabled"},
    {"set_anomaly_enabled", "is_anomaly_check_nan_enabled"},
    {"set_num_threads", "get_num_threads"},
    {"_accelerator_exchangeDevice", "_accelerator_getDeviceIndex"},
    {"_accelerator_maybeExchangeDevice", "_accelerator_getDeviceIndex"},
    {"_accelerator_setDeviceIndex", "_accelerator_getDeviceIndex"},
    {"_cuda_exchangeDevice", "_cuda_getDevice"},
    {"_cuda_maybeExchangeDevice", "_cuda_getDevice"},
    {"_cuda_setDevice", "_cuda_getDevice"},
    {"_set_check_sparse_tensor_invariants", "_check_sparse_tensor_invariants"},
    {"_set_cudnn_allow_tf32", "_get_cudnn_allow_tf32"},
    {"_set_cudnn_benchmark", "_get_cudnn_benchmark"},
    {"_set_cudnn_depthwise_kernel", "_get_cudnn_depthwise_kernel"},
    {"_set_cudnn_deterministic", "_get_cudnn_deterministic"},
    {"_set_cudnn_enabled", "_get_cudnn_enabled"},
    {"_set_deterministic_algorithms", "_get_deterministic_algorithms"},
    {"_set_deterministic_algorithms", "_get_deterministic_algorithms_warn_only"},
    {"_set_float32_matmul_precision", "_get_float32_matmul_precision"},
    {"_set_fp32_precision_setter", "_get_fp32_precision_getter"},
    {"_set_mkldnn_deterministic", "_get_mkldnn_deterministic"},
    {"_set_mkldnn_enabled", "_get_mkldnn_enabled"},
    {"_set_onednn_allow_tf32", "_get_onednn_allow_tf32"},
    {"_set_multithreading_enabled", "_is_multithreading_enabled"},
    {"_set_sdp_priority_order", "_get_sdp_priority_order"},
    {"_set_sdp_use_cudnn", "_get_cudnn_sdp_enabled"},
    {"_set_sdp_use_flash", "_get_flash_sdp_enabled"},
    {"_set_sdp_use_math", "_get_math_sdp_enabled"},
    {"_set_sdp_use_mem_efficient", "_get_mem_efficient_sdp_enabled"},
    {"_set_sdp_use_overrideable", "_get_overrideable_sdp_enabled"},
    {"_set_view_replay_enabled", "_is_view_replay_enabled"},
};

std::string_view last_part(std::string_view name) { return name.substr(name.rfind('.') + 1); }

bool is_low_precision(PyObject* name) {
  constexpr std::array kNames = {"high"sv, "medium"sv, "tf32"sv, "bf16"sv};
  return std::ranges::count(kNames, text_of(name)) != 0;
}

/// The kernels that a replay leaves to ATen compute in the caller's precision.
void keep_callers_precision(const NativeCall& call) {
  constexpr const char* kGetter = "_get_fp32_precision_getter";
  if (text_of(call[0]) == "cuda" || is_low_precision(call[call.size() - 1])) {
    return;
  }
  Snapshot& snapshot = call.reader.snapshot();
  const py::object getter = py::module_::import("torch._C").attr(kGetter);
  for (const char* op : {"matmul", "conv", "rnn"}) {
    const py::tuple which = py::make_tuple("mkldnn", op);
    call.reader.guard_result(getter.ptr(), concat("torch._C.", kGetter),
                             {PySequence_Fast_ITEMS(which.ptr()), 2});
    // The entry has the first answer.
    const EntryId callers = snapshot.place(snapshot.find(getter.ptr()),
                                           Accessor::query(make_query(getter, which, "").ptr()));
    if (is_low_precision(snapshot[callers].value)) {
      call.reader.refuse(
          "it raises the precision of float32 products, which its caller has lowered",
          "Set the precision outside the function.");
    }
  }
}

/// Asks for the setting first, so that the call is refused if it ends with another. The operands
/// before the last choose among settings, as a device does.
Continuation changes_setting(const NativeCall& call) {
  capture::restore_multithreading();
  if (last_part(call.name).find("_precision") != std::string_view::npos) {
    keep_callers_precision(call);
  }
  for (const auto& [setter, getter] : kSetters) {
    if (setter == last_part(call.name)) {
      const bool chooses = setter == "set_autocast_dtype" || setter == "_set_fp32_precision_setter";
      const py::object function = py::module_::import("torch._C").attr(getter);
      reads_setting({call.reader, function.ptr(), concat("torch._C.", getter),
                     call.operands.first(chooses ? call.size() - 1 : 0)});
    }
  }
  return reads<Depth::kDeep>(call);
}

/// TorchScript's own instructions that neither reach a tensor's memory nor have an effect.
constexpr std::array kScriptInstructions = {"aten::Bool"sv,
                                            "aten::Float"sv,
                                            "aten::Int"sv,
                                            "aten::__getitem__"sv,
                                            "aten::__is__"sv,
                                            "aten::__isnot__"sv,
                                            "aten::__not__"sv,
                                            "aten::append"sv,
                                            "aten::floordiv"sv,
                                            "aten::format"sv,
                                            "aten::len"sv,
                                            "aten::tensor"sv,
                                            "prim::Constant"sv,
                                            "prim::If"sv,
                                            "prim::ListConstruct"sv,
                                            "prim::ListUnpack"sv,
                                            "prim::Loop"sv,
                                            "prim::NumToTensor"sv,
                                            "prim::RaiseException"sv,
                                            "prim::TupleConstruct"sv,
                                            "prim::TupleIndex"sv,
                                            "prim::TupleUnpack"sv,
                                            "prim::Uninitialized"sv,
                                            "prim::device"sv,
                                            "prim::dtype"sv,
                                            "prim::unchecked_cast"sv};

/// A scripted function is allowed if all of its instructions are.
Continuation calls_script(const NativeCall& call) {
  static const std::regex instruction(R"(\b(\w+)::(\w+))");
  const auto graph = py::str(py::handle(call[0]).attr("inlined_graph")).cast<std::string>();
  for (std::sregex_iterator found(graph.begin(), graph.end(), instruction), end; found != end;
       ++found) {
    const std::string name = concat("torch._ops.", found->str(1), '.', found->str(2));
    if (std::ranges::count(kScriptInstructions, found->str()) == 0 &&
        rule_for_op(name) != &kReadsAll) {
      return refuses({call.reader, call.callable, found->str(), call.operands});
    }
  }
  return reads<Depth::kDeep>(call);
}

/// The ops whose functions read more than the recorder sees.
constexpr std::pair<std::string_view, Rule> kIrregularOps[] = {
    {"item", {reads_number}},
    {"result_type", kReadsClasses},
    {"storage_offset", {reads_position<kOffset>, 1}},
    {"sym_storage_offset", {reads_position<kOffset>, 1}},
    {"as_strided", {takes_offset<4>, 1}},
    {"as_strided_", {takes_offset<4>, 1}},
    {"as_strided_copy", {takes_offset<4>, 1}},
    {"as_strided_scatter", {takes_offset<5>, 1}},
    {"set_", {takes_offset<3>, 1}},
    {"retain_grad", {retains_gradient, 1}},
    {"_backward", {refuses}},
    {"_version", {refuses}},
    {"from_file", {refuses}},
    {"is_set_to", {refuses}},
    {"output_nr", {refuses}},
    {"retains_grad", {refuses}},
};

/// Where torch binds ATen's ops under their own names.
constexpr std::array kBindings = {"torch"sv,
                                  "torch._C.TensorBase"sv,
                                  "torch._C._nn"sv,
                                  "torch._C._fft"sv,
                                  "torch._C._linalg"sv,
                                  "torch._C._special"sv,
                                  "torch._C._nested"sv,
                                  "torch._C._sparse"sv,
                                  "torch._C._VariableFunctionsClass"sv};

constexpr const char* kTop = "torch torch._C";
constexpr const char* kNodes = "torch._C._FunctionBase torch._C.Node";

// clang-format off
constexpr Row kTorchFunctions[] = {
    // These are not ops, but reach tensors through ops alone.
    {kReadsAll, "torch._C.TensorBase",
     "__div__ __idiv__ __long__ __nonzero__ _fix_weakref _make_subclass _rev_view_func_unsafe "
     "_view_func _view_func_unsafe as_subclass bfloat16 bool byte cdouble cfloat char cpu double "
     "element_size float half int long ndimension new_tensor short type"},
    {kReadsAll, "torch", "tensor"},
    {kReadsAll, "torch torch._C._VariableFunctionsClass", "dsmm hsmm saddmm spmm"},
    {kReadsAll, kTop, "_LegacyVariableBase _has_storage _has_storage_data _is_fake_tensor _is_functional_tensor _maybe_get_fake_mode"},
    {kReadsAll, "torch._C._nn", "_parse_to"},
    {{wraps_array}, "torch",
     "BFloat16Tensor BoolTensor ByteTensor CharTensor DoubleTensor FloatTensor HalfTensor IntTensor "
     "LongTensor ShortTensor _C.TensorBase _C.TensorBase.new as_tensor asarray from_numpy"},
    {{reads_number}, "torch._C.TensorBase", "__float__ __int__"},
    {{measures<Measure::kShape>, 1}, "torch._C.TensorBase", "size"},
    {{measures<Measure::kStrides>, 1}, "torch._C.TensorBase", "stride"},
    {{counts_elements, 1}, "torch._C.TensorBase", "nelement numel"},
    {{counts_elements, 1}, "torch torch._C._VariableFunctionsClass", "numel"},
    {{makes_list, 1}, "torch._C.TensorBase", "tolist"},
    {{reads_position<kIsView>, 1}, "torch._C.TensorBase", "_is_view"},
    {kReadsAll, "torch", "Size Size.count Size.index Size.numel device dtype.to_complex dtype.to_real finfo iinfo"},
    {kReadsAll, kTop,
     "_any_output_is_alias_to_input_or_output _any_requires_grad _group_tensors_by_device_and_dtype "
     "_increment_version _infer_size _log_api_usage_once _is_autocast_available _fx_map_aggregate "
     "_fx_map_arg"},

    // These read or switch modes that the driver guards, and that a call must leave as they were.
    {kReadsAll, kTop,
     "DisableTorchFunction DisableTorchFunctionSubclass _AutoDispatchBelowADInplaceOrView "
     "_AutoDispatchBelowAutograd _DisableAutocast _DisableFuncTorch _DisableTorchDispatch "
     "_EnableTorchFunction _ExcludeDispatchKeyGuard _ForceDispatchKeyGuard _InferenceMode "
     "_PreserveDispatchKeyGuard _SetExcludeDispatchKeyGuard _are_functorch_transforms_active _enter_dual_level _exit_dual_level "
     "_get_dispatch_mode _get_dispatch_stack_at _get_function_stack_at _get_tracing_state "
     "_is_any_autocast_enabled _is_fwd_grad_enabled _is_torch_function_all_disabled "
     "_is_torch_function_enabled _is_torch_function_mode_enabled _is_tracing "
     "_len_torch_dispatch_stack _len_torch_function_stack _peek_should_skip_torch_function "
     "_pop_torch_dispatch_stack "
     "_pop_torch_function_stack _push_on_torch_dispatch_stack _push_on_torch_function_stack "
     "_set_fwd_grad_enabled _set_grad_enabled autocast_decrement_nesting autocast_increment_nesting "
     "clear_autocast_cache get_default_dtype is_autocast_cpu_enabled is_autocast_enabled "
     "is_grad_enabled is_inference_mode_enabled set_autocast_cpu_enabled set_autocast_enabled"},
    {kReadsAll, kTop, "_disabled_torch_dispatch_impl"},
    {{reads_classes_of_items}, kTop, "_has_torch_function"},
    {kReadsClasses, kTop, "_has_torch_function_unary _has_torch_function_variadic"},
    {{calls_back}, kTop, "_disabled_torch_function_impl"},
    // These return the same value for the life of the process.
    {kReadsAll, kTop,
     "_accelerator_getAccelerator _autocast_supported_devices _get_accelerator _get_cpu_capability "
     "_has_distributed _mps_is_available"},
    {{reads_setting}, kTop,
     "_check_sparse_tensor_invariants "
     "_get_cublas_allow_tf32 _get_cudnn_allow_tf32 _get_cudnn_benchmark "
     "_get_cudnn_depthwise_kernel _get_cudnn_deterministic _get_cudnn_enabled _get_cudnn_sdp_enabled "
     "_get_default_device _get_deterministic_algorithms _get_deterministic_algorithms_warn_only "
     "_get_deterministic_fill_uninitialized_memory _get_flash_sdp_enabled "
     "_get_float32_matmul_precision _get_fp32_precision_getter _get_math_sdp_enabled "
     "_get_mem_efficient_sdp_enabled _get_mkldnn_deterministic _get_mkldnn_enabled "
     "_get_nnpack_enabled _get_onednn_allow_tf32 _get_overrideable_sdp_enabled "
     "_get_privateuse1_backend_name _get_qengine _get_sdp_priority_order _get_warnAlways "
     "_is_view_replay_enabled get_autocast_cpu_dtype "
     "get_autocast_dtype get_autocast_gpu_dtype get_num_interop_threads get_num_threads "
     "is_anomaly_check_nan_enabled is_anomaly_enabled is_autocast_cache_enabled"},
    {{reads_multithreading}, kTop, "_is_multithreading_enabled"},

    // Devices. Their number and their properties are the same for the life of the process.
    {kReadsAll, "torch._C.TensorBase", "cuda mtia xpu"},
    {{wraps_array}, "torch.cuda",
     "BFloat16Tensor BoolTensor ByteTensor CharTensor DoubleTensor FloatTensor HalfTensor IntTensor "
     "LongTensor ShortTensor"},
    {kReadsAll, kTop,
     "_cuda_getArchFlags _cuda_getDeviceCount _cuda_isInBadFork _is_flash_attention_available"},
    {kReadsAll, "torch.cuda", "_get_device_properties"},
    {{reads_setting}, kTop,
     "_accelerator_getDeviceIndex _cuda_getCurrentStream _cuda_getDevice "
     "_cuda_isCurrentStreamCapturing"},
    // A stream can be looked at and waited for, but not switched to.
    {kReadsAll, kTop, "_accelerator_getStream _CudaStreamBase Stream.is_capturing"},
    {{synchronizes}, kTop,
     "_accelerator_synchronizeDevice _cuda_synchronize _CudaStreamBase.synchronize "
     "Stream.synchronize"},
    {kReadsAll, "torch._C._nvtx", "markA rangePop rangePushA"},

    {kReadsAll, "torch._C.Generator", "get_state"},
    {{restores_generator, 2}, "torch._C.Generator", "set_state"},

    // Autograd.
    {{runs_backward}, "torch._C._EngineBase stoker._C", "run_backward"},
    {{calls_back, 0, {.positions = 0b10}}, "torch._C._EngineBase", "queue_callback"},
    {kReadsAll, "torch._C._EngineBase", "is_checkpoint_valid"},
    {{applies_function, 1}, "torch._C._FunctionBase", "apply"},
    {{calls_back, 0, {.positions = 0b10}}, kNodes, "register_hook register_prehook"},
    {kReadsAll, "torch._C.Node", "__call__"},
    {kReadsAll, kNodes, "_register_hook_dict _sequence_nr maybe_clear_saved_tensors name"},
    {kReadsAll, kTop,
     "_FunctionBase _current_autograd_node _current_graph_task_id _get_graph_exec_group "
     "_will_engine_execute_node"},
    // A backward pass keeps its caller's context there, for the engine's threads.
    {kReadsClasses, kTop, "_is_key_in_tls _remove_obj_from_tls _stash_obj_in_tls"},
    {{sets_saved_tensor_hooks, 2, {.positions = 0b11}}, "torch._C._autograd", "_push_saved_tensors_default_hooks"},
    {kReadsAll, "torch._C._autograd",
     "SavedTensor.unpack _get_current_graph_task_keep_graph _get_data_attr _make_saved_tensor "
     "_pop_saved_tensors_default_hooks "
     "_saved_tensors_hooks_disable _saved_tensors_hooks_enable "
     "_saved_tensors_hooks_get_disabled_error_message _saved_tensors_hooks_is_enabled "
     "_top_saved_tensors_default_hooks"},
    {kReadsAll, "torch._C._autograd", "_profiler_enabled"},
    {kReadsAll, "torch._C._profiler", "_RecordFunctionFast"},

    // The dispatcher, as custom ops use it.
    {kReadsAll, "object torch._C torch._C._DispatchOperatorHandle", "redispatch_boxed"},
    {kReadsAll, "torch._C._SafeKernelFunction", "call_boxed"},
    {kReadsAll, "torch._C._PyObjectDispatchFunc torch._C._PyObjectRedispatchFunc", "__call__"},
    {kReadsAll, "torch._C",
     "DispatchKeySet _dispatch_find_schema_or_throw _dispatch_has_kernel _dispatch_has_kernel_for_dispatch_key _dispatch_keys "
     "_dispatch_tls_is_dispatch_key_excluded _dispatch_tls_is_dispatch_key_included "
     "_dispatch_tls_local_exclude_set _dispatch_tls_local_include_set"},
    {kReadsAll, "torch._C.DispatchKeySet", "add has highestPriorityTypeId remove"},
    {{calls_script, 1}, "torch._C.ScriptFunction torch.jit.ScriptFunction", "__call__"},

    // Code that hides from torch.compile switches these off and back.
    {kReadsClasses, "torch._C._dynamo", "autograd_compiler.set_autograd_compiler eval_frame.set_eval_frame "
     "guards.set_is_in_mode_without_ignore_compile_internals"},

    // torch.func, whose wrappers and levels last no longer than a transform does.
    {kReadsAll, "torch._C._functorch",
     "_assert_wrapped_functional _func_decrement_nesting _func_increment_nesting "
     "_propagate_functional_input_mutation _unwrap_functional_tensor _wrap_functional_tensor "
     "CGradInterpreterPtr CJvpInterpreterPtr CVmapInterpreterPtr _add_batch_dim "
     "_grad_decrement_nesting _grad_increment_nesting _jvp_decrement_nesting _jvp_increment_nesting "
     "_remove_batch_dim _unwrap_batched _unwrap_for_grad _vmap_decrement_nesting "
     "_vmap_increment_nesting _wrap_for_grad current_level get_dynamic_layer_stack_depth "
     "get_inplace_requires_grad_allowed get_single_level_autograd_function_allowed get_unwrapped "
     "is_batchedtensor is_functionaltensor is_functorch_wrapped_tensor is_gradtrackingtensor "
     "is_legacy_batchedtensor maybe_current_level maybe_get_bdim maybe_get_level "
     "peek_interpreter_stack pop_dynamic_layer_stack push_dynamic_layer_stack "
     "set_inplace_requires_grad_allowed set_single_level_autograd_function_allowed unwrap_if_dead"},
    {kReadsAll,
     "torch._C._functorch.CInterpreter torch._C._functorch.CGradInterpreterPtr "
     "torch._C._functorch.CJvpInterpreterPtr torch._C._functorch.CVmapInterpreterPtr",
     "batchSize key level lift prevFwdGradMode prevGradMode randomness"},
    {kReadsAll, "torch._C", "_vmapmode_decrement_nesting _vmapmode_increment_nesting"},
    {kReadsAll, kTop, "_functionalization_reapply_views_tls _functionalize_sync _sync"},
    // Higher-order ops, which are dispatched in Python.
    {kReadsAll, "torch._C",
     "_dispatch_get_backend_keyset_from_autograd _dispatch_has_backend_fallback _dispatch_is_alias_key "
     "_dispatch_is_included_in_alias _to_functionality_key"},
    {kReadsAll, "torch._C torch.backends.cuda", 
     "SDPAParams _SDPAParams _can_use_cudnn_attention _can_use_flash_attention "
     "_can_use_mem_efficient_attention"},

    // Collectives, which are ops of the dispatcher. A group's members never change.
    {kReadsAll, "torch._C._distributed_c10d.ProcessGroup",
     "_allgather_base _get_backend_name _reduce_scatter_base all_gather_single allgather "
     "allgather_coalesced allreduce allreduce_coalesced alltoall alltoall_base all_to_all_single "
     "barrier broadcast gather name rank recv reduce reduce_scatter reduce_scatter_single scatter "
     "send size"},
    {kReadsAll, "torch._C._distributed_c10d",
     "AllToAllOptions AllgatherOptions AllreduceCoalescedOptions AllreduceOptions BarrierOptions "
     "BroadcastOptions GatherOptions ReduceOp ReduceOptions ReduceScatterOptions "
     "ScatterOptions Work.wait"},
};
// clang-format on

constexpr const char* kStatelessTorchClasses =
    "torch._C.Generator torch._C._EngineBase torch._C._VariableFunctionsClass "
    "torch._C.DispatchKeySet torch._C._DispatchOperatorHandle torch._C.FunctionSchema "
    "torch.FunctionSchema torch._C.Argument torch.Argument torch._C.ScriptFunction "
    "torch.jit.ScriptFunction torch._C._SafeKernelFunction torch._C._distributed_c10d.ProcessGroup "
    "torch._C._distributed_c10d.ReduceOp torch._C._PyObjectDispatchFunc "
    "torch._C._PyObjectRedispatchFunc";

}  // namespace

Library torch_library() { return {kTorchFunctions, kStatelessTorchClasses}; }

bool is_op_binding(std::string_view name) {
  return std::ranges::count(kBindings, name.substr(0, name.rfind('.'))) != 0;
}

const Rule* rule_for_op(std::string_view name) {
  static constexpr Rule kChangesSetting{changes_setting, 1};
  constexpr std::string_view kOps = "torch._ops.";
  const std::string_view op = last_part(name);
  const std::string_view owner = name.substr(0, name.rfind('.'));
  if ((owner == "torch" || owner == "torch._C") &&
      std::ranges::count(kSetters, op, [](const auto& pair) { return pair.first; }) != 0) {
    return &kChangesSetting;
  }
  const bool is_binding = is_op_binding(name);
  if (!is_binding && !owner.starts_with(kOps)) {
    return nullptr;
  }
  // An overload has no name of its own. The tracer notes the op as its `__call__` starts.
  if (op.empty() && !is_binding) {
    return &kReadsAll;
  }
  const std::string_view space = is_binding ? "aten" : owner.substr(kOps.size());
  for (const auto& [irregular, rule] : kIrregularOps) {
    if (space == "aten" && op == irregular) {
      return &rule;
    }
  }
  return is_dispatched(concat(space, "::", op)) ? &kReadsAll : nullptr;
}

}  // namespace stoker::python
