// Brings many arrays into the daemon's memory with few calls, for a binding's `share`.
#ifndef BUFSRV_CLIENT_CPP_BUFFER_GATHER_H_
#define BUFSRV_CLIENT_CPP_BUFFER_GATHER_H_

#include <vector>

#include "bufsrv/client.h"
#include "client/cpp/runtime/wait.h"

namespace bufsrv::internal {

class Session;

// One array to gather.
struct Wanted {
  Array array;
  Device device;                // where it is to be
  int64_t least_alignment = 1;  // of a copy, up to kBufferAlignment
};

struct Gathered {
  std::vector<Buffer> buffers;  // each as its bytes, from the first
  // For each array: its view, and the index of the buffer that has it.
  std::vector<Buffer> views;
  std::vector<size_t> indices;
};

// Copies the arrays, in C order, into one new buffer for each device. An array stays where it is,
// with its strides, if that is a buffer of this daemon, on its device, with the traits asked for.
// Of a follower's array it gives the version that is shown now. It ignores `options.device`.
absl::StatusOr<Gathered> Gather(Session& session, absl::Span<const Wanted> arrays,
                                const AllocateOptions& options, const Interruption& interruption);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_BUFFER_GATHER_H_
