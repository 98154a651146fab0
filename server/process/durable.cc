#include "server/process/durable.h"

#include <spdlog/spdlog.h>

#include "common/memory/cuda_driver.h"
#include "common/util/status.h"
#include "common/wire/messages.h"
#include "server/rpc/messages.h"

namespace bufsrv::server {
namespace {

absl::StatusOr<std::unique_ptr<Allocation>> AdoptAllocation(Kept& kept, Device device) {
  if (!kept.descriptor.valid()) return nullptr;
  const v1::Allocation& facts = kept.record.buffer().allocation();
  const auto size = static_cast<int64_t>(facts.size());
  ASSIGN_OR_RETURN(std::unique_ptr<Region> region,
                   device.is_gpu()
                       ? AdoptVmmMemory(device.index(), std::move(kept.descriptor), size)
                       : AdoptHostMemory(std::move(kept.descriptor), size));
  const MemoryKind kind = device.is_gpu() ? MemoryKind::kVmm : MemoryKind::kHost;
  return std::make_unique<Allocation>(
      Allocation{facts.id(), size, std::move(region), kind, /*single_use=*/true});
}

absl::StatusOr<std::shared_ptr<Block>> AdoptBlock(Kept& kept, Device device, Store& store) {
  const keeper::Record& record = kept.record;
  // Several names may stand for views of one buffer.
  if (const auto known = store.Resolve({record.buffer().id()}); known.ok()) return known->block;
  std::shared_ptr<const BundleTable> table;
  if (record.buffer().has_arrays()) {
    ASSIGN_OR_RETURN(table, TableFromWire(record.contents()));
  }
  ASSIGN_OR_RETURN(const Layout whole, FromWire(record.whole()));
  ASSIGN_OR_RETURN(auto allocation, AdoptAllocation(kept, device));
  std::shared_ptr<Block> block =
      store.Adopt(record.buffer().id(), device, whole, std::move(allocation));
  if (table != nullptr) block->SetTable(std::move(table));
  return block;
}

absl::Status RestoreName(Kept& kept, Store& store, KeeperSocket& keeper) {
  const v1::Buffer& buffer = kept.record.buffer();
  const absl::StatusOr<Device> device = DeviceFromWire(buffer.device());
  if (!device.ok()) {
    // A driver that does not start may do so next time.
    RETURN_IF_ERROR(gpu::CheckIndex(0));
    spdlog::error("{} is lost: {}", Quote(buffer.name()), std::string(device.status().message()));
    return TellKeeper(keeper, buffer.name(), nullptr);
  }
  ASSIGN_OR_RETURN(std::shared_ptr<Block> block, AdoptBlock(kept, *device, store));
  ASSIGN_OR_RETURN(Layout layout, FromWire(buffer.layout()));
  store.Restore({{std::move(block), std::move(layout), buffer.has_arrays()},
                 buffer.name(),
                 buffer.version(),
                 FromWire(buffer.metadata()),
                 kept.record.origin()});
  return absl::OkStatus();
}

}  // namespace

absl::Status TellKeeper(KeeperSocket& keeper, const std::string& name, const Entry* entry) {
  keeper::Note note;
  if (entry == nullptr) {
    note.set_forget(name);
    return keeper.Tell(note);
  }
  keeper::Record& record = *note.mutable_keep();
  const Block& block = *entry->view.block;
  Describe(*entry, *record.mutable_buffer());
  ToWire(block.layout, *record.mutable_whole());
  record.set_origin(entry->origin);
  const Block::Table table = block.table();
  for (size_t page = 0; entry->view.is_bundle && page < CountPages(*table); ++page) {
    ToWire(*table, page, *record.add_contents());
  }
  const Allocation* allocation = block.extent.allocation;
  return keeper.Tell(note, allocation != nullptr ? allocation->region->descriptor() : -1);
}

absl::Status RestoreNames(KeptNames names, Store& store, KeeperSocket& keeper) {
  // Bundles first, since the record of one of their arrays has no table.
  for (const bool bundles : {true, false}) {
    for (auto& [name, kept] : names) {
      if (kept.record.buffer().has_arrays() != bundles) continue;
      RETURN_IF_ERROR(Annotate("restoring " + Quote(name), RestoreName(kept, store, keeper)));
    }
  }
  return absl::OkStatus();
}

}  // namespace bufsrv::server
