#include "bufsrv/client.h"

#include "client/cpp/buffer/claim.h"
#include "client/cpp/buffer/follower.h"
#include "client/cpp/buffer/load.h"
#include "client/cpp/buffer/put.h"
#include "client/cpp/buffer/sharing.h"
#include "client/cpp/channel/reader.h"
#include "client/cpp/channel/writer.h"
#include "client/cpp/client_impl.h"

namespace bufsrv {
namespace {

using internal::Interruption;
using internal::Session;

// Fills in a source, and notes its GPU, whose default streams a call may name.
absl::Status Describe(const Source& source, const Session& session, v1::Source& out, Device& gpu) {
  if (const auto* buffer = std::get_if<Buffer>(&source)) {
    if (buffer->device().is_gpu()) gpu = buffer->device();
    return internal::DescribeSource(*buffer, session, out);
  }
  out.set_name(std::get<std::string>(source));
  return CheckName(out.name());
}

template <typename Wanted>
absl::StatusOr<Wanted> Narrow(const std::string& name, absl::StatusOr<Stored> stored) {
  RETURN_IF_ERROR(stored.status());
  absl::StatusOr<Wanted> wanted = internal::Only<Wanted>(std::move(stored));
  if (wanted.ok()) return wanted;
  return Annotate("get: " + Quote(name), wanted.status());
}

template <typename Message>
std::optional<ProcessInfo> ReadMaker(const Message& message) {
  if (!message.has_maker()) return std::nullopt;
  const v1::ProcessInfo& maker = message.maker();
  return ProcessInfo{maker.pid(), maker.uid(), maker.program(), maker.command()};
}

absl::StatusOr<Listing> ReadListing(const v1::ListResponse::Entry& entry) {
  ASSIGN_OR_RETURN(Layout layout, FromWire(entry.layout()));
  return Listing{entry.name(),
                 std::move(layout),
                 LocalDeviceName(entry.device()),
                 entry.version(),
                 {entry.holders().begin(), entry.holders().end()},
                 entry.durable(),
                 entry.has_arrays() ? std::optional<size_t>(entry.arrays()) : std::nullopt,
                 entry.readonly(),
                 entry.evictable(),
                 !entry.evicted(),
                 absl::Seconds(entry.age_seconds()),
                 ReadMaker(entry)};
}

absl::StatusOr<ChannelListing> ReadListing(const v1::Channel& channel) {
  ASSIGN_OR_RETURN(const Mode mode, FromWire(channel.mode()));
  return ChannelListing{channel.name(),
                        mode,
                        LocalDeviceName(channel.device()),
                        channel.bytes(),
                        channel.depth(),
                        channel.frames(),
                        OpenWriterPids(channel),
                        OpenReaderPids(channel),
                        absl::Seconds(channel.age_seconds()),
                        ReadMaker(channel)};
}

// Calls a method that lists the names with a prefix, and returns all its replies.
template <typename Reply>
absl::StatusOr<std::vector<Reply>> RequestList(Session& session, const char* method,
                                               const std::string& prefix,
                                               const Interruption& interruption) {
  if (!prefix.empty()) RETURN_IF_ERROR(CheckName(prefix));
  v1::ListRequest request;
  request.set_prefix(prefix);
  return internal::ParseAll<Reply>(session.Call(method, request, interruption));
}

// Fills in a result's name, device and traits.
template <typename Options, typename Request>
absl::Status DescribeTarget(const Options& options, Request& request) {
  if (options.name) {
    RETURN_IF_ERROR(CheckName(*options.name));
    request.set_name(*options.name);
  }
  if (options.device) {
    ASSIGN_OR_RETURN(*request.mutable_device(), DeviceToWire(*options.device));
  } else {
    ASSIGN_OR_RETURN(*request.mutable_fallback_device(), DeviceToWire(Device::Current()));
  }
  return internal::SetTraits(options, request);
}

absl::StatusOr<Buffer> MakeResult(Session& session, const char* method,
                                  absl::Span<const Source> sources, const ConvertOptions& options,
                                  const Interruption& interruption) {
  if (sources.empty() || sources.size() > kMaxStackSources) {
    return Invalid("there are ", sources.size(), " sources; there must be 1 to ", kMaxStackSources);
  }
  v1::ConvertRequest request;
  Device gpu = Device::Cpu();
  for (const Source& source : sources) {
    RETURN_IF_ERROR(Describe(source, session, *request.add_sources(), gpu));
  }
  RETURN_IF_ERROR(DescribeTarget(options, request));
  if (options.dtype) request.set_dtype(DTypeName(*options.dtype));
  ToWire(options.how, *request.mutable_conversion());
  RETURN_IF_ERROR(internal::AwaitWork(gpu, options.stream, interruption));
  return RequestBuffer(session, method, request, *request.mutable_holder(), interruption,
                       internal::Mapping::kAsHolder, sources);
}

}  // namespace

absl::StatusOr<Client> Client::Connect(const ConnectOptions& options) {
  ASSIGN_OR_RETURN(Client client, Impl::Make(options));
  RETURN_IF_ERROR(client.impl_->Run("connect", [](Session&) { return absl::OkStatus(); }));
  return client;
}

const std::string& Client::address() const { return impl_->address().folder(); }

void Client::Close(std::optional<bool> failed) const { impl_->Close(failed); }

absl::StatusOr<Buffer> Client::Empty(absl::Span<const int64_t> shape, DType dtype,
                                     const AllocateOptions& options) const {
  return impl_->Run("empty", options.timeout, [&](Session& session, const Interruption& in_time) {
    return internal::Allocate(session, shape, dtype, options, /*zero=*/false, in_time);
  });
}

absl::StatusOr<Buffer> Client::Zeros(absl::Span<const int64_t> shape, DType dtype,
                                     const AllocateOptions& options) const {
  return impl_->Run("zeros", options.timeout, [&](Session& session, const Interruption& in_time) {
    return internal::Allocate(session, shape, dtype, options, /*zero=*/true, in_time);
  });
}

absl::StatusOr<Bundle> Client::Empty(absl::Span<const Field> fields,
                                     const AllocateOptions& options) const {
  return impl_->Run("empty", options.timeout, [&](Session& session, const Interruption& in_time) {
    return internal::Allocate(session, BundleTable::Pack(fields), options, /*zero=*/false, in_time);
  });
}

absl::StatusOr<Bundle> Client::Zeros(absl::Span<const Field> fields,
                                     const AllocateOptions& options) const {
  return impl_->Run("zeros", options.timeout, [&](Session& session, const Interruption& in_time) {
    return internal::Allocate(session, BundleTable::Pack(fields), options, /*zero=*/true, in_time);
  });
}

absl::StatusOr<Buffer> Client::Put(const Array& array, const PutOptions& options) const {
  return impl_->Run("put", options.timeout, [&](Session& session, const Interruption& in_time) {
    return internal::Put(session, array, options, in_time);
  });
}

absl::StatusOr<Bundle> Client::Put(const KeyedArrays& arrays, const PutOptions& options) const {
  return impl_->Run("put", options.timeout, [&](Session& session, const Interruption& in_time) {
    return internal::Put(session, arrays, options, in_time);
  });
}

absl::StatusOr<Stored> Client::Load(const std::string& path, const std::string& name,
                                    const LoadOptions& options) const {
  return impl_->Run("load", [&](Session& session) {
    return internal::Load(session, path, name, options, impl_->interruption());
  });
}

absl::StatusOr<Buffer> Client::Get(const std::string& name, const GetOptions& options) const {
  return Narrow<Buffer>(name, GetEither(name, options));
}

absl::StatusOr<Bundle> Client::GetBundle(const std::string& name, const GetOptions& options) const {
  return Narrow<Bundle>(name, GetEither(name, options));
}

absl::StatusOr<Stored> Client::GetEither(const std::string& name, const GetOptions& options) const {
  return impl_->Run("get", options.timeout, [&](Session& session, const Interruption& in_time) {
    return internal::Get(session, name, options, in_time);
  });
}

absl::StatusOr<Stored> Client::Follow(const std::string& name, absl::Duration timeout) const {
  return impl_->Run("follow", timeout, [&](Session& session, const Interruption& in_time) {
    return internal::Follower::Open(session, impl_->closed(), name, timeout, in_time);
  });
}

absl::Status Client::Evict(const std::string& name) const {
  return impl_->Run("evict", [&](Session& session) {
    RETURN_IF_ERROR(CheckName(name));
    RETURN_IF_ERROR(session.AwaitDelayedReleases(impl_->interruption()));
    v1::EvictRequest request;
    request.set_name(name);
    return session.Call("Evict", request, impl_->interruption()).status();
  });
}

absl::StatusOr<Stored> Client::GetOrPut(const std::string& name, const Maker& make,
                                        PutOptions options, absl::Duration timeout) const {
  auto found =
      impl_->Run("get_or_put", timeout, [&](Session& session, const Interruption& in_time) {
        return internal::GetOrClaim(session, name, options, timeout, in_time);
      });
  RETURN_IF_ERROR(found.status());
  if (auto* const stored = std::get_if<Stored>(&*found)) return std::move(*stored);
  // Putting an empty array with no name makes bad options fail before a long make().
  options.name.reset();
  ASSIGN_OR_RETURN(Layout layout, Layout::Contiguous(options.dtype.value_or(DType::kUint8), {0}));
  ASSIGN_OR_RETURN(const Array empty,
                   Array::Wrap(static_cast<void*>(nullptr), std::move(layout), Device::Cpu()));
  RETURN_IF_ERROR(Put(empty, options).status());
  ASSIGN_OR_RETURN(const auto made, make());
  options.name = name;
  return std::visit(
      [&](const auto& source) -> absl::StatusOr<Stored> { return Put(source, options); }, made);
}

absl::Status Client::Delete(const std::string& name) const {
  return impl_->Run("delete", [&](Session& session) {
    RETURN_IF_ERROR(CheckName(name));
    v1::DeleteRequest request;
    request.set_name(name);
    return session.Call("Delete", request, impl_->interruption()).status();
  });
}

absl::StatusOr<std::vector<Listing>> Client::List(const std::string& prefix) const {
  return impl_->Run("list", [&](Session& session) -> absl::StatusOr<std::vector<Listing>> {
    ASSIGN_OR_RETURN(const auto pages,
                     RequestList<v1::ListResponse>(session, "List", prefix, impl_->interruption()));
    std::vector<Listing> listings;
    for (const v1::ListResponse& page : pages) {
      for (const v1::ListResponse::Entry& entry : page.entries()) {
        ASSIGN_OR_RETURN(Listing listing, ReadListing(entry));
        listings.push_back(std::move(listing));
      }
    }
    return listings;
  });
}

absl::StatusOr<std::vector<ChannelListing>> Client::ListChannels(const std::string& prefix) const {
  using Listings = std::vector<ChannelListing>;
  return impl_->Run("channels", [&](Session& session) -> absl::StatusOr<Listings> {
    ASSIGN_OR_RETURN(const auto channels, RequestList<v1::Channel>(session, "ListChannels", prefix,
                                                                   impl_->interruption()));
    Listings listings;
    for (const v1::Channel& channel : channels) {
      ASSIGN_OR_RETURN(ChannelListing listing, ReadListing(channel));
      listings.push_back(std::move(listing));
    }
    return listings;
  });
}

absl::StatusOr<Stats> Client::GetStats() const {
  return impl_->Run("stats", [&](Session& session) -> absl::StatusOr<Stats> {
    ASSIGN_OR_RETURN(
        const v1::StatsResponse response,
        session.Ask<v1::StatsResponse>("Stats", v1::StatsRequest(), impl_->interruption()));
    Stats stats;
    for (const v1::StatsResponse::Device& device : response.devices()) {
      for (Usage* usage : {&stats.total, &stats.devices[LocalDeviceName(device.device())]}) {
        usage->buffers += device.buffers();
        usage->clients += device.clients();
        usage->used_bytes += device.used_bytes();
        usage->retired_bytes += device.retired_bytes();
        usage->reserved_bytes += device.reserved_bytes();
      }
    }
    stats.total.clients = response.clients();
    return stats;
  });
}

absl::StatusOr<Buffer> Client::Convert(const Source& source, const ConvertOptions& options) const {
  return impl_->Run("convert", [&](Session& session) {
    return MakeResult(session, "Convert", {&source, 1}, options, impl_->interruption());
  });
}

absl::StatusOr<Buffer> Client::Stack(absl::Span<const Source> sources,
                                     const ConvertOptions& options) const {
  return impl_->Run("stack", [&](Session& session) {
    return MakeResult(session, "Stack", sources, options, impl_->interruption());
  });
}

absl::Status Client::Copy(const Source& src, const Source& dst, const Conversion& how,
                          Stream stream) const {
  return impl_->Run("copy", [&](Session& session) {
    if (const auto* buffer = std::get_if<Buffer>(&dst); buffer != nullptr && buffer->readonly()) {
      return Invalid("the destination is read-only");
    }
    v1::CopyRequest request;
    Device gpu = Device::Cpu();
    RETURN_IF_ERROR(Describe(dst, session, *request.mutable_destination(), gpu));
    RETURN_IF_ERROR(Describe(src, session, *request.mutable_source(), gpu));
    ToWire(how, *request.mutable_conversion());
    RETURN_IF_ERROR(internal::AwaitWork(gpu, stream, impl_->interruption()));
    return internal::RequestCopy(session, request, src, dst, impl_->interruption());
  });
}

absl::StatusOr<Buffer> Client::Resize(absl::Span<const SourceImage> images, int64_t height,
                                      int64_t width, DType dtype,
                                      const ResizeOptions& options) const {
  return impl_->Run("resize", [&](Session& session) -> absl::StatusOr<Buffer> {
    RETURN_IF_ERROR(CheckImageCount(images.size()));
    v1::ResizeRequest request;
    Device gpu = Device::Cpu();
    std::vector<Source> read;
    const auto add = [&](const Source& source, v1::Source* out) {
      read.push_back(source);
      return Describe(source, session, *out, gpu);
    };
    if (options.boxes) {
      RETURN_IF_ERROR(Annotate("boxes", add(*options.boxes, request.mutable_boxes())));
    }
    if (options.sources) {
      RETURN_IF_ERROR(Annotate("sources", add(*options.sources, request.mutable_sources())));
    }
    for (size_t index = 0; index < images.size(); ++index) {
      const auto& [pixels, chroma] = images[index];
      v1::Image& image = *request.add_images();
      absl::Status status = add(pixels, image.mutable_pixels());
      if (chroma) status.Update(add(*chroma, image.mutable_chroma()));
      RETURN_IF_ERROR(AboutImage(index, status));
    }
    RETURN_IF_ERROR(DescribeTarget(options, request));
    request.set_height(height);
    request.set_width(width);
    request.set_dtype(DTypeName(dtype));
    ToWire(options.how, *request.mutable_resizing());
    RETURN_IF_ERROR(internal::AwaitWork(gpu, options.stream, impl_->interruption()));
    return RequestBuffer(session, "Resize", request, *request.mutable_holder(),
                         impl_->interruption(), internal::Mapping::kAsHolder, read);
  });
}

absl::StatusOr<Writer> Client::OpenWriter(const std::string& name, int64_t slot_bytes,
                                          const WriterOptions& options) const {
  return impl_->Run("writer", [&](Session& session) {
    return internal::WriterImpl::Open(session.shared_from_this(), name, slot_bytes, options,
                                      impl_->interruption());
  });
}

absl::StatusOr<Reader> Client::OpenReader(const std::string& name,
                                          const ReaderOptions& options) const {
  return impl_->Run("reader", options.timeout, [&](Session& session, const Interruption& in_time) {
    return internal::ReaderImpl::Open(session.shared_from_this(), name, options, in_time);
  });
}

}  // namespace bufsrv
