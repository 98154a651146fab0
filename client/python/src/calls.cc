// Stubs and replicas. A message crosses as (kind, [key, array, key, array, ...], bytes).
#include "client/cpp/binding_calls.h"
#include "client/python/src/boundary.h"
#include "client/python/src/wake_queue.h"

namespace bufsrv::python {
namespace {

using binding::Message;
using binding::OutgoingCall;

using MessageTuple = nb::typed<nb::tuple, int, nb::typed<nb::list, nb::any>, nb::bytes>;

Message ToMessage(nb::handle parts) {
  const auto text = nb::cast<nb::bytes>(parts[2]);
  return {static_cast<Message::Kind>(nb::cast<int>(parts[0])),
          ToKeyedArrays(parts[1]),
          {{text.c_str(), text.size()}, text.size() > 0 ? KeepAlive(text) : nullptr}};
}

// An array that cannot be read fails its call, and not the replica.
Message ToReply(nb::handle parts) {
  try {
    return ToMessage(parts);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return Message::Error(absl::StrCat("the reply: ", nb::str(error.value()).c_str()));
  }
}

MessageTuple ToParts(const Message& message) {
  nb::list arrays;
  for (const auto& [key, array] : message.arrays) {
    arrays.append(nb::str(key.data(), key.size()));
    arrays.append(nb::cast(array, nb::rv_policy::copy));
  }
  return nb::borrow<MessageTuple>(
      nb::make_tuple(static_cast<int>(message.kind), arrays,
                     nb::bytes(message.text.bytes.data(), message.text.bytes.size())));
}

struct StubHandle {
  std::shared_ptr<binding::Caller> caller;
};

StubHandle MakeStub(const Client& client, nb::handle name, bool trusted) {
  return {Unwrap(binding::Caller::Make(binding::TargetOf(client, ToName(name), trusted)))};
}

MessageTuple CallAndWait(const StubHandle& stub, nb::handle request, nb::handle timeout,
                         bool uploads_small_reply) {
  const auto call = Unwrap(OutgoingCall::Start(stub.caller, ToMessage(request),
                                               {ToTimeout(timeout), uploads_small_reply}));
  return ToParts(Blocking([&] { return call->Finish(); }));
}

std::unique_ptr<OutgoingCall> StartCall(const StubHandle& stub, nb::handle request,
                                        nb::handle timeout, bool uploads_small_reply,
                                        const WakeQueue& wake_queue, uint64_t key) {
  return Unwrap(
      OutgoingCall::Start(stub.caller, ToMessage(request),
                          {ToTimeout(timeout), uploads_small_reply, wake_queue.NotifierFor(key)}));
}

// `handle(requests, calls)` returns a list of replies, or one message for all the calls.
void ServeName(const Client& client, nb::handle name, nb::handle handle, nb::handle max_batch,
               nb::handle max_wait, bool stacks, nb::handle device, bool trusted) {
  const ServeOptions options = {
      UnlessNone(max_batch, [](nb::handle size) { return ToInteger(size, "max_batch"); }),
      absl::Seconds(ToNumber(max_wait, "max_wait")), UnlessNone(device, ToDevice)};
  const binding::Target target = binding::TargetOf(client, ToName(name), trusted);
  CallWithCallback call;
  const auto handler = [&](const std::vector<Message>& requests, size_t calls) {
    absl::StatusOr<binding::Results> results = absl::AbortedError("the function has exited");
    call.CallBack([&] {
      try {
        nb::list arguments;
        for (const Message& request : requests) arguments.append(ToParts(request));
        const nb::object returned = handle(arguments, calls);
        if (!nb::isinstance<nb::list>(returned)) {
          results = ToReply(returned);
          return;
        }
        std::vector<Message> replies;
        for (const nb::handle each : returned) replies.push_back(ToReply(each));
        results = std::move(replies);
      } catch (const nb::python_error& error) {
        if (error.matches(PyExc_KeyboardInterrupt)) results = absl::CancelledError();
        throw;
      }
    });
    return results;
  };
  call.Run([&] { return Annotate("serve", binding::Serve(target, options, stacks, handler)); });
}

}  // namespace

void BindCalls(nb::module_& module) {
  nb::enum_<OutgoingCall::Next>(module, "Next")
      .value("WAIT", OutgoingCall::Next::kWait)
      .value("STEP", OutgoingCall::Next::kStep)
      .value("DONE", OutgoingCall::Next::kDone);
  nb::class_<OutgoingCall>(module, "OutgoingCall")
      .def("advance", [](OutgoingCall& self) { return Unwrap(self.Advance()); })
      .def("step", [](OutgoingCall& self) { Blocking([&] { return self.Step(); }); })
      .def("take_reply", [](OutgoingCall& self) { return ToParts(self.TakeReply()); })
      .def("time_out", [](const OutgoingCall& self) { Raise(self.TimedOut()); });
  nb::class_<StubHandle>(module, "Stub").def("call", CallAndWait).def("start", StartCall);
  module.def("make_stub", MakeStub);
  module.def("serve", ServeName);
  module.def("unconnected_client", [](const nb::bytes& address, const nb::bytes& program) {
    return Unwrap(binding::MakeUnconnected({address.c_str(), program.c_str()}));
  });
}

}  // namespace bufsrv::python
