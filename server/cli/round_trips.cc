#include "server/cli/round_trips.h"

#include <unistd.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "bufsrv/client.h"
#include "client/cpp/binding.h"
#include "common/memory/cuda_driver.h"
#include "common/memory/peers.h"
#include "common/util/clock.h"
#include "common/util/status.h"

namespace bufsrv::server {
namespace {

// This process writes a pattern on `from`, the daemon's kernel reverses and widens it onto `to`,
// and this process reads that. Returns whether this process's kernels on `to` could read the first.
absl::StatusOr<bool> RoundTrip(const Address& address, Device from, Device to) {
  static absl::Time deadline;
  deadline = MonotonicNow() + absl::Seconds(30);
  binding::SetHooks({.interrupted = [] { return MonotonicNow() > deadline; }});

  constexpr int64_t kCount = 50'000;
  std::vector<uint16_t> sent(kCount);
  std::vector<int32_t> came(kCount);
  // Each trip has its own pattern, so that what an earlier trip left in the pool cannot pass.
  static int64_t start = getpid();
  for (int64_t index = 0; index < kCount; ++index) sent[index] = index * 40503 + start;
  ++start;
  ASSIGN_OR_RETURN(const Layout narrow, Layout::Contiguous(DType::kUint16, {kCount}));
  ASSIGN_OR_RETURN(const Layout wide, Layout::Contiguous(DType::kInt32, {kCount}));
  ASSIGN_OR_RETURN(const Array source, Array::Wrap(sent.data(), narrow, Device::Cpu()));
  ASSIGN_OR_RETURN(const Array target, Array::Wrap(came.data(), wide, Device::Cpu()));

  ASSIGN_OR_RETURN(const Client client, Client::Connect({address.folder()}));
  ASSIGN_OR_RETURN(const Buffer stored, client.Put(source, {.device = from}));
  ASSIGN_OR_RETURN(const Buffer reversed, stored.Index({Range{.step = -1}}));
  ASSIGN_OR_RETURN(const Buffer result,
                   client.Convert(reversed, {.dtype = DType::kInt32, .device = to}));
  RETURN_IF_ERROR(Copy(result, target));
  if (!std::equal(came.begin(), came.end(), sent.rbegin())) {
    return absl::DataLossError("the pattern came back wrong");
  }
  return from == to || gpu::CanReach(to.index(), stored.data());
}

Finding FailedTrip(const std::string& check, const absl::Status& status, const char* remedy) {
  const bool at_limit = absl::IsResourceExhausted(status) || absl::IsInvalidArgument(status);
  return {check, Finding::kFailed, std::string(status.message()),
          at_limit ? "free some with `bufsrv rm`, or raise the limit; `bufsrv top` shows who has it"
                   : remedy};
}

Finding CheckDevice(const Address& address, Device device) {
  const std::string check = "round trip on " + device.ToString();
  const absl::Status status = RoundTrip(address, device, device).status();
  if (status.ok()) {
    return {check, Finding::kOk, "the pattern went through the daemon and came back"};
  }
  return FailedTrip(check, status,
                    "read the daemon's log. On a GPU, both processes need the same driver, and the "
                    "compute mode Default (see `nvidia-smi -q`)");
}

Finding CheckPair(const Address& address, Device from, Device to) {
  const std::string check = absl::StrCat("copy from ", from.ToString(), " to ", to.ToString());
  const absl::StatusOr<bool> is_mapped = RoundTrip(address, from, to);
  if (!is_mapped.ok()) {
    return FailedTrip(
        check, is_mapped.status(),
        "read the daemon's log. Wrong data between GPUs often comes from the IOMMU or "
        "PCIe ACS; try NVIDIA's simpleP2P sample");
  }
  if (*is_mapped) return {check, Finding::kOk, "the pattern arrived, and they have peer access"};
  if (std::ranges::count(gpu::PeersOf(from.index()), to.index()) == 0) {
    return {check, Finding::kOk, "the pattern arrived, through the host: they have no peer access"};
  }
  return {check, Finding::kNote,
          absl::StrCat("the pattern arrived, but kernels on ", to.ToString(),
                       " cannot read the buffer where it lies"),
          "copy it over with convert, or use `bufsrv serve --gpu-memory=vmm`"};
}

// Reports a GPU that this process sees, and the daemon does not list. The daemon gives its reason
// only when it refuses a request, so this tries a round trip.
Finding ExplainUnserved(const Address& address, Device device) {
  Finding finding = CheckDevice(address, device);
  finding.remedy.clear();
  if (absl::StrContains(finding.detail, "--devices")) finding.verdict = Finding::kNote;
  return finding;
}

}  // namespace

void CheckRoundTrips(const Address& address, const v1::StatsResponse& stats, Findings& findings) {
  std::vector<Device> working_gpus;
  for (const v1::StatsResponse::Device& served : stats.devices()) {
    const absl::StatusOr<Device> device = DeviceFromWire(served.device());
    if (!device.ok()) {
      findings.push_back({"round trip on " + served.device(), Finding::kNote,
                          "this process does not see that GPU", "check CUDA_VISIBLE_DEVICES"});
      continue;
    }
    findings.push_back(CheckDevice(address, *device));
    if (device->is_gpu() && findings.back().verdict == Finding::kOk) {
      working_gpus.push_back(*device);
    }
  }
  for (int index = 0; index < gpu::Count(); ++index) {
    if (std::ranges::count(stats.devices(), gpu::Uuid(index), &v1::StatsResponse::Device::device) ==
        0) {
      findings.push_back(ExplainUnserved(address, Device::Cuda(index)));
    }
  }
  for (const Device from : working_gpus) {
    for (const Device to : working_gpus) {
      if (from != to) findings.push_back(CheckPair(address, from, to));
    }
  }
}

}  // namespace bufsrv::server
