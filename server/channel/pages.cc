#include "server/channel/pages.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "common/ring/gate.h"
#include "common/util/status.h"

namespace bufsrv::server {

absl::StatusOr<PagePtr> Pages::Make(int64_t bytes) {
  ASSIGN_OR_RETURN(std::unique_ptr<Region> region, HostMemory()->Allocate(bytes));
  return Add(std::move(region), Fd());
}

PagePtr Pages::AdoptBoard(Fd descriptor) {
  struct stat facts = {};
  const int seals = fcntl(descriptor.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(descriptor.get(), &facts) != 0 ||
      facts.st_size != sizeof(ring::Board)) {
    return nullptr;
  }
  return Add(nullptr, std::move(descriptor));
}

Fd Pages::DescriptorOf(uint32_t id) const {
  const auto found = pages_.find(id);
  if (found == pages_.end()) return {};
  const Page& page = *found->second;
  return Fd::CopyOf(page.region ? page.region->descriptor() : page.board.get());
}

PagePtr Pages::Add(std::unique_ptr<Region> region, Fd board) {
  do {
    ++last_id_;
  } while (last_id_ == 0 || pages_.contains(last_id_));
  const Page* page = pages_[last_id_] = new Page{last_id_, std::move(region), std::move(board)};
  return {page, [this](const Page* gone) {
            pages_.erase(gone->id);
            delete gone;
          }};
}

}  // namespace bufsrv::server
