#include "server/rpc/shortcuts.h"

#include "common/wire/messages.h"
#include "common/wire/session_socket.h"
#include "server/rpc/messages.h"

namespace bufsrv::server {
namespace {

using Reply = v1::SessionMessage::Reply;

bool Fits(const Reply& reply) {
  constexpr size_t kEnvelopeBytes = 8;
  return reply.ByteSizeLong() + kEnvelopeBytes <= kMaxPacketBytes;
}

void AddTableIfItFits(const BundleTable& table, Reply& reply) {
  constexpr size_t kMostArrays = 1000;  // More seldom fit, and trying holds up other sessions.
  if (table.entries().size() > kMostArrays || CountPages(table) > 1) return;
  ToWire(table, 0, *reply.mutable_buffer()->mutable_contents());
  if (!Fits(reply)) reply.mutable_buffer()->clear_contents();
}

// Keeps the buffer that the reply describes, if the session can have it.
bool Grant(Store& store, uint64_t session, const View& view, Reply& reply) {
  if (!Fits(reply) || !store.holds().Grant({session, reply.hold_id()}, view.block).ok()) {
    reply.clear_buffer();
    return false;
  }
  if (view.is_bundle) AddTableIfItFits(*view.block->table.load(), reply);
  return true;
}

void Get(Store& store, uint64_t session, const v1::GetRequest& request, Reply& reply) {
  reply.set_hold_id(request.holder().hold_id());
  const EntryPtr entry = store.catalog().Find(request.name()).value_or(nullptr);
  if (entry == nullptr || entry->version <= request.newer_than()) return;
  Describe(*entry, *reply.mutable_buffer());
  Grant(store, session, entry->view, reply);
}

void Allocate(Store& store, uint64_t session, const v1::AllocateRequest& request, Reply& reply) {
  reply.set_hold_id(request.holder().hold_id());
  const absl::StatusOr<Layout> layout = ReadShape(request.dtype(), request.shape());
  if (!layout.ok() || request.zero() || request.durable()) return;
  // Naming a GPU starts the driver, which takes a while. None has pooled memory before that.
  if (request.device() != "cpu" && !store.allocator().has_used_a_gpu()) return;
  const absl::StatusOr<Device> device = DeviceFromWire(request.device());
  if (!device.ok()) return;
  if (auto block = store.allocator().TakePooled(*device, *layout, session)) {
    const View view = {std::move(block), *layout, false};
    Describe(view, *reply.mutable_buffer());
    Grant(store, session, view, reply);
  }
}

void Open(Store& store, uint64_t session, const v1::OpenRequest& request, Reply& reply) {
  reply.set_hold_id(request.holder().hold_id());
  const absl::StatusOr<View> view = ReadSource(store, request.source());
  if (!view.ok()) return;
  Describe(*view, *reply.mutable_buffer());
  if (Grant(store, session, *view, reply)) store.tickets().Redeem(request.ticket(), *view->block);
}

void Publish(Store& store, const v1::SessionMessage::Publish& publish, Reply& reply) {
  reply.set_hold_id(publish.hold_id());
  const v1::PublishRequest& request = publish.request();
  absl::StatusOr<View> view = ReadSource(store, request.source());
  if (!view.ok()) return;
  if (const EntryPtr entry = store.catalog().PublishAtOnce(
          request.name(), *std::move(view), FromWire(request.metadata()), request.origin())) {
    reply.mutable_published()->set_version(entry->version);
  }
}

}  // namespace

v1::SessionMessage TakeShortcut(Store& store, uint64_t session, const v1::SessionMessage& message) {
  v1::SessionMessage answer;
  Reply& reply = *answer.mutable_reply();
  if (message.has_get()) Get(store, session, message.get(), reply);
  if (message.has_allocate()) Allocate(store, session, message.allocate(), reply);
  if (message.has_open()) Open(store, session, message.open(), reply);
  if (message.has_publish()) Publish(store, message.publish(), reply);
  return answer;
}

}  // namespace bufsrv::server
