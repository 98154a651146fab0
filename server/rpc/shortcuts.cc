#include "server/rpc/shortcuts.h"

#include "common/wire/messages.h"
#include "common/wire/session_socket.h"
#include "server/rpc/messages.h"
#include "server/rpc/requests.h"

namespace bufsrv::server {
namespace {

using Reply = v1::SessionMessage::Reply;

bool Fits(const Reply& reply) {
  constexpr size_t kEnvelopeBytes = 8;
  return reply.ByteSizeLong() + kEnvelopeBytes <= kMaxPacketBytes;
}

// Sends a bundle's table along if the packet has room, which saves the client a call.
void AddTable(const View& view, Reply& reply) {
  if (!view.is_bundle) return;
  constexpr size_t kMostArrays = 1000;  // More seldom fit, and trying holds up other sessions.
  const Block::Table table = view.block->table();
  if (table->entries().size() > kMostArrays || CountPages(*table) > 1) return;
  ToWire(*table, 0, *reply.mutable_buffer()->mutable_contents());
  if (!Fits(reply)) reply.mutable_buffer()->clear_contents();
}

absl::Status AnswerShortcut(Store& store, uint64_t session, const v1::SessionMessage& message,
                            Reply& reply) {
  const auto reply_to = [&](uint64_t number) {
    reply.set_hold_id(number);
    return RequestId{session, number};
  };
  if (message.has_get()) {
    const v1::GetRequest& request = message.get();
    const RequestId id = reply_to(request.holder().hold_id());
    ASSIGN_OR_RETURN(const Granted granted, store.Get(ReadWanted(request, id)));
    Describe(*granted.entry, *reply.mutable_buffer());
    if (!Fits(reply)) {
      store.Release(id);  // Its metadata needs the RPC, which will use the same id.
      return WouldWait();
    }
    if (request.known_table() == 0 || request.known_table() != reply.buffer().table_hash()) {
      AddTable(granted.entry->view, reply);
    }
    return absl::OkStatus();
  }
  if (message.has_open()) {
    const RequestId id = reply_to(message.open().holder().hold_id());
    ASSIGN_OR_RETURN(const View view, HandleOpen(store, id, message.open(), Patience::AtOnce(),
                                                 *reply.mutable_buffer()));
    AddTable(view, reply);
    return absl::OkStatus();
  }
  if (message.has_allocate()) {
    const RequestId id = reply_to(message.allocate().holder().hold_id());
    return HandleAllocate(store, id, message.allocate(), Patience::AtOnce(),
                          *reply.mutable_buffer());
  }
  reply_to(message.publish().hold_id());
  return HandlePublish(store, message.publish().request(), Patience::AtOnce(),
                       *reply.mutable_published());
}

}  // namespace

v1::SessionMessage TakeShortcut(Store& store, uint64_t session, const v1::SessionMessage& message) {
  v1::SessionMessage answer;
  Reply& reply = *answer.mutable_reply();
  if (!AnswerShortcut(store, session, message, reply).ok()) {
    reply.clear_buffer();
    reply.clear_published();
  }
  return answer;
}

}  // namespace bufsrv::server
