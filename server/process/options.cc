#include "server/process/options.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "common/memory/cuda_driver.h"
#include "common/memory/peers.h"
#include "common/util/status.h"
#include "common/util/text.h"
#include "common/wire/messages.h"

namespace bufsrv::server {
namespace {

bool IsMig(const std::string& name) { return name.starts_with("MIG-"); }
bool IsUuid(const std::string& name) { return IsMig(name) || name.starts_with("GPU-"); }

// A process sees a MIG instance only if CUDA_VISIBLE_DEVICES names it. That variable renumbers the
// GPUs, so it is set only if no GPU is named by its index.
void ShowMigInstances(const std::vector<std::string>& names) {
  if (std::ranges::any_of(names, IsMig) && std::ranges::all_of(names, IsUuid)) {
    setenv("CUDA_VISIBLE_DEVICES", absl::StrJoin(names, ",").c_str(), /*replace=*/0);
  }
}

absl::StatusOr<Device> FindDevice(const std::string& name) {
  if (IsMig(name)) {
    RETURN_IF_ERROR(gpu::CheckDriver());
    absl::StatusOr<Device> device = DeviceFromWire("GPU-" + name.substr(4));
    if (device.ok()) return device;
    return Unavailable("CUDA does not show this process the MIG instance ", Quote(name),
                       "; check `nvidia-smi -L` and CUDA_VISIBLE_DEVICES, and give each instance a "
                       "daemon of its own");
  }
  if (IsUuid(name)) return DeviceFromWire(name);
  const bool is_index = !name.empty() && absl::ascii_isdigit(name.front());
  return Device::Parse(absl::StrCat(is_index ? "cuda:" : "", name));
}

}  // namespace

absl::Status ChooseGpus(DaemonOptions& options) {
  if (options.devices) ShowMigInstances(*options.devices);
  for (const Quota* quota : {&options.store.memory.limit, &options.store.memory.client_limit}) {
    if (quota->last_gpu() >= 0) {
      RETURN_IF_ERROR(Annotate("a limit", gpu::CheckIndex(quota->last_gpu())));
    }
  }
  if (!options.devices) return absl::OkStatus();
  std::set<int>& gpus = options.store.gpus.emplace();
  for (const std::string& name : *options.devices) {
    ASSIGN_OR_RETURN(const Device device, Annotate("--devices", FindDevice(name)));
    if (device.is_gpu()) gpus.insert(device.index());
  }
  gpu::LimitPeers(gpus);
  return absl::OkStatus();
}

}  // namespace bufsrv::server
