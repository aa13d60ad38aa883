/* A CUDA runtime that hands out address space and runs no kernel. See docs/internals.md. */
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define MIB ((size_t)1 << 20)
#define SPAN ((size_t)1 << 44)
#define CONTEXT (512 * MIB)
#define MOST_BLOCKS 65536
#define MOST_UPLOADS 16
#define PINNED 15 /* the "device" of pinned host blocks */

typedef struct { char *at; size_t size; int device; } Block;
typedef struct { const char *at; size_t size; char bytes[256]; } Upload;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Block blocks[MOST_BLOCKS];
static int block_count;
static char *base, *next;
static size_t used[16];
static int has_context[16];
static uintptr_t handles = 0x1000;
static __thread int current;
static __thread cudaError_t last_error;
/* Small uploads read back until the next kernel: frameworks pass shapes and flags through the device. */
static __thread Upload uploads[MOST_UPLOADS];
static __thread int upload_count;

static size_t setting(const char *name, size_t usual) {
  const char *value = getenv(name);
  return value ? strtoull(value, 0, 10) : usual;
}
static size_t total(void) { return setting("HOLLOW_CUDA_MIB", 16384) * MIB; }
/* As on a GPU, asking a device for memory, or how much it has, creates its context. */
static size_t room(void) {
  has_context[current] = 1;
  size_t taken = CONTEXT + setting("HOLLOW_CUDA_TAKEN_MIB", 0) * MIB + used[current];
  return taken < total() ? total() - taken : 0;
}
static int on_device(const void *at) { return base && (char *)at >= base && (char *)at < base + SPAN; }
static void *new_handle(void) { return (void *)__atomic_add_fetch(&handles, 16, __ATOMIC_RELAXED); }

/* Memory. Addresses are never touched, so a large device costs the host nothing. */

static void *note(char *at, size_t size, int device) {
  blocks[block_count++] = (Block){at, size, device};
  used[device] += size;
  return at;
}
static size_t forget(void *at) {
  size_t size = 0;
  pthread_mutex_lock(&lock);
  for (int i = 0; i < block_count && !size; i++) {
    if (blocks[i].at == at) {
      used[blocks[i].device] -= size = blocks[i].size;
      blocks[i] = blocks[--block_count];
    }
  }
  pthread_mutex_unlock(&lock);
  return size;
}
static void *take(size_t size, int charged) {
  char *at = 0;
  size = (size + 511) / 512 * 512;
  pthread_mutex_lock(&lock);
  if (!base) next = base = mmap(0, SPAN, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base != MAP_FAILED && next + size <= base + SPAN && block_count < MOST_BLOCKS && (!charged || size <= room())) {
    at = charged ? note(next, size, current) : next;
    next += size;
  }
  pthread_mutex_unlock(&lock);
  return at;
}

cudaError_t cudaMalloc(void **out, size_t size) { return (*out = take(size, 1)) ? 0 : (last_error = cudaErrorMemoryAllocation); }
cudaError_t cudaFree(void *at) { forget(at); return 0; }
cudaError_t cudaMemGetInfo(size_t *free, size_t *all) { *free = room(), *all = total(); return 0; }
CUresult cuMemAlloc(CUdeviceptr *out, size_t size) { return (*out = (CUdeviceptr)take(size, 1)) ? 0 : CUDA_ERROR_OUT_OF_MEMORY; }

/* Pinned memory is resident and, as with the real driver, counts as shared rather than anonymous. */
cudaError_t cudaHostAlloc(void **out, size_t size, unsigned flags) {
  *out = mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  if (*out == MAP_FAILED || block_count == MOST_BLOCKS) return last_error = cudaErrorMemoryAllocation;
  pthread_mutex_lock(&lock);
  note(*out, size, PINNED);
  pthread_mutex_unlock(&lock);
  return 0;
}
cudaError_t cudaFreeHost(void *at) { munmap(at, forget(at)); return 0; }
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *out, const void *at) {
  *out = (struct cudaPointerAttributes){.type = on_device(at) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered};
  pthread_mutex_lock(&lock);
  for (int i = 0; i < block_count; i++)
    if (blocks[i].device == PINNED && (size_t)((char *)at - blocks[i].at) < blocks[i].size) out->type = cudaMemoryTypeHost;
  pthread_mutex_unlock(&lock);
  return 0;
}

/* backend:cudaMallocAsync. */
static size_t pooled, pooled_peak;
cudaError_t cudaMallocAsync(void **out, size_t size, cudaStream_t stream) {
  cudaError_t error = cudaMalloc(out, size);
  if (!error && (pooled += (size + 511) / 512 * 512) > pooled_peak) pooled_peak = pooled;
  return error;
}
cudaError_t cudaFreeAsync(void *at, cudaStream_t stream) { pooled -= forget(at); return 0; }
cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr which, void *out) {
  *(uint64_t *)out = which == cudaMemPoolAttrUsedMemHigh || which == cudaMemPoolAttrReservedMemHigh ? pooled_peak : pooled;
  return 0;
}
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr which, void *value) {
  if (which == cudaMemPoolAttrUsedMemHigh) pooled_peak = pooled;
  return 0;
}

/* Expandable segments. */
CUresult cuMemAddressReserve(CUdeviceptr *out, size_t size, size_t align, CUdeviceptr at, unsigned long long flags) {
  return (*out = (CUdeviceptr)take(size, 0)) ? 0 : CUDA_ERROR_OUT_OF_MEMORY;
}
CUresult cuMemCreate(CUmemGenericAllocationHandle *out, size_t size, const CUmemAllocationProp *prop, unsigned long long flags) {
  return (*out = (uintptr_t)take(size, 1)) ? 0 : CUDA_ERROR_OUT_OF_MEMORY;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { forget((void *)handle); return 0; }
CUresult cuMemGetAllocationGranularity(size_t *out, const CUmemAllocationProp *prop, CUmemAllocationGranularity_flags flags) {
  *out = 2 * MIB;
  return 0;
}
CUresult cuDeviceGetAttribute(int *out, CUdevice_attribute which, CUdevice device) { *out = 0; return 0; }

/* Copies and kernels. */

static void read_back(void *to, const char *from, size_t size) {
  memset(to, 0, size);
  for (int i = 0; i < upload_count; i++)
    if (from >= uploads[i].at && from + size <= uploads[i].at + uploads[i].size)
      memcpy(to, uploads[i].bytes + (from - uploads[i].at), size);
}
cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  Upload upload = {to, size};
  if (on_device(to) && (size > sizeof upload.bytes || upload_count == MOST_UPLOADS)) return upload_count = 0;
  void *target = on_device(to) ? upload.bytes : to;
  on_device(from) ? read_back(target, from, size) : (void)memmove(target, from, size);
  if (on_device(to)) uploads[upload_count++] = upload;
  return 0;
}
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
  return cudaMemcpy(to, from, size, kind);
}
cudaError_t cudaMemsetAsync(void *at, int value, size_t size, cudaStream_t stream) { return upload_count = 0; }
unsigned __cudaPushCallConfiguration(void) { return upload_count = 0; }

/* The device: shaped like an A100. */

cudaError_t cudaGetDeviceCount(int *out) { *out = setting("HOLLOW_CUDA_DEVICES", 1); return 0; }
cudaError_t cudaGetDevice(int *out) { *out = current; return 0; }
cudaError_t cudaSetDevice(int device) { has_context[current = device] = 1; return 0; }
cudaError_t cudaDriverGetVersion(int *out) { *out = CUDART_VERSION; return 0; }
cudaError_t cudaRuntimeGetVersion(int *out) { *out = CUDART_VERSION; return 0; }
const char *cudaGetErrorString(cudaError_t error) { return error == cudaErrorMemoryAllocation ? "out of memory" : "unknown error"; }
const char *cudaGetErrorName(cudaError_t error) { return error == cudaErrorMemoryAllocation ? "cudaErrorMemoryAllocation" : "cudaErrorUnknown"; }
cudaError_t cudaPeekAtLastError(void) { return last_error; }
cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = 0;
  return error;
}
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *out, int device) {
  *out = (struct cudaDeviceProp){
      .name = "Hollow GPU", .totalGlobalMem = total(), .major = 8, .warpSize = 32, .multiProcessorCount = 108,
      .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .maxBlocksPerMultiProcessor = 32,
      .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {INT32_MAX, 65535, 65535}, .sharedMemPerBlock = 49152,
      .sharedMemPerBlockOptin = 166912, .sharedMemPerMultiprocessor = 167936, .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536, .l2CacheSize = 40 * MIB, .unifiedAddressing = 1};
  return 0;
}
cudaError_t cudaDeviceGetAttribute(int *out, enum cudaDeviceAttr which, int device) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: *out = 8; break;
    case cudaDevAttrComputeCapabilityMinor: *out = 0; break;
    case cudaDevAttrMultiProcessorCount: *out = 108; break;
    case cudaDevAttrWarpSize: *out = 32; break;
    case cudaDevAttrMaxThreadsPerBlock: *out = 1024; break;
    default: *out = 65535;
  }
  return 0;
}
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *out, const void *kernel) {
  *out = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 80, .binaryVersion = 80};
  return 0;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *out, const void *kernel, int threads, size_t shared, unsigned flags) {
  *out = 2;
  return 0;
}

/* Streams and events: all work is done at once. Waits are counted, so that a test can show that there was none. */

static long waits;
long hollow_waits(void) { return waits; }
static cudaError_t count_wait(void) { __atomic_add_fetch(&waits, 1, __ATOMIC_RELAXED); return 0; }
cudaError_t cudaDeviceSynchronize(void) { return count_wait(); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return count_wait(); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return count_wait(); }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) { *least = 0, *most = -5; return 0; }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *out, unsigned flags, int priority) { *out = new_handle(); return 0; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *out, unsigned flags) { *out = new_handle(); return 0; }
cudaError_t cudaEventElapsedTime(float *out, cudaEvent_t start, cudaEvent_t end) { *out = 0; return 0; }

/* CUDA graphs: enough for torch to give a capture its private pool. */
static cudaStream_t capturing;
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) { capturing = stream; return 0; }
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *out) { capturing = 0, *out = new_handle(); return 0; }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *out, cudaGraph_t graph, unsigned long long flags) { *out = new_handle(); return 0; }
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) { *count = 1; return 0; }
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *out) { *out = capturing && stream == capturing; return 0; }
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *out, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges, size_t *count) {
  if (id) *id = 1;
  return cudaStreamIsCapturing(stream, out);
}

/* The driver, which torch opens by name or asks the runtime for. */

static int nothing(void) { return 0; }
CUresult cuCtxGetCurrent(CUcontext *out) { *out = (CUcontext)&lock; return 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice device) { return cuCtxGetCurrent(out); }
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) { *flags = 0, *active = has_context[device]; return 0; }
CUresult cuDriverGetVersion(int *out) { *out = CUDART_VERSION; return 0; }
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *found) {
  void *own = dlsym(RTLD_DEFAULT, name);
  *out = own ? own : nothing;
  if (found) *found = cudaDriverEntryPointSuccess;
  return 0;
}

/* NVML. */

int nvmlSystemGetCudaDriverVersion_v2(int *out) { *out = CUDART_VERSION; return 0; }
int nvmlDeviceGetCount_v2(int *out) { return cudaGetDeviceCount(out); }
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count) { *count = 0; return 0; }
int nvmlDeviceGetGpuFabricInfoV(void) { return 3; /* not supported */ }

/* cuBLAS, cuDNN and NCCL. */

size_t cudnnGetVersion(void) { return 92400; }
int ncclGetVersion(int *out) { *out = 23007; return 0; }
int cublasCreate_v2(void **out) { *out = new_handle(); return 0; }
int cublasLtCreate(void **out) { *out = new_handle(); return 0; }
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *op, void *a, void *b, void *c, void *d, void *preference, int most,
                                   void *results, int *count) {
  *count = 1;
  return 0;
}
