/* Gives tensors to the Rust library in src/lib.rs and takes others back. */

#include <stdio.h>
#include <stdlib.h>

#include "dlpack.h"

/* Each takes over its argument, even when it fails and returns NULL. */
DLManagedTensorVersioned *example_transpose(DLManagedTensorVersioned *matrix);
DLManagedTensorVersioned *example_row_sums(DLManagedTensorVersioned *matrix);

#define CHECK(condition)                                               \
    do {                                                               \
        if (!(condition)) {                                            \
            fprintf(stderr, "line %d: not %s\n", __LINE__, #condition); \
            exit(EXIT_FAILURE);                                        \
        }                                                              \
    } while (0)

typedef struct {
    DLManagedTensorVersioned managed;
    int64_t shape[2], strides[2];
    float values[6];
} Matrix;

static int live_matrices;

static void delete_matrix(DLManagedTensorVersioned *managed) {
    live_matrices--;
    free(managed->manager_ctx);
}

/* [[1, 2, 3], [4, 5, 6]] */
static DLManagedTensorVersioned *new_matrix(void) {
    Matrix *matrix = malloc(sizeof *matrix);
    CHECK(matrix);
    *matrix = (Matrix){.shape = {2, 3}, .strides = {3, 1}, .values = {1, 2, 3, 4, 5, 6}};
    matrix->managed = (DLManagedTensorVersioned){
        .version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
        .manager_ctx = matrix,
        .deleter = delete_matrix,
        .dl_tensor = {.data = matrix->values,
                      .device = {kDLCPU, 0},
                      .ndim = 2,
                      .dtype = {kDLFloat, 32, 1},
                      .shape = matrix->shape,
                      .strides = matrix->strides},
    };
    live_matrices++;
    return &matrix->managed;
}

static const float *first_element(const DLTensor *tensor) {
    CHECK(tensor->device.device_type == kDLCPU);
    CHECK(tensor->dtype.code == kDLFloat && tensor->dtype.bits == 32 && tensor->dtype.lanes == 1);
    return (const float *)((const char *)tensor->data + tensor->byte_offset);
}

int main(void) {
    DLManagedTensorVersioned *matrix = new_matrix();
    const float *values = first_element(&matrix->dl_tensor);
    matrix->flags = DLPACK_FLAG_BITMASK_READ_ONLY;

    /* What comes back is our own memory, still alive and still read-only. */
    DLManagedTensorVersioned *transposed = example_transpose(matrix);
    CHECK(transposed && transposed->version.major == DLPACK_MAJOR_VERSION);
    CHECK(transposed->flags == DLPACK_FLAG_BITMASK_READ_ONLY && live_matrices == 1);
    const DLTensor *view = &transposed->dl_tensor;
    CHECK(first_element(view) == values);
    CHECK(view->ndim == 2 && view->shape[0] == 3 && view->shape[1] == 2);
    CHECK(view->strides[0] == 1 && view->strides[1] == 3);

    /* Rust lets go of our memory, and hands over some of its own. */
    DLManagedTensorVersioned *sums = example_row_sums(transposed);
    CHECK(sums && sums->flags == 0 && live_matrices == 0);
    CHECK(sums->dl_tensor.ndim == 1 && sums->dl_tensor.shape[0] == 3);
    const float *sum = first_element(&sums->dl_tensor);
    printf("column sums: %g %g %g\n", sum[0], sum[1], sum[2]);
    sums->deleter(sums);

    /* A tensor that is refused is released all the same. */
    DLManagedTensorVersioned *integers = new_matrix();
    integers->dl_tensor.dtype.code = kDLInt;
    CHECK(!example_row_sums(integers) && live_matrices == 0);
    DLManagedTensorVersioned *malformed = new_matrix();
    malformed->dl_tensor.shape[0] = -2;
    CHECK(!example_row_sums(malformed) && live_matrices == 0);
    CHECK(!example_row_sums(NULL));
    return EXIT_SUCCESS;
}
