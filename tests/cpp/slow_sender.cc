// With $LD_PRELOAD naming this, a thread stalls after each sendmsg(), as on a busy host when the
// receiver takes its core.
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" [[gnu::visibility("default")]] ssize_t sendmsg(int socket, const msghdr* message,
                                                          int flags) {
  const ssize_t sent = syscall(SYS_sendmsg, socket, message, flags);
  const int error = errno;
  usleep(5000);
  errno = error;
  return sent;
}
