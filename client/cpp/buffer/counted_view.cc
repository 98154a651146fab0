#include "client/cpp/buffer/counted_view.h"

#include "client/cpp/buffer/hold.h"

namespace bufsrv::internal {
namespace {

// Counts a view's end when it is destroyed.
struct CountedUse {
  explicit CountedUse(Buffer buffer) : buffer(std::move(buffer)) { ++hold().slot_uses; }
  CountedUse(CountedUse&&) = delete;
  ~CountedUse() {
    if (birth.is_inherited()) return;
    ++counts().ended;
    --hold().slot_uses;
  }

  const Hold& hold() const { return Hold::Of(buffer); }
  ViewCounts& counts() const { return *reinterpret_cast<ViewCounts*>(hold().DataFor(hold())); }

  const Buffer buffer;
  const Birth birth;
};

void EndProgramsUse(std::shared_ptr<CountedUse> use) {
  if (use->birth.is_inherited()) return;
  if (use->birth.has_forked_since()) use->counts().is_spoiled = 1;
  if (!use->hold().region->is_pinned()) return;  // A copy from pageable memory has ended by now.
  CompletionQueue::Get().deferred().DropAfterWork(std::move(use), Device::Cpu(), {});
}

}  // namespace

absl::StatusOr<Array> MakeCountedView(const Buffer& buffer, bool for_program) {
  RETURN_IF_ERROR(buffer.CheckUsable());
  const Hold& hold = Hold::Of(buffer);
  if (hold.device.is_gpu() || hold.nbytes <= kViewCountsBytes) {
    return Invalid("a counted view needs a host buffer of more than ", kViewCountsBytes, " bytes");
  }
  hold.has_counted_views = true;
  hold.is_slot = true;
  OwnerOf(buffer)->used_by_library = true;
  std::byte* const data = hold.DataFor(hold) + kViewCountsBytes;
  ASSIGN_OR_RETURN(Layout layout,
                   Layout::Contiguous(DType::kUint8, {hold.nbytes - kViewCountsBytes}));
  auto use = std::make_shared<CountedUse>(buffer);
  if (!for_program) return Array::Wrap(data, std::move(layout), Device::Cpu(), std::move(use));
  auto end = [use = std::move(use)](void* /*data*/) mutable { EndProgramsUse(std::move(use)); };
  return Array::Wrap(data, std::move(layout), Device::Cpu(),
                     std::shared_ptr<void>(data, std::move(end)));
}

}  // namespace bufsrv::internal
