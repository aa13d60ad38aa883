/* The least that torch accepts as an allocator, like RMM's: it keeps no statistics. torch has loaded the runtime. */
#include <stddef.h>

int cudaMalloc(void **out, size_t size);
int cudaFree(void *at);

void *allocate(size_t size, int device, void *stream) {
  void *at = 0;
  cudaMalloc(&at, size);
  return at;
}

void release(void *at, size_t size, int device, void *stream) { cudaFree(at); }
