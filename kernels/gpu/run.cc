#include "kernels/gpu/run.h"

#include <map>
#include <optional>
#include <utility>

#include "common/memory/cuda_driver.h"
#include "common/util/mutex.h"
#include "common/util/status.h"
#include "kernels/gpu/batch_kernel.h"
#include "kernels/gpu/launch.h"

namespace bufsrv::kernels {
namespace {

// A pool of our own, because the default one's settings are the program's.
absl::StatusOr<cudaMemPool_t> ScratchPool(int gpu) {
  static Mutex mutex;
  static auto* const pools = new std::map<int, cudaMemPool_t>;
  {
    MutexLock lock(&mutex);
    if (const auto found = pools->find(gpu); found != pools->end()) return found->second;
  }
  cudaMemPoolProps properties = {};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {cudaMemLocationTypeDevice, gpu};
  cudaMemPool_t fresh = nullptr;
  RETURN_IF_ERROR(gpu::Check(cudaMemPoolCreate(&fresh, &properties), "cudaMemPoolCreate"));
  uint64_t kept_bytes = 32 << 20;
  cudaMemPoolSetAttribute(fresh, cudaMemPoolAttrReleaseThreshold, &kept_bytes);
  // Of threads that race here, the first keeps its pool.
  mutex.Lock();
  cudaMemPool_t pool = pools->try_emplace(gpu, fresh).first->second;
  mutex.Unlock();
  if (pool != fresh) cudaMemPoolDestroy(fresh);
  return pool;
}

template <typename T>
absl::Status Upload(const Queue& queue, absl::Span<const T> values, std::optional<Scratch>& copy) {
  // A graph would keep the address of `values`, and read it after it is gone.
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  cudaStreamIsCapturing(queue.stream, &capture);
  if (capture != cudaStreamCaptureStatusNone) {
    return Invalid(
        "a graph capture has no room for so long a scale or offset; 16 numbers always fit");
  }
  const size_t bytes = values.size() * sizeof(T);
  ASSIGN_OR_RETURN(Scratch scratch, Scratch::Allocate(queue, static_cast<int64_t>(bytes)));
  copy.emplace(std::move(scratch));
  return gpu::Check(
      cudaMemcpyAsync(copy->data(), values.data(), bytes, cudaMemcpyHostToDevice, queue.stream),
      "copying a table to the GPU");
}

absl::Status EnqueuePlan(const Queue& queue, Plan& plan) {
  std::optional<Scratch> table;
  if (!plan.table.empty()) RETURN_IF_ERROR(Upload<uint32_t>(queue, plan.table, table));
  if (table) plan.common().scaling.table = table->data();
  const auto start = [&](const auto& params) { return Start(params, plan.launch, queue.stream); };
  return gpu::Check(std::visit(start, plan.params), "starting a kernel");
}

}  // namespace

absl::StatusOr<gpu::Scope> EnterContextOf(const Queue& queue) {
  ASSIGN_OR_RETURN(CUcontext context, gpu::ContextOf(queue.stream, queue.gpu));
  ASSIGN_OR_RETURN(gpu::Scope scope, gpu::Scope::Enter(context));
  if (const Device streams = Device::Current(); streams != Device::Cuda(queue.gpu)) {
    return Invalid("the stream is on ", streams.ToString(), " and the arrays are on ",
                   Device::Cuda(queue.gpu).ToString());
  }
  return scope;
}

absl::StatusOr<Scratch> Scratch::Allocate(const Queue& queue, int64_t bytes) {
  ASSIGN_OR_RETURN(cudaMemPool_t pool, ScratchPool(queue.gpu));
  void* data = nullptr;
  if (const cudaError_t result = cudaMallocFromPoolAsync(&data, bytes, pool, queue.stream)) {
    return gpu::Check(result, absl::StrCat("taking ", bytes, " bytes of scratch memory"));
  }
  return Scratch(static_cast<std::byte*>(data), queue.stream);
}

Scratch::Scratch(Scratch&& other) noexcept
    : data_(std::exchange(other.data_, nullptr)), stream_(other.stream_) {}

Scratch::~Scratch() {
  if (data_ != nullptr) cudaFreeAsync(data_, stream_);
}

// NOLINTBEGIN(misc-no-recursion): a step through scratch memory is aligned on that side.
absl::Status Enqueue(const Queue& queue, const Problem& problem, const Tuning& tuning) {
  // A GPU cannot load an unaligned element, but it can move its bytes.
  if (!problem.IsPlain()) {
    if (!problem.IsAligned(&Dim::src)) return EnqueueStaged(queue, problem, false);
    if (!problem.IsAligned(&Dim::dst)) return EnqueueStaged(queue, problem, true);
  }
  const int64_t most = kMaxLaunchBytes / problem.widest();
  if (problem.elements() <= most) {
    Plan plan = MakePlan(problem, {}, tuning);
    return EnqueuePlan(queue, plan);
  }
  Problem sorted = problem;
  sorted.SortForCutting();
  const Pieces pieces(std::move(sorted), most);
  for (int64_t i = 0; i < pieces.size(); ++i) RETURN_IF_ERROR(Enqueue(queue, pieces[i], tuning));
  return absl::OkStatus();
}

absl::Status EnqueueStaged(const Queue& queue, Problem problem, bool convert_first) {
  const int64_t bytes = problem.elements() * ItemSize(convert_first ? problem.to : problem.from);
  ASSIGN_OR_RETURN(const Scratch scratch, Scratch::Allocate(queue, bytes));
  problem.SortBy(&Dim::dst);
  const Problem::Steps steps = problem.Through(scratch.data(), convert_first);
  RETURN_IF_ERROR(Enqueue(queue, steps.first));
  return Enqueue(queue, steps.second);
}
// NOLINTEND(misc-no-recursion)

absl::Status EnqueueStack(const Queue& queue, const Problem& problem,
                          absl::Span<const int64_t> item_shifts) {
  Plan plan = MakePlan(problem, item_shifts);
  std::optional<Scratch> shifts;
  RETURN_IF_ERROR(Upload(queue, item_shifts, shifts));
  if (shifts) plan.common().item_src = reinterpret_cast<const int64_t*>(shifts->data());
  return EnqueuePlan(queue, plan);
}

absl::Status EnqueueEach(const Queue& queue, absl::Span<const Problem> problems) {
  std::vector<BatchRun> runs;
  for (const Problem& problem : problems) {
    const int64_t bytes = problem.elements() * problem.widest();
    if (problem.IsPlain() && problem.IsDense(&Dim::src) && problem.IsDense(&Dim::dst) &&
        (BatchKernel::IsAligned(problem.src, problem.dst) ||
         bytes <= BatchKernel::kMaxUnalignedBytes)) {
      runs.push_back({problem.src, problem.dst, bytes, 0});
    } else {
      RETURN_IF_ERROR(Enqueue(queue, problem));
    }
  }
  if (runs.empty()) return absl::OkStatus();
  const Launch launch = BatchKernel::Plan(runs);
  std::optional<Scratch> table;
  RETURN_IF_ERROR(Upload<BatchRun>(queue, runs, table));
  BatchParams params = {nullptr, static_cast<uint32_t>(runs.size())};
  if (table) params.runs = reinterpret_cast<const BatchRun*>(table->data());
  return gpu::Check(Start(params, launch, queue.stream), "starting a kernel");
}

}  // namespace bufsrv::kernels
