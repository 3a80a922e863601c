/* The gemmc runtime: launches a compiled kernel from its launch plan, on a Hopper GPU or on the
 * CPU emulator. Every function may be called from any thread. See docs/runtime.md. */
#ifndef GEMMC_GEMMC_H
#define GEMMC_GEMMC_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GEMMC_API __attribute__((visibility("default")))

/* The version of this API, which is not the package's. Within a major version, which is also the
 * number in the library's name, nothing here is removed or changes its meaning or layout. The minor
 * version grows with each addition. */
#define GEMMC_API_MAJOR 1
#define GEMMC_API_MINOR 1
#define GEMMC_API_VERSION (GEMMC_API_MAJOR * 1000 + GEMMC_API_MINOR)

/* The GEMMC_API_VERSION of the library that is loaded, which must be at least the header's. */
GEMMC_API int32_t gemmc_api_version(void);

/* The device of a tensor in host memory. Any other device is a CUDA device's ordinal. */
#define GEMMC_HOST (-1)

typedef enum gemmc_status {
  GEMMC_OK = 0,
  GEMMC_ERROR_ARGUMENT = 1,  /* The call was refused, and nothing ran. */
  GEMMC_ERROR_KERNEL = 2,    /* The plan or the code is malformed, or compiles badly. */
  GEMMC_ERROR_DEVICE = 3,    /* No driver, the wrong GPU, or a failure in the driver. */
  GEMMC_ERROR_EMULATION = 4, /* The emulator found a fault in the kernel. */
  GEMMC_ERROR_HOST = 5       /* The host ran out of memory or threads. */
} gemmc_status;

/* Says why this thread's latest failed call failed. Valid until its next failure. */
GEMMC_API const char *gemmc_last_error(void);

typedef struct gemmc_device_info {
  char name[256];
  int32_t sm_count;
  int32_t shared_memory; /* The most bytes that a CTA can have. */
} gemmc_device_info;

GEMMC_API gemmc_status gemmc_device_count(int32_t *count);

/* Fails for a GPU that cannot run gemmc's kernels. Creates no CUDA context. */
GEMMC_API gemmc_status gemmc_device_query(int32_t device, gemmc_device_info *info);

typedef struct gemmc_kernel gemmc_kernel;

/* Copies its inputs and touches no device. Either `ptx` or `cubin` may be NULL: the emulator needs
 * the PTX, and a GPU takes the cubin if it can. */
GEMMC_API gemmc_status gemmc_kernel_create(const char *plan, const char *ptx, const void *cubin,
                                           size_t cubin_bytes, gemmc_kernel **kernel);

/* Loads the code onto a device now, instead of at the first launch there. */
GEMMC_API gemmc_status gemmc_kernel_load(gemmc_kernel *kernel, int32_t device);

/* No unfinished launch and no CUDA graph may still use the kernel. NULL is ignored. */
GEMMC_API void gemmc_kernel_destroy(gemmc_kernel *kernel);

typedef enum gemmc_argument_kind {
  GEMMC_TENSOR = 0,
  GEMMC_INTEGER = 1, /* For an i32 or f32 scalar. */
  GEMMC_REAL = 2     /* For an f32 scalar. */
} gemmc_argument_kind;

typedef struct gemmc_argument {
  gemmc_argument_kind kind;

  /* GEMMC_TENSOR */
  int32_t device;
  const char *dtype; /* As the plan spells it, such as "e4m3". */
  const void *data;
  const int64_t *sizes;
  const int64_t *strides; /* In elements. */
  int32_t rank;
  int32_t read_only; /* Refuse a kernel that would write it. */

  int64_t integer; /* GEMMC_INTEGER */
  double real;     /* GEMMC_REAL */
} gemmc_argument;

/* Zero is the default of every field but `size`. Later versions only add fields at the end. */
typedef struct gemmc_launch_options {
  size_t size;          /* sizeof(gemmc_launch_options) */
  void *stream;         /* A cudaStream_t or CUstream of the tensors' device. */
  int32_t sm_limit;     /* The most SMs that a persistent kernel may use. */
  int32_t emulator_sms; /* If positive, host tensors run on an emulated GPU with this many SMs. */
  uint64_t emulator_seed;
  /* Since 1.1. Memory on the tensors' device for the kernel's scratch tensors, which nothing else
   * may use until the launch has ended. With NULL, the runtime allocates it in stream order. */
  void *workspace;
  size_t workspace_bytes;
} gemmc_launch_options;

/* Since 1.1. How large `options.workspace` must be for these arguments; 0 if it is not used. */
GEMMC_API gemmc_status gemmc_workspace_bytes(gemmc_kernel *kernel, const gemmc_argument *arguments,
                                             size_t count, size_t *bytes);

/* Checks the arguments against the plan and launches on the tensors' device. On a GPU it never
 * waits for the device, and can be captured in a graph. `options` may be NULL. */
GEMMC_API gemmc_status gemmc_launch(gemmc_kernel *kernel, const gemmc_argument *arguments,
                                    size_t count, const gemmc_launch_options *options);

#ifdef __cplusplus
}
#endif

#endif /* GEMMC_GEMMC_H */
