// Everything but ExplainAccessFaults() runs in a signal handler, so it takes no lock and allocates
// nothing.
#include "common/memory/access_faults.h"

#include <fcntl.h>
#include <ucontext.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <charconv>
#include <csignal>
#include <cstdint>
#include <string_view>

#include "common/util/fd.h"

namespace bufsrv {
namespace {

constinit struct sigaction earlier_handler = {};

// The cause of a fault at `address`, if this line of /proc/self/maps has that address and is ours.
std::string_view CauseIn(std::string_view line, uintptr_t address) {
  uintptr_t begin = 0;
  uintptr_t end = 0;
  const char* const last = line.end();
  const char* const dash = std::from_chars(line.begin(), last, begin, 16).ptr;
  if (dash != last) std::from_chars(dash + 1, last, end, 16);
  constexpr std::string_view kPrefix = "/memfd:";
  const size_t prefix = line.find(kPrefix);
  if (address < begin || address >= end || prefix == std::string_view::npos) return {};
  std::string_view name = line.substr(prefix + kPrefix.size());
  name = name.substr(0, name.find(' '));
  if (name == kAsleepFileName) {
    return "bufsrv: the program used the memory of a follower that is asleep; call wake() first\n";
  }
  if (name != kMemoryFileName || line.find(" r--s ") == std::string_view::npos) return {};
  return "bufsrv: the program wrote to read-only memory: a read-only buffer, or a frame that other"
         " readers may get. Change a copy instead; for a model, call eval() first\n";
}

std::string_view CauseAt(uintptr_t address) {
  const Fd maps(open("/proc/self/maps", O_RDONLY | O_CLOEXEC));
  std::array<char, 512> chunk;
  std::array<char, 160> line;  // Ours are shorter.
  size_t length = 0;
  for (ssize_t size = 0; (size = read(maps.get(), chunk.data(), chunk.size())) > 0;) {
    for (const char next : std::string_view(chunk.data(), size)) {
      if (next != '\n') {
        if (length < line.size()) line[length++] = next;
        continue;
      }
      const std::string_view cause = CauseIn({line.data(), length}, address);
      if (!cause.empty()) return cause;
      length = 0;
    }
  }
  return {};
}

// The address that the thread may not access, or 0.
uintptr_t ForbiddenAddress(const siginfo_t& info, [[maybe_unused]] const ucontext_t& context) {
  if (info.si_code == SEGV_ACCERR) return reinterpret_cast<uintptr_t>(info.si_addr);
#ifdef __x86_64__
  // A later handler, such as Python's faulthandler, passes the signal on by raising it again.
  if (info.si_code == SI_TKILL) return context.uc_mcontext.gregs[REG_CR2];
#endif
  return 0;
}

void OnFault(int signal, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  if (const uintptr_t address = ForbiddenAddress(*info, *static_cast<ucontext_t*>(context))) {
    const std::string_view cause = CauseAt(address);
    [[maybe_unused]] const ssize_t ignored = write(STDERR_FILENO, cause.data(), cause.size());
  }
  errno = saved_errno;
  if (earlier_handler.sa_handler == SIG_DFL || earlier_handler.sa_handler == SIG_IGN) {
    // A fault happens again when this returns. A signal that was sent does not.
    sigaction(signal, &earlier_handler, nullptr);
    if (info->si_code <= 0) raise(signal);
  } else if ((earlier_handler.sa_flags & SA_SIGINFO) != 0) {
    earlier_handler.sa_sigaction(signal, info, context);
  } else {
    earlier_handler.sa_handler(signal);
  }
}

}  // namespace

void ExplainAccessFaults() {
  static constinit std::atomic<bool> installed = false;
  if (installed.exchange(true)) return;
  sigaction(SIGSEGV, nullptr, &earlier_handler);
  struct sigaction ours = earlier_handler;  // so that it runs with the mask and flags that it chose
  ours.sa_sigaction = OnFault;
  ours.sa_flags |= SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGSEGV, &ours, nullptr);
}

}  // namespace bufsrv
