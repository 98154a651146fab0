#include "bufsrv/client.h"

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "client/cpp/buffer/load.h"
#include "client/cpp/buffer/put.h"
#include "client/cpp/buffer/sharing.h"
#include "client/cpp/channel/open_endpoints.h"
#include "client/cpp/channel/reader.h"
#include "client/cpp/channel/writer.h"
#include "client/cpp/runtime/process.h"
#include "client/cpp/session/autostart.h"
#include "common/util/mutex.h"

namespace bufsrv {
namespace {

using internal::Interruption;
using internal::Session;
using internal::Stub;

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

absl::StatusOr<Listing> ReadListing(const v1::ListResponse::Entry& entry) {
  ASSIGN_OR_RETURN(Layout layout, FromWire(entry.layout()));
  return Listing{entry.name(),
                 std::move(layout),
                 LocalDeviceName(entry.device()),
                 entry.version(),
                 {entry.holders().begin(), entry.holders().end()},
                 entry.durable(),
                 entry.has_arrays() ? std::optional<size_t>(entry.arrays()) : std::nullopt};
}

}  // namespace

// What copies of a Client share: its current session, which is replaced if the daemon has died.
class Client::Impl {
 public:
  Impl(Address address, std::string program)
      : address_(std::move(address)), program_(std::move(program)) {}

  const Address& address() const { return address_; }
  const Interruption& interruption() const { return interruption_; }

  // Runs `body` with a live session, and names the operation in any failure.
  template <typename Body>
  auto Run(const char* operation, Body body) {
    return Run(operation, absl::ZeroDuration(),
               [&](Session& session, const Interruption& /*unused*/) { return body(session); });
  }

  // The same for a call with a timeout. One of 0 is the default, so it sets no deadline: it means
  // not to wait for a name or for memory, and must not make a busy daemon fail the call.
  template <typename Body>
  auto Run(const char* operation, absl::Duration timeout, Body body) {
    const Interruption in_time =
        timeout > absl::ZeroDuration() ? interruption_.Within(timeout) : interruption_;
    return Doing(operation, [&]() -> decltype(body(std::declval<Session&>(), in_time)) {
      ASSIGN_OR_RETURN(const std::shared_ptr<Session> session, LiveSession(in_time));
      return body(*session, in_time);
    });
  }

  void Close() {
    closed_ = true;
    if (internal::IsForked()) return;
    if (const std::shared_ptr<Session> session = Replace(nullptr)) {
      session->RetryDeferred();
      internal::OpenEndpoints::Get().Close(*session).IgnoreError();
    }
  }

  absl::StatusOr<Buffer> MakeResult(Session& session,
                                    Session::Method<v1::ConvertRequest, v1::Buffer> method,
                                    absl::Span<const Source> sources,
                                    const ConvertOptions& options) {
    if (sources.empty() || sources.size() > kMaxStackSources) {
      return Invalid("there are ", sources.size(), " sources; there must be 1 to ",
                     kMaxStackSources);
    }
    v1::ConvertRequest request;
    Device gpu = Device::Cpu();
    for (const Source& source : sources) {
      RETURN_IF_ERROR(Describe(source, session, *request.add_sources(), gpu));
    }
    if (options.name) {
      RETURN_IF_ERROR(CheckName(*options.name));
      request.set_name(*options.name);
    }
    if (options.dtype) request.set_dtype(DTypeName(*options.dtype));
    if (options.device) {
      ASSIGN_OR_RETURN(*request.mutable_device(), DeviceToWire(*options.device));
    } else {
      ASSIGN_OR_RETURN(*request.mutable_fallback_device(), DeviceToWire(Device::Current()));
    }
    ToWire(options.how, *request.mutable_conversion());
    RETURN_IF_ERROR(internal::AwaitWork(gpu, options.stream, interruption_));
    request.set_durable(options.durable);
    return internal::RequestConvert(session, method, request, sources, interruption_);
  }

 private:
  absl::StatusOr<std::shared_ptr<Session>> LiveSession(const Interruption& interruption) {
    RETURN_IF_ERROR(internal::CheckNotForked());
    if (closed_) return interruption_.Check();
    internal::CompletionQueue::Get().deferred().Retry();
    if (std::shared_ptr<Session> current = CurrentIfAlive()) return current;
    constexpr internal::Backoff kBackoff = {.shortest = std::chrono::microseconds(100),
                                            .longest = internal::kWaitSlice};
    ASSIGN_OR_RETURN(const bool has_turn,
                     WaitUntil([this] { return !connecting_.exchange(true); }, kBackoff,
                               interruption, interruption.time_left() + absl::Milliseconds(100)));
    if (!has_turn) return internal::NoAnswer();
    const absl::Cleanup end_turn = [this] { connecting_ = false; };
    if (std::shared_ptr<Session> current = CurrentIfAlive()) return current;
    ASSIGN_OR_RETURN(std::shared_ptr<Session> session, OpenOrStart(interruption));
    Replace(session);
    return session;
  }

  std::shared_ptr<Session> CurrentIfAlive() {
    mutex_.Lock();
    std::shared_ptr<Session> current = session_;
    mutex_.Unlock();
    return current != nullptr && current->connection().IsAliveNow() ? current : nullptr;
  }

  // Makes it the current session, unless the client is closed. Returns the old one.
  std::shared_ptr<Session> Replace(std::shared_ptr<Session> session) {
    MutexLock lock(&mutex_);
    return std::exchange(session_, closed_ ? nullptr : std::move(session));
  }

  absl::StatusOr<std::shared_ptr<Session>> OpenOrStart(const Interruption& interruption) {
    absl::StatusOr<std::shared_ptr<Session>> session = Session::Open(address_, interruption);
    if (!address_.is_per_user()) return session;
    // A start fails while another daemon has the folder: one that is starting, or one that is
    // exiting. Both are brief.
    absl::Duration pause = absl::Milliseconds(20);
    for (; absl::IsUnavailable(session.status()); pause *= 2) {
      const absl::Status started = internal::StartDaemon(program_, address_);
      if (!started.ok()) absl::SleepFor(pause);
      RETURN_IF_ERROR(interruption_.Check());
      session = Session::Open(address_, interruption);
      const bool gives_up =
          pause > absl::Seconds(1) || interruption.time_left() < absl::ZeroDuration();
      if (!session.ok() && gives_up) return started.ok() ? session : started;
    }
    return session;
  }

  const Address address_;
  const std::string program_;
  std::atomic<bool> closed_ = false;
  const Interruption interruption_{closed_, "client"};
  std::atomic<bool> connecting_ = false;  // One thread does, and the others wait for it.
  Mutex mutex_;
  std::shared_ptr<Session> session_ ABSL_GUARDED_BY(mutex_);
};

absl::StatusOr<Client> Client::Connect(const ConnectOptions& options) {
  ASSIGN_OR_RETURN(Address address, Annotate("connect", Address::Resolve(options.address)));
  auto impl = std::make_shared<Impl>(std::move(address), options.program);
  RETURN_IF_ERROR(impl->Run("connect", [](Session&) { return absl::OkStatus(); }));
  return Client(std::move(impl));
}

const std::string& Client::address() const { return impl_->address().folder(); }

void Client::Close() const { impl_->Close(); }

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
  return EmptyWithTable(BundleTable::Pack(fields), options);
}

absl::StatusOr<Bundle> Client::EmptyWithTable(absl::StatusOr<BundleTable> table,
                                              const AllocateOptions& options) const {
  return impl_->Run("empty", options.timeout, [&](Session& session, const Interruption& in_time) {
    return internal::Allocate(session, std::move(table), options, /*zero=*/false, in_time);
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
  return impl_->Run(
      "get", options.timeout,
      [&](Session& session, const Interruption& in_time) -> absl::StatusOr<Stored> {
        RETURN_IF_ERROR(CheckName(name));
        ASSIGN_OR_RETURN(const double timeout, internal::TimeoutToWire(options.timeout));
        v1::GetRequest request;
        request.set_name(name);
        request.set_newer_than(options.newer_than);
        request.set_timeout_seconds(timeout);
        ASSIGN_OR_RETURN(Buffer buffer, internal::RequestGet(session, std::move(request), in_time));
        return internal::Complete(std::move(buffer), in_time);
      });
}

absl::Status Client::Delete(const std::string& name) const {
  return impl_->Run("delete", [&](Session& session) {
    RETURN_IF_ERROR(CheckName(name));
    v1::DeleteRequest request;
    request.set_name(name);
    return session.Ask(&Stub::AsyncDelete, request, impl_->interruption()).status();
  });
}

absl::StatusOr<std::vector<Listing>> Client::List(const std::string& prefix) const {
  return impl_->Run("list", [&](Session& session) -> absl::StatusOr<std::vector<Listing>> {
    if (!prefix.empty()) RETURN_IF_ERROR(CheckName(prefix));
    v1::ListRequest request;
    request.set_prefix(prefix);
    ASSIGN_OR_RETURN(const std::vector<v1::ListResponse> pages,
                     session.ReadAll(&Stub::AsyncList, request, impl_->interruption()));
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

absl::StatusOr<Stats> Client::GetStats() const {
  return impl_->Run("stats", [&](Session& session) -> absl::StatusOr<Stats> {
    ASSIGN_OR_RETURN(const v1::StatsResponse response,
                     session.Ask(&Stub::AsyncStats, v1::StatsRequest(), impl_->interruption()));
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
    return impl_->MakeResult(session, &Stub::AsyncConvert, {&source, 1}, options);
  });
}

absl::StatusOr<Buffer> Client::Stack(absl::Span<const Source> sources,
                                     const ConvertOptions& options) const {
  return impl_->Run("stack", [&](Session& session) {
    return impl_->MakeResult(session, &Stub::AsyncStack, sources, options);
  });
}

absl::Status Client::Copy(const Source& src, const Source& dst, const Conversion& how,
                          Stream stream) const {
  return impl_->Run("copy", [&](Session& session) {
    v1::CopyRequest request;
    Device gpu = Device::Cpu();
    RETURN_IF_ERROR(Describe(dst, session, *request.mutable_destination(), gpu));
    RETURN_IF_ERROR(Describe(src, session, *request.mutable_source(), gpu));
    ToWire(how, *request.mutable_conversion());
    RETURN_IF_ERROR(internal::AwaitWork(gpu, stream, impl_->interruption()));
    return internal::RequestCopy(session, request, src, dst, impl_->interruption());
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
