#include "server/rpc/messages.h"

#include "common/memory/cuda_driver.h"
#include "common/util/image_list.h"
#include "common/util/status.h"
#include "common/wire/messages.h"

namespace bufsrv::server {
namespace {

void Describe(const RingFacts& ring, v1::Ring& out) {
  out.set_page(ring.page);
  out.set_slots(ring.slots);
  out.set_board(ring.board);
}

void Describe(const WriterFacts& writer, v1::Writer& out) {
  out.set_id(writer.id);
  out.set_pid(writer.pid);
  if (writer.end) {
    out.set_state(writer.end == EndReason::kLost ? v1::Writer::STATE_LOST
                                                 : v1::Writer::STATE_CLOSED);
  }
  out.set_epoch(writer.epoch);
  if (writer.ring) Describe(*writer.ring, *out.mutable_ring());
  out.set_slot_bytes(writer.slot_bytes);
  out.set_sent(writer.sent);
}

void Describe(const Holding& holding, v1::StatsResponse::Process& out) {
  out.set_pid(holding.pid);
  out.set_device(NameOf(holding.device));
  out.set_buffers(holding.buffers);
  out.set_bytes(holding.bytes);
}

template <typename Message>
void DescribeTraits(const Traits& traits, Message& out) {
  out.set_durable(traits.durable);
  out.set_readonly(traits.readonly);
  out.set_evictable(traits.evictable);
}

template <typename Request>
absl::StatusOr<Target> TargetOf(const Request& request) {
  Target target = {.traits = ReadTraits(request)};
  if (request.has_holder()) target.request = ReadRequestId(request.holder());
  if (request.has_name()) target.name = request.name();
  if (!request.dtype().empty()) {
    ASSIGN_OR_RETURN(target.dtype, ParseDType(request.dtype()));
  }
  if (!request.device().empty()) {
    ASSIGN_OR_RETURN(target.device, ReadDevice(request.device()));
  } else if (!request.fallback_device().empty()) {
    target.fallback = ReadDevice(request.fallback_device());
  }
  return target;
}

absl::StatusOr<ResizeOrder::Image> ReadImage(const v1::Image& image) {
  ASSIGN_OR_RETURN(Source pixels, ReadSource(image.pixels()));
  if (!image.has_chroma()) return ResizeOrder::Image{std::move(pixels)};
  ASSIGN_OR_RETURN(Source chroma, ReadSource(image.chroma()));
  return ResizeOrder::Image{std::move(pixels), std::move(chroma)};
}

}  // namespace

absl::StatusOr<Wanted> ReadWanted(const v1::GetRequest& request) {
  ASSIGN_OR_RETURN(const absl::Duration timeout, TimeoutFromWire(request.timeout_seconds()));
  return Wanted{request.name(), request.newer_than(), ReadRequestId(request.holder()),
                timeout,        request.must_exist(), request.unmaps_at_release()};
}

absl::StatusOr<NewBuffer> ReadNewBuffer(const v1::AllocateRequest& request) {
  ASSIGN_OR_RETURN(Layout layout, ReadShape(request.dtype(), request.shape()));
  ASSIGN_OR_RETURN(const Device device, ReadDevice(request.device()));
  ASSIGN_OR_RETURN(const absl::Duration timeout, TimeoutFromWire(request.timeout_seconds()));
  return NewBuffer{{device, std::move(layout), ReadTraits(request)}, request.zero(), timeout};
}

absl::StatusOr<Source> ReadSource(const v1::Source& source) {
  if (source.buffer_case() == v1::Source::BUFFER_NOT_SET) {
    return Invalid("a source needs a name or an id");
  }
  Source read = {source.id()};
  if (source.has_name()) read.buffer = source.name();
  if (source.has_layout()) {
    ASSIGN_OR_RETURN(read.layout, FromWire(source.layout()));
  }
  return read;
}

absl::StatusOr<Layout> ReadShape(const std::string& dtype, absl::Span<const int64_t> shape) {
  ASSIGN_OR_RETURN(const DType parsed, ParseDType(dtype));
  return Layout::Contiguous(parsed, shape);
}

absl::StatusOr<Target> ReadTarget(const v1::ConvertRequest& request) { return TargetOf(request); }
absl::StatusOr<Target> ReadTarget(const v1::ResizeRequest& request) { return TargetOf(request); }

absl::StatusOr<ResizeOrder> ReadResizeOrder(const v1::ResizeRequest& request) {
  RETURN_IF_ERROR(CheckImageCount(request.images_size()));
  ResizeOrder order = {.images = {}, .height = request.height(), .width = request.width()};
  order.images.reserve(request.images_size());
  for (const v1::Image& each : request.images()) {
    absl::StatusOr<ResizeOrder::Image> image = ReadImage(each);
    RETURN_IF_ERROR(AboutImage(order.images.size(), image.status()));
    order.images.push_back(*std::move(image));
  }
  if (request.has_boxes()) {
    ASSIGN_OR_RETURN(order.boxes, Annotate("boxes", ReadSource(request.boxes())));
  }
  if (request.has_sources()) {
    ASSIGN_OR_RETURN(order.sources, Annotate("sources", ReadSource(request.sources())));
  }
  ASSIGN_OR_RETURN(order.how, FromWire(request.resizing()));
  return order;
}

absl::StatusOr<Device> ReadDevice(const std::string& name) {
  absl::StatusOr<Device> device = DeviceFromWire(name);
  if (!absl::IsUnavailable(device.status())) return device;
  if (const absl::Status driver = gpu::CheckDriver(); !driver.ok()) {
    return Unavailable("for the daemon, ", driver.message(), ". Once that is mended, restart it");
  }
  return Unavailable(
      Quote(name), " is not among the ", gpu::Count(),
      " GPUs that the daemon sees: it was started with another CUDA_VISIBLE_DEVICES, or for "
      "another MIG instance, Slurm job or container. For a daemon of your own, set BUFSRV_ADDRESS "
      "to a new folder, and run `bufsrv serve --detach`");
}

absl::StatusOr<WriterRequest> ReadWriter(const v1::OpenWriterRequest& request) {
  ASSIGN_OR_RETURN(const Mode mode, FromWire(request.mode()));
  ASSIGN_OR_RETURN(const Device device, ReadDevice(request.device()));
  return WriterRequest{
      .id = ReadRequestId(request.holder()),
      .name = request.name(),
      .slot_bytes = request.slot_bytes(),
      .slots = request.slots(),
      .mode = mode,
      .device = device,
      .reset = request.has_reset() ? std::optional(request.reset()) : std::nullopt};
}

std::string NameOf(Device device) { return DeviceToWire(device).value_or(""); }

void Describe(const View& view, v1::Buffer& out) {
  const Block& block = *view.block;
  out.set_id(block.id);
  out.set_device(NameOf(block.device));
  ToWire(view.layout, *out.mutable_layout());
  if (view.is_bundle) {
    out.set_arrays(block.table()->entries().size());
    out.set_table_hash(block.table()->hash());
  }
  DescribeTraits(block.traits, out);
  if (const Allocation* allocation = block.extent.allocation) {
    out.mutable_allocation()->set_id(allocation->id);
    out.mutable_allocation()->set_size(allocation->size);
    out.mutable_allocation()->set_ipc_handle(allocation->region->ipc_handle());
    out.set_allocation_offset(block.extent.offset);
  }
}

void Describe(const Entry& entry, v1::Buffer& out) {
  Describe(entry.view, out);
  out.set_name(entry.name);
  out.set_version(entry.version);
  ToWire(entry.metadata, *out.mutable_metadata());
}

void Describe(const Listing& listing, v1::ListResponse::Entry& out) {
  const Entry& entry = *listing.entry;
  out.mutable_holders()->Assign(listing.holders.begin(), listing.holders.end());
  out.mutable_senders()->Assign(listing.senders.begin(), listing.senders.end());
  const Block& block = *entry.view.block;
  out.set_name(entry.name);
  ToWire(entry.view.layout, *out.mutable_layout());
  out.set_device(NameOf(block.device));
  out.set_version(entry.version);
  if (entry.view.is_bundle) out.set_arrays(block.table()->entries().size());
  DescribeTraits(block.traits, out);
  out.set_evicted(block.is_evicted());
}

void Describe(const EndpointFacts& endpoint, v1::Endpoint& out) {
  out.set_mode(ToWire(endpoint.mode));
  out.set_device(NameOf(endpoint.device));
  out.set_page(endpoint.page);
  out.set_board(endpoint.board);
  if (const auto* ring = std::get_if<RingFacts>(&endpoint.role)) {
    Describe(*ring, *out.mutable_ring());
  } else {
    const auto& reader = std::get<SeatFacts>(endpoint.role);
    out.set_seat(reader.seat);
    out.set_missed_writers(reader.missed_writers);
    out.set_missed_frames(reader.missed_frames);
  }
}

void Describe(const Survey& survey, v1::SurveyResponse& out) {
  out.set_version(survey.version);
  out.set_epoch(survey.epoch);
  for (const WriterFacts& writer : survey.writers) Describe(writer, *out.add_writers());
}

void Describe(const ChannelFacts& channel, v1::Channel& out) {
  out.set_name(channel.name);
  out.set_mode(ToWire(channel.mode));
  out.set_device(NameOf(channel.device));
  out.set_bytes(channel.bytes);
  out.set_depth(channel.depth);
  out.set_frames(channel.frames);
  for (const WriterFacts& writer : channel.writers) Describe(writer, *out.add_writers());
  for (const ReaderFacts& reader : channel.readers) {
    v1::Channel::Reader& described = *out.add_readers();
    described.set_pid(reader.pid);
    described.set_lag(reader.lag);
    described.set_held(reader.held);
    described.set_closed(reader.closed);
  }
}

void Describe(const Stats& stats, v1::StatsResponse& out) {
  for (const auto& [device, usage, clients, evictions] : stats.devices) {
    v1::StatsResponse::Device& described = *out.add_devices();
    described.set_device(NameOf(device));
    described.set_buffers(usage.buffers);
    described.set_clients(clients);
    described.set_used_bytes(usage.used_bytes);
    described.set_retired_bytes(usage.retired_bytes);
    described.set_reserved_bytes(usage.reserved_bytes);
    described.set_limit_bytes(usage.limit_bytes);
    described.set_evicted_bytes(evictions.evicted_bytes);
  }
  out.set_clients(stats.clients);
  out.set_names(stats.names);
  out.set_references(stats.references);
  out.set_pid(getpid());
  out.set_version(BUFSRV_VERSION);
  out.set_uptime_seconds(absl::ToDoubleSeconds(stats.uptime));
  for (const EntryPtr& entry : stats.largest_names) {
    Describe(Listing{entry, {}}, *out.add_largest_names());
  }
  for (const Holding& each : stats.largest_processes) Describe(each, *out.add_largest_processes());
  for (const Holding& each : stats.largest_senders) Describe(each, *out.add_largest_senders());
}

}  // namespace bufsrv::server
