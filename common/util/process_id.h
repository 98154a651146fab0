#ifndef BUFSRV_COMMON_UTIL_PROCESS_ID_H_
#define BUFSRV_COMMON_UTIL_PROCESS_ID_H_

#include <cstdint>
#include <optional>

namespace bufsrv {

// Fields of /proc/PID/stat. See proc_pid_stat(5).
struct ProcessStat {
  char state = 0;
  int parent = 0;
  uint64_t start_time = 0;
};

// Nothing if this process cannot see one with that pid.
std::optional<ProcessStat> ReadProcessStat(int pid);

// Identifies a process, for as long as it runs. The start time tells it from a
// later process that gets the same pid.
class ProcessId {
 public:
  explicit ProcessId(int pid = 0) : pid_(pid), started_(StartTime(pid)) {}

  int pid() const { return pid_; }
  // Asks /proc. False for a zombie, and for a process that this one cannot see, such as one in
  // another pid namespace.
  bool IsRunning() const { return started_ && StartTime(pid_) == started_; }

 private:
  static std::optional<uint64_t> StartTime(int pid);

  int pid_;
  std::optional<uint64_t> started_;
};

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_UTIL_PROCESS_ID_H_
