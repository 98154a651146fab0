#include "client/cpp/binding.h"

#include <atomic>
#include <vector>

#include "client/cpp/buffer/counted_view.h"
#include "client/cpp/buffer/follower.h"
#include "client/cpp/buffer/pickle_trust.h"
#include "client/cpp/buffer/pinning.h"
#include "client/cpp/buffer/private_memory.h"
#include "client/cpp/buffer/put.h"
#include "client/cpp/buffer/sharing.h"
#include "client/cpp/channel/reader.h"
#include "client/cpp/channel/writer.h"
#include "common/wire/messages.h"

namespace bufsrv::binding {
namespace {

using internal::Access;
using internal::Ledger;
using internal::OwnerOf;

// Puts `source`, which lies in `memory`, beside that.
template <typename Source>
auto PutBeside(const Buffer& memory, const Source& source) {
  using internal::Session;
  return Doing("deepcopy", [&]() -> decltype(std::declval<Client>().Put(source)) {
    RETURN_IF_ERROR(memory.CheckUsable());
    const Session& own = *internal::Hold::Of(memory).session;
    ASSIGN_OR_RETURN(const auto session,
                     Session::Shared(own.address(), own.connection().daemon_id()));
    return Put(*session, source, {.device = memory.device(), .metadata = memory.metadata()},
               internal::Interruption());
  });
}

}  // namespace

void SetHooks(const Hooks& hooks) { internal::hooks() = hooks; }

bool IsOpen(const Writer& writer) {
  const internal::WriterImpl& impl = *(writer.*Access::kWriterImpl);
  return !impl.is_inherited() && !impl.ended();
}

void CloseFrame(Buffer& frame, Stream stream, bool failed) {
  internal::CloseFrame(frame, stream, failed ? Ledger::Outcome::kFailed : Ledger::Outcome::kDone);
}

void CloseFrame(Bundle& frame, Stream stream, bool failed) {
  CloseFrame(internal::BytesOf(frame), stream, failed);
}

void EnterFrame(const Buffer& frame) {
  if (const auto delivery = internal::DeliveryOf(frame)) delivery->ledger->NoteExplicitClosing();
}

void SettleFramesAtExit(bool failed, bool all) { Ledger::SettleAtExit(failed, all); }

QueueLoop::QueueLoop(const Reader& reader) : reader_(reader.*Access::kReaderImpl) {
  static constinit std::atomic<uint64_t> last_id = 0;
  id_ = ++last_id;
}

void QueueLoop::Give(uint64_t id, const Buffer& frame) {
  if (const auto delivery = internal::DeliveryOf(frame)) delivery->loop = id;
}

void QueueLoop::Forget(uint64_t id, const Reader& reader) {
  (reader.*Access::kReaderImpl)->ledger()->ForgetLoop(id);
}

void QueueLoop::End(bool failed) const {
  if (reader_->is_inherited()) return Abandon(reader_);
  if (reader_->ledger()->NewestOf(id_) == nullptr) return;
  failed ? reader_->ledger()->FailLoop(id_) : reader_->BecomeIdle();
}

bool IsQueue(const Reader& reader) { return (reader.*Access::kReaderImpl)->ledger() != nullptr; }

void Withdraw(const Writer& writer) { (writer.*Access::kWriterImpl)->End(EndReason::kWithdrawn); }

void Withdraw(const Reader& reader) { (reader.*Access::kReaderImpl)->End(EndReason::kWithdrawn); }

void GiveBackUnseen(Buffer& frame) { internal::CloseFrame(frame, {}, Ledger::Outcome::kUnseen); }

void GiveBackUnseen(Bundle& frame) { GiveBackUnseen(internal::BytesOf(frame)); }

void ForgetStream(const Buffer& frame) {
  if (const auto& owner = OwnerOf(frame)) owner->release_stream = {};
}

void KeepUntilRelease(const Buffer& frame, std::shared_ptr<void> object) {
  internal::OwnerOf(frame)->stream_owner = std::move(object);
}

absl::Status WaitForWork(Device device, Stream stream) {
  return internal::AwaitWork(device, stream);
}

absl::Status FollowProducer(Device device, uintptr_t producer, Stream stream) {
  ASSIGN_OR_RETURN(const internal::Fence fence, internal::Fence::Mark(device, producer));
  return stream ? fence.Precede(device, *stream) : fence.Wait({});
}

absl::StatusOr<Array> EmptyPrivate(absl::Span<const int64_t> shape, DType dtype, Device device) {
  return internal::AllocatePrivate(shape, dtype, device);
}

absl::StatusOr<Array> Clone(const Array& array, Device device) {
  ASSIGN_OR_RETURN(Array clone, EmptyPrivate(array.shape(), array.dtype(), device));
  RETURN_IF_ERROR(Copy(array, clone));
  return clone;
}

absl::StatusOr<Buffer> Duplicate(const Buffer& buffer) { return PutBeside(buffer, buffer); }

absl::StatusOr<Bundle> Duplicate(const Bundle& bundle) {
  KeyedArrays arrays;
  for (size_t index = 0; index < bundle.size(); ++index) {
    ASSIGN_OR_RETURN(Buffer array, Annotate("deepcopy", bundle.Get(bundle.key(index))));
    arrays.emplace_back(bundle.key(index), std::move(array));
  }
  return PutBeside(bundle.bytes(), arrays);
}

Metadata CopyMetadata(const Buffer& buffer) { return internal::LabelOf(buffer)->metadata; }

bool IsFollower(const Buffer& buffer) { return internal::FollowerOf(buffer) != nullptr; }

bool IsAsleep(const Buffer& buffer) {
  const internal::Follower* const follower = internal::FollowerOf(buffer);
  return follower != nullptr && follower->is_asleep();
}

absl::StatusOr<bool> IsPrivate(const Bundle& bundle) {
  RETURN_IF_ERROR(bundle.bytes().CheckUsable());
  return !internal::IsUntrusted(bundle.bytes());
}

absl::StatusOr<std::string> ReadFinished(const Array& array) {
  RETURN_IF_ERROR(array.CheckUsable());
  ASSIGN_OR_RETURN(const Layout layout, Layout::Contiguous(array.dtype(), array.shape()));
  std::string bytes(layout.nbytes(), '\0');
  RETURN_IF_ERROR(kernels::Copy(internal::AsOperand(array),
                                {reinterpret_cast<std::byte*>(bytes.data()), layout, Device::Cpu()},
                                {}));
  return bytes;
}

absl::StatusOr<Bundle> Carve(const Bundle& bundle, absl::Span<const Field> fields) {
  ASSIGN_OR_RETURN(BundleTable table, BundleTable::Pack(fields));
  if (table.bytes() > bundle.bytes().nbytes()) {
    return Invalid("the arrays need ", table.bytes(), " bytes and the bundle has ",
                   bundle.bytes().nbytes());
  }
  return internal::MakeBundle(bundle.bytes(),
                              std::make_shared<const BundleTable>(std::move(table)));
}

absl::StatusOr<std::string> Refer(const Buffer& buffer) {
  return internal::Share(buffer, internal::Part::kView, {}, /*with_ticket=*/false);
}

absl::StatusOr<Array> CountedView(const Buffer& buffer, bool for_program) {
  return internal::MakeCountedView(buffer, for_program);
}

absl::Status Pin(const Buffer& buffer, Device gpu) {
  RETURN_IF_ERROR(buffer.CheckUsable());
  internal::Pin(buffer, gpu);
  return absl::OkStatus();
}

absl::StatusOr<int> CountReaders(const Writer& writer) {
  internal::WriterImpl& impl = *(writer.*Access::kWriterImpl);
  return impl.Named("counting readers", impl.CountReaders());
}

absl::StatusOr<Bundle> EmptyBundle(const Client& client, absl::Span<const PlacedField> fields,
                                   const AllocateOptions& options) {
  std::vector<BundleTable::Entry> entries;
  entries.reserve(fields.size());
  for (const auto& [field, offset] : fields) {
    ASSIGN_OR_RETURN(BundleTable::Entry entry,
                     BundleTable::Place(field.key, field.shape, field.dtype, offset));
    entries.push_back(std::move(entry));
  }
  return (client.*internal::Access::kEmptyWithTable)(BundleTable::Of(std::move(entries)), options);
}

absl::StatusOr<Transferable> MapForTransfer(const Buffer& buffer) {
  RETURN_IF_ERROR(buffer.CheckUsable());
  const internal::Hold& hold = internal::Hold::Of(buffer);
  if (hold.region == nullptr) return Transferable{buffer, 0, 0};
  const int64_t bytes = hold.allocation_size;
  if (!hold.is_protected) {
    return Transferable{buffer, reinterpret_cast<uintptr_t>(hold.region->data()), bytes};
  }
  struct SecondMapping {
    Buffer buffer;
    std::unique_ptr<Region> region;  // unmapped before the buffer is released
  };
  const auto kept = std::make_shared<SecondMapping>(SecondMapping{buffer, nullptr});
  ASSIGN_OR_RETURN(Fd descriptor, hold.session->DescriptorFor(hold.request, {}));
  ASSIGN_OR_RETURN(kept->region,
                   MapByDescriptor(hold.device, std::move(descriptor), bytes, /*readonly=*/false));
  std::byte* const start = kept->region->data();
  ASSIGN_OR_RETURN(Array array,
                   Array::Wrap(start + hold.offset, buffer.layout(), hold.device, kept));
  return Transferable{std::move(array), reinterpret_cast<uintptr_t>(start), bytes};
}

absl::Status Seal(const Buffer& buffer) {
  RETURN_IF_ERROR(buffer.CheckUsable());
  return internal::Seal(buffer);
}

absl::StatusOr<std::string> AddressOf(const Buffer& buffer) {
  RETURN_IF_ERROR(buffer.CheckUsable());
  return internal::Hold::Of(buffer).session->address().folder();
}

void SetLabel(Buffer& buffer, std::string name, uint64_t version, Metadata metadata) {
  internal::SetLabel(buffer, std::move(name), version, std::move(metadata));
}

void SetLabel(Bundle& bundle, std::string name, uint64_t version, Metadata metadata) {
  internal::SetLabel(internal::BytesOf(bundle), std::move(name), version, std::move(metadata));
}

absl::StatusOr<std::string> PlaceOf(Device device) { return DeviceToWire(device); }

absl::StatusOr<Device> DeviceAt(const std::string& place) { return DeviceFromWire(place); }

}  // namespace bufsrv::binding
