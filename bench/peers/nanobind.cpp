// The benchmarked functions, written with nanobind.

#include <algorithm>

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

namespace nb = nanobind;

static float first(const nb::ndarray<const float, nb::ndim<2>, nb::device::cpu> &x) {
    if (x.size() == 0) {
        throw nb::index_error("the tensor is empty");
    }
    return x(0, 0);
}

template <typename Framework>
static nb::ndarray<Framework, float, nb::ndim<1>> ones(size_t n) {
    float *data = new float[n];
    nb::capsule owner(data, [](void *p) noexcept { delete[] static_cast<float *>(p); });
    std::fill_n(data, n, 1.0f);
    return {data, {n}, owner};
}

NB_MODULE(peer_nanobind, m) {
    m.def("first", &first);
    m.def("ones_numpy", &ones<nb::numpy>);
    m.def("ones_torch", &ones<nb::pytorch>);
}
