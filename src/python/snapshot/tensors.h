#pragma once

// The little that guards need to know of tensors, so that they compile without torch's headers.

#include <Python.h>

#include <array>

namespace stoker::python {

bool is_tensor(PyObject* object);
bool is_parameter(PyObject* object);
/// Changes when `torch.utils.swap_tensors` puts another tensor behind the same Python object.
const void* tensor_identity(PyObject* tensor);
/// Where a tensor object keeps its two dictionaries of autograd hooks.
std::array<Py_ssize_t, 2> hook_table_offsets(PyObject* tensor);

/// The dictionary of the Python hooks on the node that accumulates the tensor's gradient, or null.
PyObject* accumulator_hooks(PyObject* tensor, bool after);
bool holds_floats(PyObject* tensor);
/// Whether it is a plain tensor of no more floats than a step would log.
bool holds_few_floats(PyObject* tensor);
/// Whether it is a plain vector of no more ints than a router has experts, which could be sizes.
bool holds_few_counts(PyObject* tensor);
/// Whether it has a `grad_fn`.
bool has_history(PyObject* tensor);
bool share_storage(PyObject* first, PyObject* second);
/// Tells the recording that a generator is about to be given a state. False if the recording has
/// seen that tensor before, which is never so for a result of `get_state`.
bool note_generator_restored(PyObject* generator, PyObject* state);

/// The code is about to read the tensor's memory directly, as `tolist` does.
void check_contents(PyObject* tensor);
/// Whether this thread's ops are being recorded. They are not inside the kernel of a custom op.
bool ops_are_recorded();
bool is_in_custom_op();

/// Whether `type` is one of torch's immutable descriptions, such as `torch.dtype`.
bool is_torch_value_type(PyTypeObject* type);
/// Whether it is a `torch.Size`.
bool is_shape(PyObject* object);
/// Exactly a tuple, a list or a `torch.Size`.
inline bool is_plain_sequence(PyObject* object) {
  return PyTuple_CheckExact(object) || PyList_CheckExact(object) || is_shape(object);
}

}  // namespace stoker::python
