"""The adapters of the known frameworks. Each function gets its framework's module.

The modules are untyped here, since the adapters serve many versions of each framework.
"""

import ctypes as C
import math
from contextlib import suppress
from importlib import import_module
from typing import Any

from . import dtypes
from .dtypes import Shape
from .forge import Forged
from .library import Library


def _numpy() -> Any:
    with suppress(ImportError):
        import_module("ml_dtypes")  # This teaches NumPy the names of the other dtypes.
    return import_module("numpy")


def _to_numpy(data: bytes, dtype: str, shape: Shape) -> Any:
    """An array that is aligned to 16 bytes and no more, which is all that NumPy promises.

    Left to chance, the alignment would make other libraries' results differ from run to run.
    """
    numpy = _numpy()
    kind = numpy.dtype(dtype)
    bits = dtypes.width(dtypes.DTYPES[dtype])
    if bits < 8:
        data = dtypes.unpack(data, bits, math.prod(shape))
    memory = numpy.empty(len(data) + 64, "uint8")
    start = (16 - memory.ctypes.data) % 64
    memory[start : start + len(data)] = numpy.frombuffer(data, "uint8")
    return numpy.ndarray(shape, kind, memory, start)


def _from_numpy(array: Any) -> bytes:
    array = _numpy().asarray(array)
    data: bytes = array.astype(array.dtype.newbyteorder("=")).tobytes()
    bits = dtypes.width(dtypes.DTYPES.get(array.dtype.name, (0, 8, 1)))
    return dtypes.pack(data, bits) if bits < 8 else data


def _keeps(array: Any, kept: object, dtype: str) -> Any:
    """Guards against a constructor that changes the dtype."""
    if str(kept).rpartition(".")[2] != dtype:
        raise TypeError(f"{dtype} turns into {kept}")
    return array


def load_numpy(np: Any) -> Library:
    _numpy()
    return Library(
        from_dlpack=np.from_dlpack,
        make=_to_numpy,
        tobytes=_from_numpy,
        samples={
            "readonly": lambda: np.frombuffer(bytes(16), "float32"),
            "reversed": lambda: np.arange(6.0)[::-1],
            "new-axis": lambda: np.arange(12.0).reshape(3, 4)[:, None],
            "swapped-bytes": lambda: np.arange(4, dtype=np.dtype("float32").newbyteorder()),
            "record-field": lambda: np.ones(4, "float32, uint8")["f0"],
        },
        inexpressible={"masked": lambda: np.ma.array([1.0, 2.0], mask=[False, True])},
    )


def load_torch(torch: Any) -> Library:
    def make(data: bytes, dtype: str, shape: Shape) -> Any:
        if dtypes.width(dtypes.DTYPES[dtype]) < 8:
            raise TypeError(f"torch has no packed {dtype}")
        tensor = torch.empty(shape, dtype=getattr(torch, dtype))
        C.memmove(tensor.data_ptr(), data, len(data))
        return tensor

    def tobytes(tensor: Any) -> bytes:
        plain = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
        return C.string_at(plain.data_ptr(), plain.nbytes)

    return Library(
        from_dlpack=torch.from_dlpack,
        make=make,
        tobytes=tobytes,
        samples={
            "readonly": lambda: torch.utils.dlpack.ReadOnlyTensorWrapper(torch.ones(4)),
            "sliced": lambda: torch.arange(12.0).reshape(3, 4)[1:, ::2],
            "expanded": lambda: torch.arange(3.0).expand(2, 3),
            "conjugated": lambda: torch.tensor([1 + 2j]).conj(),
            "negated": lambda: torch.tensor([1 + 2j]).conj().imag,
            "zero-tensor": lambda: torch._efficientzerotensor(4),
        },
        inexpressible={
            "requires-grad": lambda: torch.ones(4, requires_grad=True),
            "sparse": lambda: torch.eye(2).to_sparse(),
            "meta": lambda: torch.empty(4, device="meta"),
        },
        mutations={"transpose": lambda x: x.t_(), "resize": lambda x: x.resize_(10**6)},
    )


def load_jax(jax: Any) -> Library:
    def make(data: bytes, dtype: str, shape: Shape) -> Any:
        array = jax.device_put(_to_numpy(data, dtype, shape), jax.devices("cpu")[0])
        return _keeps(array.block_until_ready(), array.dtype, dtype)

    return Library(
        from_dlpack=jax.numpy.from_dlpack,
        make=make,
        tobytes=_from_numpy,
        samples={"readonly": lambda: make(bytes(16), "float32", (4,))},
    )


def load_pyarrow(pa: Any) -> Library:
    def make(data: bytes, dtype: str, shape: Shape) -> Any:
        tensor = pa.Tensor.from_numpy(_to_numpy(data, dtype, shape))
        return _keeps(tensor, tensor.to_numpy().dtype, dtype)

    return Library(
        from_dlpack=getattr(pa.Tensor, "from_dlpack", None),
        make=make,
        tobytes=lambda array: _from_numpy(array.to_numpy()),
        samples={
            "readonly": lambda: pa.array([1.0, 2.0]),
            "sliced": lambda: pa.array([1.0, 2.0, 3.0])[1:],
        },
        inexpressible={"nulls": lambda: pa.array([1.0, None])},
    )


def load_tensorflow(tf: Any) -> Library:
    def from_dlpack(source: Any, **keywords: object) -> Any:
        # TensorFlow takes nothing but a bare legacy capsule.
        return tf.experimental.dlpack.from_dlpack(source.__dlpack__(), **keywords)

    def make(data: bytes, dtype: str, shape: Shape) -> Any:
        with tf.device("CPU"):
            return tf.constant(_to_numpy(data, dtype, shape))

    def tobytes(tensor: Any) -> bytes:
        # The values go through a kernel, as in any real use. `numpy()` alone accepts memory that
        # kernels refuse.
        with suppress(tf.errors.NotFoundError, tf.errors.InvalidArgumentError):
            tensor = tf.stack([tensor, tensor])[0]
        return _from_numpy(tensor.numpy())

    return Library(from_dlpack=from_dlpack, make=make, tobytes=tobytes)


def load_mlx(mx: Any) -> Library:
    def make(data: bytes, dtype: str, shape: Shape) -> Any:
        kind = mx.bool_ if dtype == "bool" else getattr(mx, dtype)
        raw = mx.array(memoryview(data)) if data else mx.zeros(0, mx.uint8)
        array = raw.view(kind).reshape(shape)
        mx.eval(array)
        return array

    def tobytes(array: Any) -> bytes:
        same_size = array.view(mx.uint16) if array.dtype == mx.bfloat16 else array
        return memoryview(same_size).tobytes()

    return Library(
        from_dlpack=getattr(mx, "from_dlpack", None),
        make=make,
        tobytes=tobytes,
        samples={
            "sliced": lambda: mx.arange(8.0)[3:],
            "reversed": lambda: mx.arange(8.0)[::-1],
            "broadcast": lambda: mx.broadcast_to(mx.arange(3.0), (2, 3)),
        },
    )


def load_cupy(cupy: Any) -> Library:
    return Library(
        from_dlpack=cupy.from_dlpack,
        make=lambda data, dtype, shape: cupy.asarray(_to_numpy(data, dtype, shape)),
        tobytes=lambda array: _from_numpy(array.get()),
        samples={"reversed": lambda: cupy.arange(6.0)[::-1]},
        takes_host_memory=False,
    )


def load_onnxruntime(ort: Any) -> Library:
    # The values of ONNX's TensorProto.DataType for the types that NumPy lacks.
    onnx_types = {
        "bfloat16": 16,
        "float8_e4m3fn": 17,
        "float8_e4m3fnuz": 18,
        "float8_e5m2": 19,
        "float8_e5m2fnuz": 20,
        "uint4": 21,
        "int4": 22,
        "float4_e2m1fn": 23,
        "float8_e8m0fnu": 24,
    }

    def make(data: bytes, dtype: str, shape: Shape) -> Any:
        kind = onnx_types.get(dtype) or import_module("numpy").dtype(dtype).type
        value = ort.OrtValue.ortvalue_from_shape_and_type(list(shape), kind)
        if value.tensor_size_in_bytes() != len(data):
            raise TypeError(f"onnxruntime has no {dtype}")
        C.memmove(value.data_ptr(), data, len(data))
        return value

    return Library(
        from_dlpack=getattr(ort.OrtValue, "from_dlpack", None),
        make=make,
        tobytes=lambda value: C.string_at(value.data_ptr(), value.tensor_size_in_bytes()),
    )


def load_tvm_ffi(tvm_ffi: Any) -> Library:
    # Its tensors come only from DLPack, and can be read only through DLPack.
    return Library(from_dlpack=tvm_ffi.from_dlpack)


def load_rlmesh(rlmesh: Any) -> Library:
    tensor = rlmesh.Tensor
    return Library(
        from_dlpack=tensor.from_dlpack,
        make=lambda data, dtype, shape: tensor(data, shape, dtype),
        tobytes=tensor.tobytes,
        samples={"readonly": lambda: tensor(bytes(16), (4,), "float32")},
    )


def load_dlferry(dlferry: Any) -> Library:
    def make(data: bytes, dtype: str, shape: Shape) -> Any:
        source = Forged.holding(data, dtype, shape)
        tensor = dlferry.from_dlpack(source.__dlpack__(max_version=(1, 0)), copy=True)
        source.free()
        return tensor

    def block() -> Any:
        return make(dtypes.contents("int16", (3, 4)), "int16", (3, 4))

    return Library(
        from_dlpack=dlferry.from_dlpack,
        make=make,
        tobytes=dlferry.Tensor.tobytes,
        samples={
            "readonly": lambda: dlferry.from_dlpack(b"read-only"),
            "permuted": lambda: block().permute((1, 0)),
            "sliced": lambda: block()[1:, ::-2],
        },
    )
