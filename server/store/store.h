// Everything that the daemon knows, and the rules that span its parts. No sockets here.
#ifndef BUFSRV_SERVER_STORE_STORE_H_
#define BUFSRV_SERVER_STORE_STORE_H_

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <variant>

#include "absl/time/clock.h"
#include "absl/types/span.h"
#include "bufsrv/conversion.h"
#include "kernels/copy.h"
#include "server/channel/channels.h"
#include "server/memory/allocator.h"
#include "server/store/catalog.h"
#include "server/store/holds.h"
#include "server/store/tickets.h"

namespace bufsrv::server {

// How a request refers to an array: by a name or a block's id, and perhaps a view of that block.
struct Source {
  std::variant<std::string, uint64_t> buffer;
  std::optional<Layout> layout = {};
};

// What a conversion makes. A dtype or a device that is not given comes from the sources.
struct Target {
  std::optional<DType> dtype = {};
  std::optional<Device> device = {};
  Traits traits = {};
};

// Thread-safe.
class Store {
 public:
  struct Options {
    Allocator::Options memory = {};
    absl::Duration ticket_ttl = absl::Minutes(10);
    int64_t max_clients = 4096;
    int64_t max_names = 4'000'000;
    int64_t max_references = 1'000'000;
    std::optional<std::set<int>> gpus = {};  // those that it serves; by default all
    int counter_file = -1;
    Catalog::Journal journal = [](const std::string&, const Entry*) { return absl::OkStatus(); };
    // Called when a CUDA context has failed, after which nothing on that GPU can be served.
    std::function<void(const absl::Status&)> on_gpu_failure = [](const absl::Status&) {};
  };

  explicit Store(Options options);

  Allocator& allocator() { return allocator_; }
  Catalog& catalog() { return catalog_; }
  Channels& channels() { return channels_; }
  Holds& holds() { return holds_; }
  Tickets& tickets() { return tickets_; }

  std::vector<Device> devices() const;
  absl::Time started() const { return started_; }

  // The only way from a request to a View.
  absl::StatusOr<View> Resolve(const Source& source);
  // A View goes through this on its way to a kernel.
  absl::Status EnsureMapped(const View& view);

  // `layout` is contiguous. A lack of memory names those who hold the most.
  absl::StatusOr<View> Allocate(Device device, const Layout& layout, const Patience& patience,
                                Traits traits = {});
  absl::Status Zero(const View& view);
  absl::Status MakeBundle(uint64_t id, BundleTable table);

  absl::StatusOr<View> Convert(const View& source, const Target& target, const Conversion& how);
  absl::StatusOr<View> Stack(absl::Span<const View> sources, const Target& target,
                             const Conversion& how);
  absl::Status Copy(const kernels::Operand& src, const kernels::Operand& dst,
                    const Conversion& how);

 private:
  absl::StatusOr<View> AllocateResult(const View& source, absl::Span<const int64_t> shape,
                                      const Target& target, const Conversion& how);
  std::string DescribeHolders(Device device);
  // Passes `status` on, after looking whether it has ruined a context.
  absl::Status Watch(absl::Status status) const;

  const Options options_;
  const absl::Time started_ = absl::Now();
  Counter counter_;
  Allocator allocator_;
  Catalog catalog_;
  Holds holds_;
  Tickets tickets_;
  Channels channels_;
};

inline kernels::Operand AsOperand(const View& view) {
  return {view.block->data(), view.layout, view.block->device};
}

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_STORE_STORE_H_
