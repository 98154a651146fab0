#include "kernels/ingest.h"

#include <vector>

#include "common/util/status.h"
#include "common/util/trace.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/run.h"
#include "kernels/gpu/lane.h"
#include "kernels/gpu/transfer.h"

namespace bufsrv::kernels {

static_assert(kMaxIntakeBytes <= Lane::kStageBytes);

absl::Status Ingest(absl::Span<const Intake> pieces, std::byte* base, Device device,
                    absl::FunctionRef<absl::Status(int64_t, std::byte*)> read) {
  const Trace trace("load");
  const auto stage = [&](int64_t index, std::byte* memory) -> absl::StatusOr<Problem> {
    const auto& [dtype, target] = pieces[index];
    ASSIGN_OR_RETURN(const Layout dense, Layout::Contiguous(dtype, target.shape()));
    ASSIGN_OR_RETURN(Problem problem, Problem::Make(dense, target, {}));
    problem.src = memory;
    problem.dst = base + target.offset();
    RETURN_IF_ERROR(read(index, memory));
    return problem;
  };
  // More than Tasks::kUsualThreads, since read() is slower than memcpy().
  constexpr int kMostThreads = 16;
  if (pieces.empty()) return absl::OkStatus();
  if (device.is_gpu()) return StagesToGpu(std::ssize(pieces), device.index(), kMostThreads, stage);

  Tasks tasks(std::ssize(pieces), kMostThreads);
  return tasks.Run([&]() -> absl::Status {
    std::vector<std::byte> memory;
    while (const auto task = tasks.Take()) {
      const auto& [dtype, target] = pieces[*task];
      if (dtype == target.dtype() && target.IsContiguous()) {
        RETURN_IF_ERROR(read(*task, base + target.offset()));
        continue;
      }
      memory.resize(kMaxIntakeBytes);
      ASSIGN_OR_RETURN(const Problem problem, stage(*task, memory.data()));
      RunOnThisThread(problem);
    }
    return absl::OkStatus();
  });
}

}  // namespace bufsrv::kernels
