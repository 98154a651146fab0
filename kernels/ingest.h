// Fills arrays from a source that has to be read, such as a file, a piece at a time on several
// threads.
#ifndef BUFSRV_KERNELS_INGEST_H_
#define BUFSRV_KERNELS_INGEST_H_

#include "absl/functional/function_ref.h"
#include "kernels/copy.h"

namespace bufsrv::kernels {

inline constexpr int64_t kMaxIntakeBytes = 2 << 20;

// The source has a piece in C order, as `dtype`, in at most kMaxIntakeBytes. It is not empty.
struct Intake {
  DType dtype;
  Layout target;
};

// `read(i, into)` gives the bytes of pieces[i], and runs on any thread. On the way to a GPU, `into`
// is pinned. Returns when the work is done.
absl::Status Ingest(absl::Span<const Intake> pieces, std::byte* base, Device device,
                    absl::FunctionRef<absl::Status(int64_t, std::byte*)> read);

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_INGEST_H_
