// The Store's verbs that only look: for ls, stat, top, the metrics, and messages about memory.
#include <algorithm>
#include <vector>

#include "absl/strings/str_join.h"
#include "common/memory/cuda_driver.h"
#include "common/util/clock.h"
#include "common/util/status.h"
#include "server/store/store.h"

namespace bufsrv::server {
namespace {

constexpr int kShown = 5;

std::string Largest(std::vector<std::pair<int64_t, std::string>> sizes) {
  if (sizes.empty()) return "none";
  const auto shown = sizes.begin() + std::min<int64_t>(std::ssize(sizes), kShown);
  std::partial_sort(sizes.begin(), shown, sizes.end(), std::greater());
  return absl::StrJoin(sizes.begin(), shown, ", ", [](std::string* out, const auto& item) {
    absl::StrAppend(out, item.second, " (", FormatBytes(item.first), ")");
  });
}

std::string LargestOn(Device device, const std::vector<Holding>& holdings) {
  std::vector<std::pair<int64_t, std::string>> pids;
  for (const Holding& holding : holdings) {
    if (holding.device == device) {
      pids.emplace_back(holding.bytes, absl::StrCat("pid ", holding.pid));
    }
  }
  return Largest(std::move(pids));
}

}  // namespace

absl::StatusOr<Listing> Store::Stat(const std::string& name) {
  ASSIGN_OR_RETURN(const EntryPtr entry, catalog_.Find(name));
  const Block& block = *entry->view.block;
  return Listing{entry, holds_.PidsHolding(block), tickets_.PidsSending(block)};
}

std::vector<Listing> Store::List(const std::string& prefix, const std::string& after,
                                 size_t limit) {
  std::vector<Listing> listings;
  for (const EntryPtr& entry : catalog_.List(prefix, after, limit)) {
    listings.push_back({entry, holds_.PidsHolding(*entry->view.block)});
  }
  return listings;
}

Stats Store::GetStats(size_t largest) {
  children_.Collect();
  Stats stats = {};
  for (const Device device : ServedDevices()) {
    stats.devices.push_back({device, allocator_.UsageOf(device), holds_.SessionsOn(device),
                             evictions_.TotalsOf(device)});
  }
  stats.clients = holds_.session_count();
  stats.names = catalog_.size();
  stats.references = tickets_.size();
  stats.uptime = MonotonicNow() - started_;
  if (largest == 0) return stats;
  stats.largest_names = catalog_.Largest(largest, std::nullopt);
  stats.largest_processes = holds_.ByProcess();
  stats.largest_senders = tickets_.BySender();
  for (std::vector<Holding>* list : {&stats.largest_processes, &stats.largest_senders}) {
    while (list->size() > largest) list->pop_back();
  }
  return stats;
}

std::vector<Device> Store::ServedDevices() const {
  std::vector<Device> served = {Device::Cpu()};
  // Without a GPU to serve, the driver is not even started.
  for (int index = 0; options_.gpus != std::set<int>() && index < gpu::Count(); ++index) {
    if (!options_.gpus || options_.gpus->contains(index)) served.push_back(Device::Cuda(index));
  }
  return served;
}

absl::Status Store::ExplainFailure(Device device, const absl::Status& status) {
  if (!absl::IsResourceExhausted(status) && !absl::IsDeadlineExceeded(status))
    return CheckContexts(status);
  return {status.code(), absl::StrCat(status.message(), ". ", DescribeHolders(device),
                                      evictions_.Explain(device))};
}

std::string Store::DescribeHolders(Device device) {
  std::vector<std::pair<int64_t, std::string>> names;
  for (const EntryPtr& entry : catalog_.Largest(kShown, device)) {
    if (entry->view.block->is_evicted()) continue;
    names.emplace_back(entry->view.layout.nbytes(), Quote(entry->name));
  }
  for (const ChannelFacts& channel : channels_.List("")) {
    if (channel.device == device) names.emplace_back(channel.bytes, Quote(channel.name));
  }
  const std::string senders = LargestOn(device, tickets_.BySender());
  return absl::StrCat("Largest names: ", Largest(std::move(names)),
                      ". Largest holders: ", LargestOn(device, holds_.ByProcess()),
                      senders != Largest({}) ? ". Senders of unopened references: " + senders : "");
}

}  // namespace bufsrv::server
