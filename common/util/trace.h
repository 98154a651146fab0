#ifndef BUFSRV_COMMON_UTIL_TRACE_H_
#define BUFSRV_COMMON_UTIL_TRACE_H_

namespace bufsrv {

// An NVTX range in the domain "bufsrv", for a profiler such as Nsight Systems. Without one it costs
// a few nanoseconds.
class Trace {
 public:
  explicit Trace(const char* name);
  Trace(Trace&&) = delete;
  ~Trace();
};

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_UTIL_TRACE_H_
