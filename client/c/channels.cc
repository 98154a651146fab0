// Writers, readers and frames.
#include "client/c/boundary.h"
#include "client/c/handles.h"
#include "client/cpp/binding.h"

namespace bufsrv::c {
namespace {

absl::Status ReadSendOptions(double timeout, const bufsrv_send_options& given, SendOptions& how) {
  ASSIGN_OR_RETURN(how.timeout, ToDuration(timeout));
  how.stream = ToStream(given.stream);
  return ReadMetadata(given.metadata, how.metadata);
}

const Frame* FrameOf(const bufsrv_array* handle) {
  return handle != nullptr ? handle->As<Frame>() : nullptr;
}

}  // namespace
}  // namespace bufsrv::c

using namespace bufsrv;
using namespace bufsrv::c;

bufsrv_status bufsrv_writer_open(const bufsrv_client* client, const char* name, int64_t slot_bytes,
                                 const bufsrv_writer_options* options, bufsrv_writer** writer) {
  return Run(__func__, {{"client", client}, {"name", name}, {"writer", Cleared(writer)}}, [&] {
    const bufsrv_writer_options& given = OrDefault(options);
    WriterOptions how;
    if (given.slots != 0) how.slots = given.slots;
    ASSIGN_OR_RETURN(how.mode,
                     Choose("mode", given.mode, {Mode::kBroadcast, Mode::kQueue, Mode::kLatest}));
    ASSIGN_OR_RETURN(how.device, ToDevice(given.device));
    ASSIGN_OR_RETURN(how.reset, Choose<std::optional<bool>>("leftovers", given.leftovers,
                                                            {std::nullopt, true, false}));
    ASSIGN_OR_RETURN(Writer opened, client->client.OpenWriter(name, slot_bytes, how));
    *writer = new bufsrv_writer{std::move(opened)};
    return absl::OkStatus();
  });
}

bufsrv_status bufsrv_wait_readers(const bufsrv_writer* writer, int count, double timeout) {
  return Run(__func__, {{"writer", writer}}, [&] {
    ASSIGN_OR_RETURN(const absl::Duration wait, ToDuration(timeout));
    return writer->writer.WaitReaders(count, wait);
  });
}

bufsrv_status bufsrv_send(const bufsrv_writer* writer, const bufsrv_array* array, double timeout,
                          const bufsrv_send_options* options) {
  return Run(__func__, {{"writer", writer}, {"array", array}}, [&] {
    SendOptions how;
    RETURN_IF_ERROR(ReadSendOptions(timeout, OrDefault(options), how));
    return array->Visit([&](const auto& source) { return writer->writer.Send(source, how); });
  });
}

bufsrv_status bufsrv_loan(const bufsrv_writer* writer, const bufsrv_field* fields, size_t count,
                          double timeout, const bufsrv_send_options* options, bufsrv_array** loan) {
  return Run(__func__, {{"writer", writer}, {"fields", fields}, {"loan", Cleared(loan)}}, [&] {
    SendOptions how;
    RETURN_IF_ERROR(ReadSendOptions(timeout, OrDefault(options), how));
    return WithFields({fields, count}, [&](const auto&... wanted) {
      return Give(writer->writer.Loan(wanted..., how), loan);
    });
  });
}

bufsrv_status bufsrv_loan_publish(bufsrv_array* loan) {
  return Run(__func__, {{"loan", loan}}, [&] {
    auto* const lent = loan->As<Loan>();
    if (lent == nullptr) return Invalid("publish: this is not a loan; send it with bufsrv_send");
    return std::move(*lent).Publish();
  });
}

bufsrv_status bufsrv_writer_close(const bufsrv_writer* writer) {
  return Run(__func__, {{"writer", writer}}, [&] { return binding::CloseWell(&writer->writer); });
}

void bufsrv_writer_free(bufsrv_writer* writer) { delete writer; }

bufsrv_status bufsrv_reader_open(const bufsrv_client* client, const char* name, int writers,
                                 double timeout, bufsrv_reader** reader) {
  return Run(__func__, {{"client", client}, {"name", name}, {"reader", Cleared(reader)}}, [&] {
    ReaderOptions how;
    ASSIGN_OR_RETURN(how.timeout, ToDuration(timeout));
    if (writers != 0) how.writers = writers;
    ASSIGN_OR_RETURN(Reader opened, client->client.OpenReader(name, how));
    *reader = new bufsrv_reader{std::move(opened)};
    return absl::OkStatus();
  });
}

bufsrv_status bufsrv_recv(const bufsrv_reader* reader, double timeout, void* stream,
                          bufsrv_array** frame) {
  return Run(__func__, {{"reader", reader}, {"frame", Cleared(frame)}}, [&] {
    ASSIGN_OR_RETURN(const absl::Duration wait, ToDuration(timeout));
    return Give(reader->reader.Recv({wait, ToStream(stream)}), frame);
  });
}

bufsrv_status bufsrv_acknowledge(bufsrv_array* frame) {
  return Run(__func__, {{"frame", frame}}, [&] {
    auto* const received = frame->As<Frame>();
    if (received == nullptr) return Invalid("acknowledge: bufsrv_recv did not give this handle");
    return binding::Acknowledge(*received);
  });
}

uint64_t bufsrv_frame_sequence(const bufsrv_array* frame) {
  return FrameOf(frame) != nullptr ? FrameOf(frame)->sequence() : 0;
}

uint64_t bufsrv_frame_deliveries(const bufsrv_array* frame) {
  return FrameOf(frame) != nullptr ? FrameOf(frame)->deliveries() : 0;
}

bufsrv_status bufsrv_reader_fd(const bufsrv_reader* reader, int* fd) {
  if (fd != nullptr) *fd = -1;
  return Run(__func__, {{"reader", reader}, {"fd", fd}}, [&] {
    ASSIGN_OR_RETURN(*fd, reader->reader.Descriptor());
    return absl::OkStatus();
  });
}

uint64_t bufsrv_reader_dropped(const bufsrv_reader* reader) {
  return reader != nullptr ? reader->reader.dropped() : 0;
}

bufsrv_status bufsrv_reader_close(const bufsrv_reader* reader) {
  return Run(__func__, {{"reader", reader}}, [&] { return binding::CloseWell(&reader->reader); });
}

void bufsrv_reader_free(bufsrv_reader* reader) { delete reader; }
