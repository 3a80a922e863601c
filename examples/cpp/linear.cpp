// Runs an exported set of scaled_mm kernels for several M, and checks each result.
// CMakeLists.txt says how to build it.
#include "linear.h"

#include <array>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <vector>

#ifdef WITH_CUDA
#include <cuda_runtime.h>
#endif

namespace {

constexpr int64_t n = 256, k = 512, block = 128;
int32_t device = GEMMC_HOST;

void require(bool holds, const char *message) {
  if (!holds) {
    std::fprintf(stderr, "error: %s\n", message);
    std::exit(1);
  }
}

void check(gemmc_status status) { require(status == GEMMC_OK, gemmc_last_error()); }
#ifdef WITH_CUDA
void check(cudaError_t status) { require(status == cudaSuccess, cudaGetErrorString(status)); }
#endif

/// A matrix on the host, with a copy on the GPU if there is one.
template <typename T> class Matrix {
public:
  Matrix(const char *dtype, std::array<int64_t, 2> sizes, std::array<int64_t, 2> strides)
      : dtype(dtype), sizes(sizes), strides(strides), host(offset(sizes[0] - 1, sizes[1] - 1) + 1) {
  }

  T &at(int64_t i, int64_t j) { return host[offset(i, j)]; }

  template <typename Function> void fill(Function value) {
    for (int64_t i = 0; i < sizes[0]; ++i)
      for (int64_t j = 0; j < sizes[1]; ++j)
        at(i, j) = value(i, j);
  }

  gemmc_argument upload() {
    void *data = host.data();
#ifdef WITH_CUDA
    if (device != GEMMC_HOST) {
      check(cudaMalloc(&data, bytes()));
      copy.reset(data, cudaFree);
      check(cudaMemcpy(data, host.data(), bytes(), cudaMemcpyHostToDevice));
    }
#endif
    return {GEMMC_TENSOR, device, dtype, data, sizes.data(), strides.data(), 2, 0, 0, 0};
  }

  void download() {
#ifdef WITH_CUDA
    if (copy)
      check(cudaMemcpy(host.data(), copy.get(), bytes(), cudaMemcpyDeviceToHost));
#endif
  }

private:
  int64_t offset(int64_t i, int64_t j) const { return i * strides[0] + j * strides[1]; }
  size_t bytes() const { return host.size() * sizeof(T); }

  const char *dtype;
  std::array<int64_t, 2> sizes, strides;
  std::vector<T> host;
  std::shared_ptr<void> copy;
};

// Small integers keep every sum exact.
int64_t aValue(int64_t i, int64_t j) { return (i + j) % 3; }
int64_t bValue(int64_t i, int64_t j) { return (i * j + j / 7) % 3; }
uint8_t toE4m3(int64_t value) { return std::array<uint8_t, 3>{0x00, 0x38, 0x40}[value]; }

void run(const linear_kernels &kernels, int64_t m) {
  Matrix<uint8_t> a("e4m3", {m, k}, {k, 1}), b("e4m3", {n, k}, {k, 1});
  // Each column of `a`'s scales starts on a multiple of 16 bytes.
  Matrix<float> aScale("f32", {m, k / block}, {1, (m + 3) / 4 * 4});
  Matrix<float> bScale("f32", {n / block, k / block}, {k / block, 1}), out("f32", {m, n}, {n, 1});
  a.fill([](int64_t i, int64_t j) { return toE4m3(aValue(i, j)); });
  b.fill([](int64_t i, int64_t j) { return toE4m3(bValue(i, j)); });
  aScale.fill([](int64_t i, int64_t j) { return (i + j) % 2 ? 0.5f : 1.0f; });
  bScale.fill([](int64_t i, int64_t j) { return i == j ? 2.0f : 1.0f; });

  gemmc_argument arguments[linear_ARGUMENTS];
  arguments[linear_ARGUMENT_a] = a.upload();
  arguments[linear_ARGUMENT_a_scale] = aScale.upload();
  arguments[linear_ARGUMENT_b] = b.upload();
  arguments[linear_ARGUMENT_b_scale] = bScale.upload();
  arguments[linear_ARGUMENT_out] = out.upload();
  gemmc_launch_options options{};
  options.size = sizeof options;
  options.emulator_sms = 132;
  check(linear_launch(&kernels, arguments, &options));
  out.download();

  for (int64_t i = 0; i < m; ++i) {
    for (int64_t j = 0; j < n; ++j) {
      float sum = 0;
      for (int64_t d = 0; d < k; ++d)
        sum +=
            aValue(i, d) * aScale.at(i, d / block) * bValue(j, d) * bScale.at(j / block, d / block);
      require(out.at(i, j) == sum, "a result is wrong");
    }
  }
  std::printf("M = %d is right on %s\n", int(m), device == GEMMC_HOST ? "the emulator" : "GPU 0");
}

} // namespace

int main() {
#ifdef WITH_CUDA
  if (gemmc_device_info info; gemmc_device_query(0, &info) == GEMMC_OK)
    device = 0;
#endif
  linear_kernels kernels;
  check(linear_create(&kernels, device));
  for (int64_t m : {1, 33, 133})
    run(kernels, m);
  linear_destroy(&kernels);
}
