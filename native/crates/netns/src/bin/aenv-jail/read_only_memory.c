// Loaded into QEMU, which opens a memory image for writing even to map it privately, and punches holes in it when its
// guest frees pages. The image is mounted read-only, so the kernel refuses both. This library grants nothing: it only
// keeps QEMU from giving up.
#include <errno.h>
#include <linux/fcntl.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int open64(const char *path, int flags, int mode) {
  int descriptor = syscall(SYS_openat, AT_FDCWD, path, flags, mode);
  if (descriptor >= 0 || errno != EROFS || strcmp(path, "memory") != 0) return descriptor;
  return syscall(SYS_openat, AT_FDCWD, path, (flags & ~O_ACCMODE) | O_RDONLY, mode);
}

// What `open` without a mode compiles to in a fortified program.
int __open64_2(const char *path, int flags) { return open64(path, flags, 0); }

int fallocate64(int descriptor, int mode, long offset, long length) {
  if ((syscall(SYS_fcntl, descriptor, F_GETFL) & O_ACCMODE) == O_RDONLY) return 0;
  return syscall(SYS_fallocate, descriptor, mode, offset, length);
}
