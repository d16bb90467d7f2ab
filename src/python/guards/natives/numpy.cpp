// NumPy's native code. It may work on numbers and on arrays that the call made, since a lasting
// array is refused as state. See Note [Native code].

#include "python/guards/native_rule.h"

namespace stoker::python {
namespace {

// clang-format off
constexpr Row kNumpyFunctions[] = {
    {kReadsAll, "numpy",
     "arange array asanyarray asarray ascontiguousarray asfortranarray bool bool_ broadcast "
     "complex128 complex64 dtype empty float16 float32 float64 frombuffer fromiter int16 int32 int64 "
     "int8 intc longlong nditer nditer.close "
     "ndarray promote_types uint16 uint32 uint64 uint8 zeros"},
    {kReadsAll, "numpy.ufunc", "__call__ accumulate at outer reduce reduceat"},
    // It runs Python code, which is traced, or one of NumPy's pure functions of arrays.
    {kReadsAll, "numpy._ArrayFunctionDispatcher", "__call__"},
    {kReadsAll,
     "numpy.ndarray numpy.generic numpy.bool numpy.bool_ numpy.float16 numpy.float32 numpy.float64 "
     "numpy.int32 numpy.int64",
     "__array__ __array_wrap__ __copy__ __deepcopy__ all any argmax argmin argpartition argsort "
     "astype choose clip compress conj conjugate copy cumprod cumsum diagonal dot fill flatten "
     "is_integer item max mean min nonzero partition prod put ravel repeat reshape round "
     "searchsorted setflags sort squeeze std sum swapaxes take tobytes tolist trace transpose var view"},
    {kReadsAll, "numpy._core._multiarray_umath numpy._core.multiarray numpy.core._multiarray_umath",
     "_make_extobj _monotonicity _place _unique_hash correlate correlate2 count_nonzero "
     "dragon4_positional dragon4_scientific interp normalize_axis_index"},
    {kReadsAll, "numpy._core._multiarray_umath._array_converter numpy._core._multiarray_umath",
     "_array_converter as_arrays result_type wrap"},
    {kReadsAll, "numpy.lib.array_utils", "normalize_axis_index"},
};
// clang-format on

}  // namespace

Library numpy_library() { return {kNumpyFunctions, "numpy.ufunc numpy._ArrayFunctionDispatcher"}; }

}  // namespace stoker::python
