"""Valid layouts of a float32 tensor. Real frameworks export each of them."""

from .forge import Spec

LAYOUTS = {
    "transposed": Spec(shape=(4, 2), strides=(1, 4)),
    "permuted": Spec(shape=(3, 2, 4), strides=(4, 12, 1)),
    "stepped": Spec(strides=(16, 2)),
    "reversed": Spec(strides=(4, -1), start=12),
    "broadcast": Spec(shape=(3, 4), strides=(0, 1)),
    "overlapping": Spec(shape=(3, 4), strides=(1, 1)),
    "unit-axis-zero-stride": Spec(shape=(2, 1, 4), strides=(4, 0, 1)),
    "unit-axis-negative-stride": Spec(shape=(2, 1, 4), strides=(4, -4, 1)),
    "byte-offset": Spec(byte_offset=64),
    "aligned-to-16": Spec(start=16),
    "misaligned": Spec(start=1),
    "null-strides": Spec(null=("strides",), version=(1, 0)),
    "scalar": Spec(shape=(), null=("shape", "strides")),
    "empty": Spec(shape=(2, 0, 3), strides=(0, 0, 0)),
    "empty-null-data": Spec(shape=(2, 0, 3), null=("data",)),
    "rank-8": Spec(shape=(2, 1, 2, 1, 2, 1, 2, 1)),
}
