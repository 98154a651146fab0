#include "tests/cpp/routes.h"

#include <algorithm>
#include <array>

#include "common/memory/cuda_driver.h"
#include "common/util/status.h"
#include "kernels/copy.h"
#include "kernels/gpu/run.h"
#include "kernels/gpu/transfer.h"
#include "tests/cpp/emulator.h"
#include "tests/cpp/reference.h"

namespace bufsrv::test {
namespace {

using kernels::Problem;

void MustRun(cudaError_t result) {
  if (result != cudaSuccess) Abandon(gpu::Check(result, "CUDA"));
}

absl::Status RunThroughApi(const Case& c, std::byte* src, Device from, std::byte* dst, Device to) {
  if (!c.stacked) return kernels::Copy({src, c.from, from}, {dst, c.to, to}, c.how);
  const Layout item = Must(c.from.Index({int64_t{0}}));
  std::vector<kernels::Operand> items;
  items.reserve(c.from.shape()[0]);
  for (int64_t i = 0; i < c.from.shape()[0]; ++i) {
    items.push_back({src + i * c.from.strides()[0], item, from});
  }
  return kernels::Stack(items, {dst, c.to, to}, c.how);
}

absl::Status RunEmulated(const Case& c, Bytes& src, Bytes& dst) {
  Problem problem = MakeProblem(c, src.data(), dst.data());
  const bool aligned =
      problem.IsAligned(&kernels::Dim::src) && problem.IsAligned(&kernels::Dim::dst);
  // What is unaligned takes two plain steps on a GPU, and those are emulated in other cases.
  if (problem.elements() == 0 || !(aligned || problem.IsPlain())) {
    return RunThroughApi(c, src.data(), Device::Cpu(), dst.data(), Device::Cpu());
  }
  std::vector<int64_t> shifts;
  for (int64_t i = 0; c.stacked && i < c.to.shape()[0]; ++i) {
    shifts.push_back(i * problem.dims[0].src);
  }
  Emulate(kernels::MakePlan(problem, shifts, c.tuning.value_or(kernels::Tuning())), shifts);
  return absl::OkStatus();
}

absl::Status RunOn(Route route, const Case& c, Bytes src, Bytes& dst) {
  const Device cpu = Device::Cpu();
  const Device gpu = Device::Cuda(0);
  if (route == Route::kCpu) return RunThroughApi(c, src.data(), cpu, dst.data(), cpu);
  if (route == Route::kEmulatedGpu) return RunEmulated(c, src, dst);
  const GpuBytes gpu_src(src);
  if (route == Route::kGpuToHost) return RunThroughApi(c, gpu_src.data(), gpu, dst.data(), cpu);
  const GpuBytes gpu_dst(dst);
  if (route == Route::kHostToGpu) {
    RETURN_IF_ERROR(RunThroughApi(c, src.data(), cpu, gpu_dst.data(), gpu));
  } else if (c.tuning && c.to.elements() > 0) {
    RETURN_IF_ERROR(
        kernels::Enqueue({0, nullptr}, MakeProblem(c, gpu_src.data(), gpu_dst.data()), *c.tuning));
  } else if (route == Route::kGpu) {
    RETURN_IF_ERROR(RunThroughApi(c, gpu_src.data(), gpu, gpu_dst.data(), gpu));
  } else if (c.to.elements() > 0) {
    // The path between two GPUs, with one GPU at both ends.
    RETURN_IF_ERROR(kernels::GpuToGpu(MakeProblem(c, gpu_src.data(), gpu_dst.data()), 0, 0));
  }
  dst = gpu_dst.Download();
  return absl::OkStatus();
}

std::string Describe(const Layout& layout) {
  return absl::StrCat(DTypeName(layout.dtype()), FormatDims(layout.shape()), " strides ",
                      FormatDims(layout.strides()), " offset ", layout.offset());
}

}  // namespace

Problem MakeProblem(const Case& c, const std::byte* src, std::byte* dst) {
  Problem problem = Must(Problem::Make(c.from, c.to, c.how));
  problem.src = src + c.from.offset();
  problem.dst = dst + c.to.offset();
  return problem;
}

GpuBytes::GpuBytes(size_t size) : size_(size) {
  MustRun(cudaMalloc(reinterpret_cast<void**>(&data_), std::max<size_t>(size, 1)));
}

GpuBytes::GpuBytes(const Bytes& bytes) : GpuBytes(bytes.size()) {
  MustRun(cudaMemcpy(data_, bytes.data(), size_, cudaMemcpyHostToDevice));
  MustRun(cudaDeviceSynchronize());
}

GpuBytes::~GpuBytes() { cudaFree(data_); }

Bytes GpuBytes::Download() const {
  Bytes bytes(size_);
  MustRun(cudaMemcpy(bytes.data(), data_, size_, cudaMemcpyDeviceToHost));
  return bytes;
}

std::string RouteTest::Name(const testing::TestParamInfo<Route>& info) {
  constexpr std::array kNames = {"Cpu", "Emulated", "OnGpu", "HostToGpu", "GpuToHost", "GpuToGpu"};
  return kNames[static_cast<int>(info.param)];
}

void RouteTest::SetUp() {
  if (GetParam() >= Route::kGpu) HaveGpu();
}

testing::AssertionResult RouteTest::Matches(const Case& c, const Bytes& src) {
  constexpr int kGuardBytes = 64;
  Bytes expected(c.to.extent().end + kGuardBytes, std::byte{0xCD});
  Bytes actual = expected;
  ReferenceCopy(src.data(), c.from, expected.data(), c.to, c.how);
  const absl::Status status = RunOn(GetParam(), c, src, actual);
  const bool scaled = !c.how.scale.empty() || !c.how.offset.empty();
  if (actual != expected && (c.from.dtype() != c.to.dtype() || scaled)) {
    ForgetNanPayloads(actual.data(), c.to);
  }
  if (status.ok() && actual == expected) return testing::AssertionSuccess();
  const auto [ours, theirs] = std::mismatch(actual.begin(), actual.end() - 1, expected.begin());
  return testing::AssertionFailure()
         << Describe(c.from) << " to " << Describe(c.to) << ", " << c.how.scale.size()
         << " scales on axis " << c.how.axis.value_or(-1) << (c.stacked ? ", stacked: " : ": ")
         << status << "; byte " << ours - actual.begin() << " is " << static_cast<int>(*ours)
         << ", not " << static_cast<int>(*theirs);
}

}  // namespace bufsrv::test
