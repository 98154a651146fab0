// Fills arrays from a source that has to be read, such as a file, a piece at a time on several
// threads.
#ifndef BUFSRV_KERNELS_INGEST_H_
#define BUFSRV_KERNELS_INGEST_H_

#include "absl/functional/function_ref.h"
#include "kernels/copy.h"

namespace bufsrv::kernels {

// Large enough to hide the driver's cost for each copy.
inline constexpr int64_t kMaxIntakeBytes = 2 << 20;

// One piece to read. The source has its elements in C order, as `dtype`, in 1 to kMaxIntakeBytes
// bytes. `target` says where they go, counted from Ingest()'s `base`.
struct Intake {
  DType dtype;
  Layout target;
};

// Reads every piece and casts it into its target on `device`. Returns when that is done. `read(i,
// into)` must write the bytes of pieces[i] to `into`, and may run on several threads at once. On
// the way to a GPU, `into` is pinned.
absl::Status Ingest(absl::Span<const Intake> pieces, std::byte* base, Device device,
                    absl::FunctionRef<absl::Status(int64_t, std::byte*)> read);

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_INGEST_H_
