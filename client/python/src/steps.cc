// The calls in steps, for asyncio.
#include "client/cpp/binding.h"
#include "client/python/src/boundary.h"
#include "client/python/src/wake_queue.h"
#include "common/util/status.h"
#include "common/util/text.h"

namespace bufsrv::python {
namespace {

using binding::Sending;

// A binding::WhenReady(), which lasts until this is dropped.
struct Subscription {
  std::shared_ptr<void> kept;
};

struct StartedGet {
  binding::FinishGet finish;
};

Subscription NotifyWhenReady(binding::AnyEndpoint endpoint, const WakeQueue& wake_queue,
                             uint64_t key) {
  return {Unwrap(binding::WhenReady(endpoint, wake_queue.NotifierFor(key)))};
}

std::unique_ptr<Sending> StartSend(const Writer& writer, nb::handle source, nb::handle metadata,
                                   Stream stream, const std::string& joined_key) {
  const SendOptions options = {.metadata = ToMetadata(metadata), .stream = stream};
  return Blocking([&,
                   arrays = ToArrayOrArrays(source)]() -> absl::StatusOr<std::unique_ptr<Sending>> {
    const auto* const array = std::get_if<Array>(&arrays);
    auto sending =
        array != nullptr
            ? std::make_unique<Sending>(writer, *array, options)
            : std::make_unique<Sending>(writer, std::get<KeyedArrays>(arrays), options, joined_key);
    RETURN_IF_ERROR(sending->status());
    return sending;
  });
}

std::optional<StartedGet> StartGet(const Client& client, nb::handle name, nb::handle timeout,
                                   nb::handle newer_than, const WakeQueue& wake_queue, uint64_t key,
                                   bool may_connect) {
  const std::string text = ToName(name);
  const GetOptions options = ToGetOptions(timeout, newer_than);
  binding::FinishGet finish = Blocking([&] {
    return binding::StartGet(client, text, options, wake_queue.NotifierFor(key), may_connect);
  });
  if (!finish) return std::nullopt;
  return StartedGet{std::move(finish)};
}

}  // namespace

void BindSteps(nb::module_& module) {
  nb::class_<WakeQueue>(module, "WakeQueue")
      .def(nb::init<>())
      .def_prop_ro("descriptor", &WakeQueue::descriptor)
      .def("take_keys", &WakeQueue::TakeKeys);
  nb::class_<Subscription>(module, "Subscription");  // NOLINT(bugprone-unused-raii)
  nb::class_<StartedGet>(module, "StartedGet").def("finish", [](StartedGet& self) {
    return Blocking(std::exchange(self.finish, nullptr));
  });
  nb::class_<Sending>(module, "Sending")
      .def("try_lend",
           [](Sending& self) { Blocking([&] { return self.Lend(absl::ZeroDuration()); }); })
      .def_prop_ro("is_quick", &Sending::is_quick)
      .def("fill", [](Sending& self) { Blocking([&] { return self.Fill(); }); })
      .def("publish", [](Sending& self) { Unwrap(self.Publish()); });

  module.def("notify_when_ready", NotifyWhenReady);
  module.def("start_send", StartSend);
  module.def("start_get", StartGet);
  module.def("seconds_of", [](nb::handle timeout) {
    Unwrap(CheckTimeout(ToTimeout(timeout)));
    return absl::ToDoubleSeconds(ToTimeout(timeout));
  });
}

}  // namespace bufsrv::python
