/* Uses the C API as an application would: `Launch PLAN PTX` scales four numbers on the emulator. */
#include <gemmc/gemmc.h>

#include <stdio.h>

enum { maxFileBytes = 1 << 16 };

static const char *readFile(const char *path, char *text) {
  FILE *file = fopen(path, "rb");
  if (!file)
    return NULL;
  text[fread(text, 1, maxFileBytes - 1, file)] = '\0';
  fclose(file);
  return text;
}

static void report(const char *step, gemmc_status status) {
  printf("%s: %d %s\n", step, status, status == GEMMC_OK ? "ok" : gemmc_last_error());
}

int main(int argc, char **argv) {
  static char plan[maxFileBytes], ptx[maxFileBytes];
  if (argc != 3 || !readFile(argv[1], plan) || !readFile(argv[2], ptx))
    return 2;

  gemmc_kernel *kernel = NULL;
  report("no code", gemmc_kernel_create(plan, NULL, NULL, 0, &kernel));
  report("short cubin", gemmc_kernel_create(plan, NULL, "\177ELF", 4, &kernel));
  report("create", gemmc_kernel_create(plan, ptx, NULL, 0, &kernel));

  float x[4] = {1, 2, 3, 4}, y[4] = {0};
  int64_t size = 4, stride = 1;
  gemmc_argument arguments[] = {
      {GEMMC_TENSOR, GEMMC_HOST, "f32", x, &size, &stride, 1},
      {.kind = GEMMC_REAL, .real = 2.5},
      {GEMMC_TENSOR, GEMMC_HOST, "f32", y, &size, &stride, 1},
  };
  gemmc_launch_options options = {.emulator_sms = 132};
  report("no kernel", gemmc_launch(NULL, arguments, 3, NULL));
  report("no options", gemmc_launch(kernel, arguments, 3, NULL));
  report("no size", gemmc_launch(kernel, arguments, 3, &options));
  options.size = sizeof options;
  report("launch", gemmc_launch(kernel, arguments, 3, &options));
  printf("y = %g %g %g %g\n", y[0], y[1], y[2], y[3]);
  gemmc_kernel_destroy(kernel);
  return 0;
}
