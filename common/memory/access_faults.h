#ifndef BUFSRV_COMMON_MEMORY_ACCESS_FAULTS_H_
#define BUFSRV_COMMON_MEMORY_ACCESS_FAULTS_H_

namespace bufsrv {

// The names of memfds, by which /proc/self/maps tells our host memory from any other: that of an
// allocation, and that of the empty file behind a sleeping follower's addresses.
inline constexpr char kMemoryFileName[] = "bufsrv";
inline constexpr char kAsleepFileName[] = "asleep-bufsrv";

// Installs a handler of SIGSEGV, the first time that it is called. If the fault is a write to our
// read-only host memory, or a use of sleeping memory, the handler prints one line that says so.
// Every fault then goes on to the handler that was there before.
void ExplainAccessFaults();

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_MEMORY_ACCESS_FAULTS_H_
