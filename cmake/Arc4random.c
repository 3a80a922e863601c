/* The static libstdc++ and LLVM call arc4random if the glibc that built them had it (2.36), and
 * nothing else in them needs a glibc that new. Like glibc's, this one asks the kernel each time,
 * so it is safe across threads and forks. */

#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

/* Hidden, so that it never replaces the arc4random of the process that loads gemmc. */
__attribute__((visibility("hidden"))) uint32_t arc4random(void) {
  uint32_t value = 0;
  if (getentropy(&value, sizeof value) == 0)
    return value;

  /* An old kernel or a sandbox has no getrandom. */
  int file = open("/dev/urandom", O_RDONLY | O_CLOEXEC);
  ssize_t count = 0;
  do
    count = read(file, &value, sizeof value);
  while (count < 0 && errno == EINTR);
  if (count != sizeof value)
    abort();
  close(file);
  return value;
}
