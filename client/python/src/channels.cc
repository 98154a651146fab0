// Writer and Reader, and the claim that keeps a channel's name for one server.

#include "bufsrv/channel.h"
#include "client/cpp/binding.h"
#include "client/python/src/boundary.h"

namespace bufsrv::python {
namespace {

using binding::RecvMode;
using nb::literals::operator""_a;

// Returns a frame as Python gets it. Its release follows `stream`, perhaps long after the program
// has dropped `stream_object`, so the frame keeps that alive.
Stored Expose(const Buffer& buffer, std::optional<Bundle> bundle, Stream stream,
              nb::handle stream_object) {
  if (!stream_object.is_none()) {
    binding::SetReleaseStream(buffer, stream, KeepAlive(nb::borrow(stream_object)));
  }
  if (bundle) return *std::move(bundle);
  return buffer;
}

// Python ends a loan before it drops the object.
struct OpenLoan {
  std::optional<Loan> loan;
};

void Send(const Writer& writer, nb::handle source, nb::handle metadata, nb::handle timeout,
          Stream stream, const std::string& joined_key) {
  const SendOptions options = {ToMetadata(metadata), ToTimeout(timeout), stream};
  Blocking([&, arrays = ToArrayOrArrays(source)] {
    if (const auto* const array = std::get_if<Array>(&arrays)) return writer.Send(*array, options);
    return binding::Sending(writer, std::get<KeyedArrays>(arrays), options, joined_key).Finish();
  });
}

// Without a dtype, `shape` has the fields of a bundle.
std::tuple<OpenLoan, Stored> Lend(const Writer& writer, nb::handle shape, nb::handle dtype,
                                  nb::handle metadata, nb::handle timeout, Stream stream,
                                  nb::handle stream_object) {
  const SendOptions options = {ToMetadata(metadata), ToTimeout(timeout), stream};
  Loan loan = dtype.is_none()
                  ? Blocking([&, fields = ToFields(shape)] { return writer.Loan(fields, options); })
                  : Blocking([&, sizes = ToDims(shape, "a size"), type = ToDType(dtype)] {
                      return writer.Loan(sizes, type, options);
                    });
  Stored frame = Expose(loan.buffer(), loan.bundle(), stream, stream_object);
  return {OpenLoan{std::move(loan)}, std::move(frame)};
}

// Reports the end of one loop over a queue. Only the loop's iterator refers to it, so an exception
// that ends the loop is still set when this is destroyed.
struct LoopGuard {
  explicit LoopGuard(const Reader& reader) : reader(reader) {}
  LoopGuard(LoopGuard&&) = delete;
  ~LoopGuard() {
    const auto is = [](nb::handle type) { return PyErr_ExceptionMatches(type.ptr()) != 0; };
    binding::EndLoop(reader, id,
                     /*failed=*/PyErr_Occurred() != nullptr && !is(PyExc_StopIteration) &&
                         !is(PyExc_StopAsyncIteration) && !is(end_of_stream));
  }

  static inline uint64_t last_id = 0;  // guarded by the GIL
  const uint64_t id = ++last_id;
  const Reader& reader;
  const nb::handle end_of_stream = ErrorType("EndOfStream");
};

// Appends what it takes from the stream to `taken`: (frame, sequence, deliveries), or the exception
// for an event that comes only once. A return value would be lost if a signal's handler raised as
// the call returns. With `may_ask`, true or false, it does not wait, and may append nothing. `loop`
// is the id of a LoopGuard, or 0.
void Recv(const Reader& reader, nb::typed<nb::list, nb::any> taken, nb::handle timeout,
          std::optional<bool> may_ask, Stream stream, nb::handle stream_object, uint64_t loop) {
  const RecvOptions options = {ToTimeout(timeout), stream};
  RecvMode mode = RecvMode::kWait;
  if (may_ask) mode = *may_ask ? RecvMode::kTry : RecvMode::kTryLocally;
  absl::StatusOr<std::optional<Frame>> result;
  Blocking([&] {
    result = binding::Receive(reader, options, mode, loop);
    const absl::Status& status = result.status();
    const bool comes_once =
        absl::IsOutOfRange(status) || absl::IsAborted(status) || absl::IsFailedPrecondition(status);
    return comes_once ? absl::OkStatus() : status;
  });
  if (!result.ok()) return taken.append(ToException(result.status()));
  const std::optional<Frame>& frame = *result;
  if (!frame) return;
  taken.append(nb::make_tuple(Expose(*frame, frame->bundle(), stream, stream_object),
                              frame->sequence(), frame->deliveries()));
}

// Python releases it before it drops the object.
struct OpenClaim {
  std::shared_ptr<void> claim;
};

// Returns the claim, or None if another has it; and the note of whoever has it.
std::tuple<std::optional<OpenClaim>, int64_t> Claim(const Client& client, nb::handle name,
                                                    int64_t note) {
  auto answer = Blocking([&, text = ToName(name)] { return binding::Claim(client, text, note); });
  if (answer.claim == nullptr) return {std::nullopt, answer.note};
  return {OpenClaim{std::move(answer.claim)}, answer.note};
}

template <typename Endpoint>
void Close(const Endpoint& endpoint, bool failed) {
  Blocking([&] { return endpoint.Close(failed); });
}

}  // namespace

void BindChannels(nb::module_& module) {
  nb::class_<OpenLoan>(module, "Loan").def("end", [](OpenLoan& self, bool publish) {
    // With the GIL: it never waits, and marking GPU work asks the frameworks about captures.
    if (auto loan = std::exchange(self.loan, std::nullopt); loan && publish) {
      Unwrap(std::move(*loan).Publish());
    }
  });
  nb::class_<Writer>(module, "Writer")
      .def("wait_readers",
           [](const Writer& self, nb::handle count, nb::handle timeout) {
             const int wanted =
                 std::clamp<int64_t>(ToInteger(count, "count"), INT32_MIN, INT32_MAX);
             Blocking([&, limit = ToTimeout(timeout)] { return self.WaitReaders(wanted, limit); });
           })
      .def("send", Send)
      .def("loan", Lend)
      .def("count_readers", binding::CountReaders)
      .def("cancel_open", [](const Writer& self) { binding::CancelOpen(&self); })
      .def("close", Close<Writer>);
  nb::class_<Reader>(module, "Reader")
      .def("recv", Recv)
      .def("wait",
           [](const Reader& self, nb::handle timeout) {
             return Blocking([&, limit = ToTimeout(timeout)] { return self.Wait(limit); });
           })
      .def("force_ready", binding::ForceReady)
      .def("descriptor",
           [](const Reader& self) { return Blocking([&] { return self.Descriptor(); }); })
      .def_prop_ro("dropped", &Reader::dropped)
      .def_prop_ro("is_queue", binding::IsQueue)
      .def("cancel_open", [](const Reader& self) { binding::CancelOpen(&self); })
      .def("close", Close<Reader>);
  nb::class_<LoopGuard>(module, "LoopGuard")
      .def(nb::init<const Reader&>(), nb::keep_alive<1, 2>())
      .def_ro("id", &LoopGuard::id);

  nb::class_<OpenClaim>(module, "Claim").def("release", [](OpenClaim& self) {
    self.claim.reset();
  });

  module.def("claim", Claim);
  module.def("settle_frames_at_exit", binding::SettleFramesAtExit, "failed"_a, "all"_a);
  module.def("wait_any", [](const std::vector<const Reader*>& readers, nb::handle timeout) {
    return Blocking([&, limit = ToTimeout(timeout)] { return WaitAny(readers, limit); });
  });
}

}  // namespace bufsrv::python
