// The CUDA example's `stream_for`, written with tvm-ffi.

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/error.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

using tvm::ffi::TensorView;

static int64_t StreamFor(TensorView x, TensorView y, TensorView z) {
    constexpr DLDataType float32{kDLFloat, 32, 1};
    for (const TensorView *tensor : {&x, &y, &z}) {
        DLDevice device = tensor->device();
        if (device.device_type != kDLCUDA || device.device_id != x.device().device_id ||
            tensor->dtype() != float32 || !tensor->IsContiguous()) {
            TVM_FFI_THROW(TypeError) << "expected contiguous float32 tensors on one CUDA device";
        }
    }
    return reinterpret_cast<int64_t>(TVMFFIEnvGetStream(kDLCUDA, x.device().device_id));
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(stream_for, StreamFor);
