// The Store's verbs that evict a buffer, or wait for one to come back.
#include <future>

#include "common/util/status.h"
#include "server/store/store.h"

namespace bufsrv::server {

absl::Status Store::Evict(const std::string& name) {
  ASSIGN_OR_RETURN(const EntryPtr entry, catalog_.Find(name));
  return evictions_.Evict(*entry);
}

absl::StatusOr<View> Store::ResidentNow(View view) {
  if (view.block->residence == nullptr) return view;
  if (!line_.IsEmpty(view.block->device)) return WouldWait();
  view.block = view.block->residence->on_gpu();
  if (view.block == nullptr) return WouldWait();
  view.block->last_used = counter_.Next();
  return view;
}

RoomLine::Place Store::JoinLine(const EntryPtr& entry, absl::Time deadline,
                                std::function<void(absl::StatusOr<EntryPtr>)> done) {
  const Device device = entry->view.block->device;
  // A request that waits must not keep a version which has been replaced.
  const auto find = [this, name = entry->name, unnamed = entry->name.empty() ? entry : nullptr]() {
    return unnamed != nullptr ? unnamed : catalog_.Find(name);
  };
  const auto attempt = [this, find, device]() -> absl::StatusOr<EntryPtr> {
    ASSIGN_OR_RETURN(EntryPtr newest, find());
    const Block& block = *newest->view.block;
    if (block.residence == nullptr || block.device != device) return newest;
    auto resident = std::make_shared<Entry>(*newest);
    ASSIGN_OR_RETURN(resident->view.block, evictions_.BringBack(block));
    return resident;
  };
  const auto waits = [this, find](absl::Time time) {
    const EntryPtr newest = find().value_or(nullptr);
    return newest != nullptr && newest->view.block->residence != nullptr &&
           evictions_.WaitsForHoldsSince(*newest->view.block, time);
  };
  return line_.Join(device, {attempt, waits, deadline, std::move(done)});
}

absl::StatusOr<View> Store::Resolve(const Source& source, const Patience& patience) {
  ASSIGN_OR_RETURN(View view, Locate(source));
  absl::StatusOr<View> resident = ResidentNow(view);
  if (resident.ok() || patience.at_once) return resident;
  const Device device = view.block->device;
  const auto result = std::make_shared<std::promise<absl::StatusOr<EntryPtr>>>();
  JoinLine(std::make_shared<const Entry>(Entry{std::move(view), "", /*version=*/0, {}}),
           absl::InfinitePast(),
           [result](absl::StatusOr<EntryPtr> entry) { result->set_value(std::move(entry)); });
  const absl::StatusOr<EntryPtr> entry = result->get_future().get();
  if (entry.ok()) return (*entry)->view;
  return ExplainFailure(device, Annotate("bringing it back from host memory", entry.status()));
}

}  // namespace bufsrv::server
