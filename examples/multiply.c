/* Quantises a weight and multiplies by it, through the C interface. */
#include <math.h>

#include "device_memory.h"

enum { M = 3, N = 40, K = 128 };

static void check(wavefit_status status) {
  if (status == WAVEFIT_OK) return;
  fprintf(stderr, "%s: %s\n", wavefit_status_name(status), wavefit_last_error());
  exit(EXIT_FAILURE);
}

static wavefit_tensor matrix(wavefit_device device, void* data, int64_t rows, int64_t columns) {
  const wavefit_tensor tensor = {.data = data,
                                 .dtype = WAVEFIT_FP32,
                                 .rank = 2,
                                 .device = device,
                                 .sizes = {rows, columns},
                                 .strides = {columns, 1}};
  return tensor;
}

int main(void) {
  /* NF4 holds -1, 0 and 1 exactly, so the product can be checked against the dense one. */
  static float a[M][K];
  static float w[N][K];
  static float y[M][N];
  for (int k = 0; k < K; ++k) {
    for (int m = 0; m < M; ++m) a[m][k] = sinf((float)(m * K + k));
    for (int n = 0; n < N; ++n) w[n][k] = (float)((n + 1) * ((n * n + k) % 3 - 1));
  }

  const wavefit_device device = best_device();
  wavefit_weight_4bit weight = {.struct_size = sizeof(weight),
                                .code = WAVEFIT_NF4,
                                .block_size = 64,
                                .rank = 2,
                                .device = device,
                                .sizes = {N, K}};
  size_t bytes = 0;
  check(wavefit_weight_4bit_bytes(&weight, &bytes));
  const wavefit_buffer storage = allocate(device, bytes);
  check(wavefit_weight_4bit_bind(&weight, storage));

  const wavefit_buffer memory = allocate(device, sizeof(w) + sizeof(a) + sizeof(y));
  char* base = memory.data;
  const wavefit_tensor w_tensor = matrix(device, base, N, K);
  const wavefit_tensor a_tensor = matrix(device, base + sizeof(w), M, K);
  const wavefit_tensor y_tensor = matrix(device, base + sizeof(w) + sizeof(a), M, N);
  copy_bytes(device, w_tensor.data, w, sizeof(w));
  copy_bytes(device, a_tensor.data, a, sizeof(a));
  check(wavefit_quantize_4bit(&w_tensor, &weight, NULL)); /* plain scales need no workspace */

  wavefit_gemm_4bit_options options = {.struct_size = sizeof(options)};
  check(wavefit_gemm_4bit_workspace(&a_tensor, &weight, NULL, &y_tensor, &options, &bytes));
  options.workspace = allocate(device, bytes);
  check(wavefit_gemm_4bit(&a_tensor, &weight, NULL, &y_tensor, &options));
  copy_bytes(device, y, y_tensor.data, sizeof(y));
  release(device, options.workspace);
  release(device, memory);
  release(device, storage);

  int wrong = 0;
  for (int i = 0; i < M * N; ++i) {
    double expected = 0;
    for (int k = 0; k < K; ++k) expected += (double)a[i / N][k] * w[i % N][k];
    wrong += !(fabs(y[i / N][i % N] - expected) < 1e-3);
  }
  printf("%s on %s\n", wrong == 0 ? "correct" : "WRONG", device_label(device));
  return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
