#include "server/store/store.h"

#include "common/memory/cuda_driver.h"
#include "common/util/status.h"

namespace bufsrv::server {
namespace {

View Whole(const std::shared_ptr<Block>& block) {
  return {block, block->layout, block->table() != nullptr};
}

bool HasAll(const Traits& has, const Traits& wanted) {
  return (has.durable || !wanted.durable) && (has.readonly || !wanted.readonly) &&
         (has.evictable || !wanted.evictable);
}

}  // namespace

Store::Store(Options options)
    : options_(std::move(options)),
      counter_(options_.counter_file),
      text_(LimitFor(options_.memory.limit, Device::Cpu(), HostMemory()->TotalBytes())),
      allocator_(
          options_.memory, counter_,
          [this](Device device, int64_t bytes) { return evictions_.MakeRoom(device, bytes); }),
      catalog_(counter_, text_, options_.journal, options_.max_names),
      holds_(allocator_, counter_, options_.max_clients),
      tickets_(options_.ticket_ttl, options_.max_references, counter_),
      channels_(
          catalog_, holds_,
          [this](Device device, const Layout& layout, const Traits& traits) {
            return MakeBuffer(device, layout, {}, traits);
          },
          [this](Device device) { return allocator_.RoomOn(device); }),
      evictions_(allocator_, catalog_, holds_, counter_,
                 [this](const Block& from, const Block& to) {
                   return CheckContexts(options_.cross(from, to));
                 }) {}

void Store::Release(const RequestId& request) {
  // The holds first, so that they refuse an endpoint that is about to be made.
  holds_.Release(request);
  channels_.Release(request);
  line_.Nudge();
}

size_t Store::EndSession(uint64_t session) {
  // The holds first, so that a dead reader's slots are retired before anyone reuses them.
  const size_t held = holds_.EndSession(session, channels_.SlotsUntouchedBy(session));
  channels_.EndSession(session);
  tickets_.EndSession(session);
  line_.Nudge();
  return held;
}

absl::StatusOr<View> Store::Allocate(const RequestId& request, const NewBuffer& buffer,
                                     const Patience& patience) {
  if (buffer.zero && patience.at_once) return WouldWait();
  RETURN_IF_ERROR(holds_.CheckSession(request.session));
  Traits traits = buffer.traits;
  traits.maker = request.session;
  ASSIGN_OR_RETURN(View view, MakeBuffer(buffer.device, buffer.layout, patience, traits));
  if (const Block& block = *view.block; buffer.zero && block.data() != nullptr) {
    RETURN_IF_ERROR(CheckContexts(kernels::Zero(block.data(), block.extent.size, block.device)));
  }
  RETURN_IF_ERROR(holds_.Grant(request, view.block));
  return view;
}

absl::StatusOr<View> Store::MakeBuffer(Device device, const Layout& layout,
                                       const Patience& patience, Traits traits) {
  if (device.is_gpu() && options_.gpus && !options_.gpus->contains(device.index())) {
    return Unavailable("the daemon does not serve the GPU that it calls ", device.ToString(),
                       " (see --devices); use another device");
  }
  const auto block = allocator_.Allocate(device, layout, patience, traits);
  if (block.ok()) return Whole(*block);
  const absl::Status& status = block.status();
  // Finding who has the most takes a while.
  if (patience.at_once || absl::IsAborted(status)) return WouldWait();
  return ExplainFailure(device, CheckContexts(status));
}

absl::Status Store::MakeBundle(uint64_t id, BundleTable table) {
  ASSIGN_OR_RETURN(const View view, Locate({id}));
  if (view.block->is_sealed || view.block->residence != nullptr) {
    return Invalid("the buffer is read-only");
  }
  ASSIGN_OR_RETURN(const Layout bytes, Layout::Contiguous(DType::kUint8, {table.bytes()}));
  if (view.layout != bytes) {
    return Invalid("these arrays need a buffer of uint8(", table.bytes(), ",), not of ",
                   DTypeName(view.layout.dtype()), FormatDims(view.layout.shape()));
  }
  if (view.block->traits.readonly) table.MakeHash();  // for its followers
  int64_t text_bytes = 0;
  for (const BundleTable::Entry& entry : table.entries()) {
    text_bytes += std::ssize(entry.key) + static_cast<int64_t>(sizeof entry);
  }
  RETURN_IF_ERROR(text_.TryAdd(text_bytes));
  const auto forget = [this, text_bytes](const BundleTable* gone) {
    text_.Add(-text_bytes);
    delete gone;
  };
  if (!view.block->SetTable({new BundleTable(std::move(table)), forget})) {
    return Invalid("the buffer is a bundle already");
  }
  return absl::OkStatus();
}

absl::StatusOr<View> Store::Locate(const Source& source) {
  std::optional<View> view;
  if (const auto* name = std::get_if<std::string>(&source.buffer)) {
    ASSIGN_OR_RETURN(const EntryPtr entry, catalog_.Find(*name));
    view = entry->view;
  } else if (const auto stand_in = evictions_.Find(std::get<uint64_t>(source.buffer))) {
    view = Whole(stand_in);
  } else if (const auto block = allocator_.Find(std::get<uint64_t>(source.buffer))) {
    view = Whole(block);
  } else {
    return absl::NotFoundError(
        "the buffer is gone: nothing holds it, and any reference to it has been opened before, or"
        " has expired since its sender ended (see --ticket-ttl)");
  }
  if (source.layout) {
    const auto [begin, end] = source.layout->extent();
    if (begin < 0 || end > view->block->layout.nbytes()) {
      return Invalid("the view covers bytes ", begin, " to ", end, " of a buffer that has ",
                     view->block->layout.nbytes());
    }
    view->layout = *source.layout;
    view->is_bundle = false;
  }
  return *std::move(view);
}

absl::StatusOr<uint64_t> Store::Share(uint64_t id, uint64_t session) {
  ASSIGN_OR_RETURN(View view, Resolve({id}));
  // A caller with no session counts as one that has ended.
  if (session == 0) session = counter_.Next();
  const int pid = holds_.PidOf(session).value_or(0);
  ASSIGN_OR_RETURN(const uint64_t ticket, tickets_.Issue(std::move(view.block), session, pid));
  if (!holds_.CheckSession(session).ok()) tickets_.EndSession(session);
  return ticket;
}

absl::StatusOr<View> Store::Open(const RequestId& request, const Source& source, uint64_t ticket,
                                 const Patience& patience) {
  ASSIGN_OR_RETURN(View view, Resolve(source, patience));
  RETURN_IF_ERROR(holds_.Grant(request, view.block));
  tickets_.Redeem(ticket, *view.block);
  return view;
}

absl::StatusOr<EntryPtr> Store::Publish(const Source& source, const std::string& name,
                                        Metadata metadata, std::string origin,
                                        const Patience& patience) {
  ASSIGN_OR_RETURN(View view, Locate(source));
  return PublishView(name, std::move(view), std::move(metadata), std::move(origin), patience);
}

absl::StatusOr<EntryPtr> Store::PublishView(const std::string& name, View view, Metadata metadata,
                                            std::string origin, const Patience& patience) {
  if (view.block->traits.readonly) view.block->is_sealed = true;
  view.block = evictions_.StandInFor(std::move(view.block));
  return catalog_.Publish(name, std::move(view), std::move(metadata), std::move(origin), patience);
}

absl::StatusOr<Granted> Store::Get(const Wanted& wanted) {
  ASSIGN_OR_RETURN(EntryPtr entry, Find(wanted));
  return Grant(wanted, std::move(entry));
}

absl::StatusOr<EntryPtr> Store::Find(const Wanted& wanted) {
  ASSIGN_OR_RETURN(EntryPtr entry, catalog_.Find(wanted.name));
  if (entry->version <= wanted.newer_than) {
    return absl::DeadlineExceededError("the name has no newer version");
  }
  return entry;
}

absl::StatusOr<Granted> Store::Grant(const Wanted& wanted, EntryPtr entry) {
  if (entry->view.block->residence != nullptr) {
    auto resident = std::make_shared<Entry>(*entry);
    ASSIGN_OR_RETURN(resident->view, ResidentNow(entry->view));
    entry = std::move(resident);
  }
  RequestId request = {};
  if (const int* const pid = std::get_if<int>(&wanted.holder)) {
    ASSIGN_OR_RETURN(request.session, holds_.OpenSession(*pid));
  } else {
    request = std::get<RequestId>(wanted.holder);
  }
  RETURN_IF_ERROR(holds_.Grant(request, entry->view.block, !wanted.unmaps_at_release));
  return Granted{std::move(entry), request.session};
}

absl::StatusOr<ClaimAnswer> Store::Claim(const RequestId& request, const std::string& name,
                                         const std::string& origin, Traits traits) {
  // The claim first: whoever had it has published by the time that it is free.
  ASSIGN_OR_RETURN(const bool granted, holds_.Claim(request, name));
  const absl::StatusOr<EntryPtr> found = catalog_.Find(name);
  if (!absl::IsNotFound(found.status())) RETURN_IF_ERROR(found.status());
  const EntryPtr entry = found.value_or(nullptr);
  const bool is_loaded =
      entry != nullptr && entry->origin == origin && HasAll(entry->view.block->traits, traits);
  return is_loaded ? ClaimAnswer{entry} : ClaimAnswer{nullptr, granted};
}

absl::Status Store::Delete(const std::string& name) {
  return channels_.Delete(name) ? absl::OkStatus() : catalog_.Delete(name);
}

std::shared_ptr<Block> Store::Adopt(uint64_t id, Device device, const Layout& layout,
                                    std::unique_ptr<Allocation> allocation, Traits traits,
                                    Block::Table table) {
  const bool is_evicted =
      device.is_gpu() && allocation != nullptr && allocation->kind == MemoryKind::kHost;
  std::shared_ptr<Block> block =
      allocator_.Adopt(is_evicted ? counter_.Next() : id, is_evicted ? Device::Cpu() : device,
                       layout, std::move(allocation), traits);
  block->is_sealed = traits.readonly;
  if (table != nullptr) block->SetTable(std::move(table));
  return is_evicted ? evictions_.Adopt(id, device, traits, std::move(block))
                    : evictions_.StandInFor(std::move(block));
}

absl::Status Store::CheckContexts(absl::Status status) const {
  if (!absl::IsUnavailable(status) || !gpu::Active()) return status;
  for (int index = 0; index < gpu::Count(); ++index) {
    if (!gpu::HasPrimaryContext(index)) continue;
    // A context that has failed gives its error to every later call.
    const auto scope = gpu::Scope::Enter(index);
    if (!scope.ok() || gpu::driver().ctx_synchronize() != CUDA_SUCCESS) {
      options_.on_gpu_failure(status);
    }
  }
  return status;
}

}  // namespace bufsrv::server
