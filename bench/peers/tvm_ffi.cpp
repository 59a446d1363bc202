// `first`, written with tvm-ffi.
//
// There is no `ones`: tvm-ffi learns which framework to return to from a tensor argument.

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/error.h>
#include <tvm/ffi/function.h>

static float First(tvm::ffi::TensorView x) {
    constexpr DLDataType float32{kDLFloat, 32, 1};
    if (x.device().device_type != kDLCPU || x.dtype() != float32 || x.ndim() != 2 ||
        x.numel() == 0) {
        TVM_FFI_THROW(TypeError) << "expected a non-empty 2-D float32 tensor on the CPU";
    }
    return *reinterpret_cast<const float *>(static_cast<char *>(x.data_ptr()) + x.byte_offset());
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(first, First);
