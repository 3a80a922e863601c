/* Runs the kernel that docs/guide.md exports, on the emulator, for several M. */
#include "squared_relu.h"
#include <stdio.h>
#include <string.h>

#define MATRIX(type, array, rows, columns, ...)                                                    \
  {                                                                                                \
    .kind = GEMMC_TENSOR, .device = GEMMC_HOST, .dtype = type, .data = array, .rank = 2,           \
    .sizes = (int64_t[]){rows, columns}, .strides = (int64_t[]) {                                  \
      __VA_ARGS__                                                                                  \
    }                                                                                              \
  }

enum { MAX_M = 256, N = 256, K = 512 };
static _Alignas(16) uint8_t a[MAX_M * K], b[N * K];
static _Alignas(16) float a_scale[K / 128 * MAX_M], b_scale[N / 128 * K / 128];
static _Alignas(16) uint16_t residual[MAX_M * N], out[MAX_M * N];

static int run(const squared_relu_kernels *kernels, int m) {
  int pitch = (m + 3) / 4 * 4; /* Each column of a_scale starts on 16 bytes. */
  gemmc_argument arguments[squared_relu_ARGUMENTS] = {
      MATRIX("e4m3", a, m, K, K, 1),        MATRIX("f32", a_scale, m, K / 128, 1, pitch),
      MATRIX("e4m3", b, N, K, K, 1),        MATRIX("f32", b_scale, N / 128, K / 128, K / 128, 1),
      MATRIX("bf16", residual, m, N, N, 1), MATRIX("bf16", out, m, N, N, 1)};
  gemmc_launch_options options = {.size = sizeof options, .emulator_sms = 132};
  memset(a_scale, 0, sizeof a_scale);
  a_scale[pitch + m - 1] = b_scale[1] = 0.5f; /* Only the last row's second block counts. */
  if (squared_relu_launch(kernels, arguments, &options))
    return puts(gemmc_last_error()), 1;
  int wrong = out[(m - 1) * N] != 0x4480; /* (128 / 4) ** 2 in BF16 */
  printf("M = %d: %s\n", m, wrong ? "wrong" : "right");
  return wrong;
}

int main(void) {
  memset(a, 0x38, sizeof a); /* 1 in E4M3 */
  memset(b, 0x38, sizeof b);
  squared_relu_kernels kernels;
  if (squared_relu_create(&kernels, GEMMC_HOST))
    return puts(gemmc_last_error()), 1;
  int failed = run(&kernels, 1) || run(&kernels, 5) || run(&kernels, 133);
  squared_relu_destroy(&kernels);
  return failed;
}
