// The calls in steps, for asyncio and for get_or_put.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "client/cpp/binding_steps.h"
#include "client/python/src/boundary.h"
#include "client/python/src/doorbell.h"

namespace bufsrv::python {
namespace {

using binding::SendSteps;
using nb::literals::operator""_a;

// A watch or a claim, which lasts until this is closed or dropped.
struct Token {
  std::shared_ptr<void> kept;
};

struct StartedGet {
  binding::FinishGet finish;
};

Token WatchWriter(const Writer& writer, const Doorbell& doorbell, uint64_t key) {
  return {Unwrap(binding::WhenReady(writer, doorbell.For(key)))};
}

Token WatchReader(const Reader& reader, Doorbell& doorbell, uint64_t key) {
  const auto listen = std::bind_front(&Doorbell::Listen, &doorbell, key);
  return {Unwrap(binding::WhenReady(reader, doorbell.For(key), listen))};
}

std::unique_ptr<SendSteps> StartSend(const Writer& writer, nb::handle source, nb::handle metadata,
                                     Stream stream, const std::string& joined_key) {
  const SendOptions options = {.metadata = ToMetadata(metadata), .stream = stream};
  if (nb::isinstance<nb::list>(source)) {
    return Blocking([&, arrays = ToKeyedArrays(source)] {
      return binding::StartSend(writer, arrays, options, joined_key);
    });
  }
  return Blocking(
      [&, array = ToArray(source)] { return binding::StartSend(writer, array, options); });
}

std::optional<StartedGet> StartGet(const Client& client, nb::handle name, nb::handle timeout,
                                   nb::handle newer_than, const Doorbell& doorbell, uint64_t key,
                                   bool may_connect) {
  const std::string text = ToName(name);
  const GetOptions options = ToGetOptions(timeout, newer_than);
  binding::FinishGet finish = Blocking(
      [&] { return binding::StartGet(client, text, options, doorbell.For(key), may_connect); });
  if (!finish) return std::nullopt;
  return StartedGet{std::move(finish)};
}

std::variant<Buffer, Bundle, Token> GetOrClaim(const Client& client, nb::handle name, bool readonly,
                                               nb::handle timeout) {
  binding::StoredOrClaim found = Blocking([&, text = ToName(name), limit = ToTimeout(timeout)] {
    return binding::GetOrClaim(client, text, readonly, limit);
  });
  auto* const stored = std::get_if<Stored>(&found);
  if (stored == nullptr) return Token{std::get<std::shared_ptr<void>>(std::move(found))};
  if (auto* const buffer = std::get_if<Buffer>(stored)) return std::move(*buffer);
  return std::get<Bundle>(std::move(*stored));
}

}  // namespace

void BindSteps(nb::module_& module) {
  nb::class_<Doorbell>(module, "Doorbell")
      .def(nb::init<>())
      .def_prop_ro("descriptor", &Doorbell::descriptor)
      .def("take", &Doorbell::Take);
  nb::class_<Token>(module, "Token").def("close", [](Token& self) { self.kept.reset(); });
  nb::class_<StartedGet>(module, "StartedGet").def("finish", [](StartedGet& self) {
    return Blocking(std::exchange(self.finish, nullptr));
  });
  nb::class_<SendSteps>(module, "SendSteps")
      .def(
          "lend",
          [](SendSteps& self, nb::handle timeout) {
            Blocking([&, limit = ToTimeout(timeout)] { return self.Lend(limit); });
          },
          "timeout"_a.none())
      .def_prop_ro("is_quick", &SendSteps::is_quick)
      .def("fill", [](SendSteps& self) { Blocking([&] { return self.Fill(); }); })
      .def("publish", [](SendSteps& self) { Unwrap(self.Publish()); });

  module.def("notify_when_ready", WatchWriter);
  module.def("notify_when_ready", WatchReader);
  module.def("start_send", StartSend, "writer"_a, "source"_a, "metadata"_a.none(),
             "stream"_a.none(), "joined_key"_a);
  module.def("start_get", StartGet, "client"_a, "name"_a.none(), "timeout"_a.none(),
             "newer_than"_a.none(), "doorbell"_a, "key"_a, "may_connect"_a);
  module.def("get_or_claim", GetOrClaim, "client"_a, "name"_a.none(), "readonly"_a,
             "timeout"_a.none());
  module.def(
      "seconds_of",
      [](nb::handle timeout) {
        const absl::Duration limit = ToTimeout(timeout);
        Unwrap(binding::CheckTimeout(limit));
        return absl::ToDoubleSeconds(limit);
      },
      "timeout"_a.none());
}

}  // namespace bufsrv::python
