// As much of the CUDA runtime as PyTorch needs for its allocator, streams, events, copies and
// graphs, on top of the double of the driver. PyTorch's own kernels do not run.
//
// Loaded globally before PyTorch, these take the place of the functions in its libcudart.

#include "driver.c"

enum { HOST_TO_DEVICE = 1, DEVICE_TO_HOST = 2, DEVICE_MEMORY = 2 };
#define TOTAL_BYTES (1ul << 34)

// cudaDeviceProp in CUDA 13, with the fields that PyTorch looks at.
typedef struct {
    char name[256], identity[32];
    size_t total_bytes, shared_bytes;
    int registers, warp;
    char limits[48];
    int major, minor;
    char rest[640];
} Properties;
_Static_assert(sizeof(Properties) == 1008, "the size of cudaDeviceProp");

// The runtime gives device 0 to a thread that has none.
static int device(void) {
    if (!current) current = contexts;
    return current - contexts;
}

// Devices

int cudaGetLastError(void) { return OK; }
int cudaPeekAtLastError(void) { return OK; }
int cudaDriverGetVersion(int *version) { return *version = 13000, OK; }
int cuDriverGetVersion(int *version) { return *version = 13020, OK; }
int cudaGetDeviceCount(int *count) { return cuDeviceGetCount(count); }
int cudaGetDevice(int *id) { return *id = current ? current - contexts : 0, OK; }
int cudaSetDevice(int id) { return fake_set_device(id), OK; }
int cudaDeviceSynchronize(void) { return device(), cuCtxSynchronize(); }
int cudaDeviceCanAccessPeer(int *can, int id, int peer) { return *can = 0, OK; }
int cudaDeviceGetAttribute(int *value, int attribute, int id) { return *value = 1, OK; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = *greatest = 0, OK; }

int cuDevicePrimaryCtxGetState(int id, unsigned *flags, int *is_active) {
    return *flags = 0, *is_active = 1, OK;
}

int cudaGetDeviceProperties(Properties *properties, int id) {
    return *properties = (Properties){"test double", .total_bytes = TOTAL_BYTES, .warp = 32, .major = 9}, OK;
}

static int unsupported(void) { return UNSUPPORTED; }

// NVRTC asks for the driver's private cache, and does without.
int cuGetExportTable(void **table, void *id) { return *table = NULL, UNSUPPORTED; }

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                     unsigned long long flags, int *status) {
    if (status) *status = OK;
    return *function = dlsym(RTLD_DEFAULT, name) ?: unsupported, OK;
}

// NVML, which PyTorch asks who else is on a device that is full.

int nvmlInit_v2(void) { return OK; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return cuDriverGetVersion(version); }
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, void **handle) { return *handle = contexts, OK; }
int nvmlDeviceGetComputeRunningProcesses(void *handle, unsigned *count, void *out) { return *count = 0, OK; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return INVALID; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return INVALID; }

// Memory

int cudaMemGetInfo(size_t *free, size_t *total) {
    return *total = TOTAL_BYTES, *free = TOTAL_BYTES - fake_live_bytes, OK;
}

int cudaMalloc(void **out, size_t bytes) {
    LOCKED;
    return device(), allocate(out, bytes);
}

// PyTorch counts on this one to wait.
int cudaFree(void *address) { return device(), address ? fake_finish(), cuMemFree_v2(address) : OK; }
int cudaHostAlloc(void **out, size_t bytes, unsigned flags) { return cuMemHostAlloc(out, bytes, flags); }
int cudaFreeHost(void *address) { return cuMemFreeHost(address); }

typedef struct { int type, id; void *on_device, *on_host; } Pointer;

int cudaPointerGetAttributes(Pointer *found, void *address) {
    LOCKED;
    Block *block = block_at(address);
    *found = block ? (Pointer){DEVICE_MEMORY, block->device, address} : (Pointer){0};
    return OK;
}

int cudaMemcpyAsync(void *out, void *in, size_t bytes, int direction, Stream *stream) {
    device();
    if (direction == HOST_TO_DEVICE) return cuMemcpyHtoDAsync_v2(out, in, bytes, stream);
    if (direction == DEVICE_TO_HOST) return cuMemcpyDtoHAsync_v2(out, in, bytes, stream);
    return cuMemcpyDtoDAsync_v2(out, in, bytes, stream);
}

// Streams and events

int cudaStreamCreateWithPriority(Stream **out, unsigned flags, int priority) {
    return *out = fake_stream("torch", device()), OK;
}

int cudaStreamSynchronize(Stream *stream) { return device(), cuStreamSynchronize(stream); }
int cudaStreamQuery(Stream *stream) { return device(), cuStreamQuery(stream); }

int cudaStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
    return device(), cuStreamWaitEvent(stream, event, flags);
}

int cudaEventCreateWithFlags(Event **out, unsigned flags) { return device(), cuEventCreate(out, flags); }
int cudaEventDestroy(Event *event) { return cuEventDestroy_v2(event); }
int cudaEventQuery(Event *event) { return cuEventQuery(event); }
int cudaEventSynchronize(Event *event) { return cuEventSynchronize(event); }
int cudaEventRecord(Event *event, Stream *stream) { return device(), cuEventRecord(event, stream); }

int cudaEventRecordWithFlags(Event *event, Stream *stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

// Graphs

int cudaThreadExchangeStreamCaptureMode(int *mode) { return cuThreadExchangeStreamCaptureMode(mode); }
int cudaStreamBeginCapture(Stream *stream, int mode) { return cuStreamBeginCapture_v2(stream, mode); }
int cudaStreamEndCapture(Stream *stream, Stream **graph) { return cuStreamEndCapture(stream, graph); }
int cudaStreamIsCapturing(Stream *stream, int *status) { return device(), cuStreamIsCapturing(stream, status); }
int cudaGraphGetNodes(Stream *graph, void *nodes, size_t *count) { return *count = graph->queued, OK; }
int cudaGraphInstantiateWithFlags(Stream **out, Stream *graph, uint64_t flags) { return *out = graph, graph->instances++, OK; }
int cudaGraphLaunch(Stream *graph, Stream *stream) { return device(), cuGraphLaunch(graph, stream); }
int cudaGraphDestroy(Stream *graph) { return cuGraphDestroy(graph); }
int cudaGraphExecDestroy(Stream *graph) { return cuGraphDestroy(graph); }

int cudaStreamGetCaptureInfo(Stream *stream, int *status, uint64_t *id, Stream **graph, void *nodes,
                             void *edges, size_t *count) {
    return device(), cuStreamGetCaptureInfo_v2(stream, status, id, graph, nodes, count);
}

// PyTorch's kernels leave a line in the trace and no other mark. It launches some for its own
// bookkeeping, as when a capture begins.

typedef struct { unsigned x, y, z; } Grid;

int __cudaPushCallConfiguration(Grid grid, Grid block, size_t shared, Stream *stream) { return OK; }
int __cudaPopCallConfiguration(Grid *grid, Grid *block, size_t *shared, Stream **stream) { return OK; }
int __cudaGetKernel(void **kernel, void *function) { return *kernel = function, OK; }

int __cudaLaunchKernel(void *kernel, Grid grid, Grid block, void **given, size_t shared, Stream *stream) {
    LOCKED;
    return TRACE("a kernel of PyTorch's\n"), OK;
}

int cudaLaunchKernel(void *kernel, Grid grid, Grid block, void **given, size_t shared, Stream *stream) {
    return __cudaLaunchKernel(kernel, grid, block, given, shared, stream);
}
