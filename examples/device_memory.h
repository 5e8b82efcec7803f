/* wavefit allocates nothing, so the examples bring their own memory: CUDA's if there is a GPU. */
#ifndef WAVEFIT_EXAMPLES_DEVICE_MEMORY_H_
#define WAVEFIT_EXAMPLES_DEVICE_MEMORY_H_

/* NOLINTBEGIN(modernize-*): this header is C. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wavefit/wavefit.h>

#ifdef HAVE_CUDA
#include <cuda_runtime_api.h>
#endif

static inline wavefit_device best_device(void) {
  wavefit_device device = {WAVEFIT_CPU, 0};
#ifdef HAVE_CUDA
  int32_t count = 0;
  if (wavefit_device_count(WAVEFIT_CUDA, &count) == WAVEFIT_OK) device.type = WAVEFIT_CUDA;
#endif
  return device;
}

static inline const char* device_label(wavefit_device device) {
  return device.type == WAVEFIT_CUDA ? "cuda" : "cpu";
}

static inline wavefit_buffer allocate(wavefit_device device, size_t bytes) {
  wavefit_buffer buffer = {NULL, bytes};
  if (bytes == 0) return buffer;
  if (device.type == WAVEFIT_CPU) buffer.data = malloc(bytes);
#ifdef HAVE_CUDA
  if (device.type == WAVEFIT_CUDA) cudaMalloc(&buffer.data, bytes);
#endif
  if (buffer.data == NULL) {
    fprintf(stderr, "could not allocate %zu bytes\n", bytes);
    exit(EXIT_FAILURE);
  }
  return buffer;
}

static inline void release(wavefit_device device, wavefit_buffer buffer) {
  if (device.type == WAVEFIT_CPU) free(buffer.data);
#ifdef HAVE_CUDA
  if (device.type == WAVEFIT_CUDA) cudaFree(buffer.data);
#endif
}

/* Either way between the host and the device. It waits for work on the default stream. */
static inline void copy_bytes(wavefit_device device, void* to, const void* from, size_t bytes) {
  if (bytes == 0) return;
  if (device.type == WAVEFIT_CPU) memcpy(to, from, bytes);
#ifdef HAVE_CUDA
  if (device.type == WAVEFIT_CUDA) cudaMemcpy(to, from, bytes, cudaMemcpyDefault);
#endif
}
/* NOLINTEND(modernize-*) */

#endif /* WAVEFIT_EXAMPLES_DEVICE_MEMORY_H_ */
