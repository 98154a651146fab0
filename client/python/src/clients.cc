// Client.

#include "bufsrv/client.h"
#include "client/python/src/boundary.h"

namespace bufsrv::python {
namespace {

using nb::literals::operator""_a;

Client Connect(const nb::bytes& address, const nb::bytes& program) {
  const ConnectOptions options = {{address.c_str(), address.size()}, program.c_str()};
  return Blocking([&] { return Client::Connect(options); });
}

// Without a dtype, `shape` has the fields of a bundle.
Stored Allocate(const Client& client, nb::handle shape, nb::handle dtype, nb::handle device,
                nb::handle timeout, const Traits& traits, bool zero) {
  const auto options =
      With<AllocateOptions>(traits, {UnlessNone(device, ToDevice), ToTimeout(timeout)});
  if (dtype.is_none()) {
    return Blocking([&, fields = ToFields(shape)] {
      return zero ? client.Zeros(fields, options) : client.Empty(fields, options);
    });
  }
  return Blocking([&, sizes = ToDims(shape, "a size"), type = ToDType(dtype)] {
    return zero ? client.Zeros(sizes, type, options) : client.Empty(sizes, type, options);
  });
}

PutOptions ToPutOptions(nb::handle dtype, nb::handle device, nb::handle metadata, Stream stream,
                        const Traits& traits) {
  return With<PutOptions>(traits, {std::nullopt, UnlessNone(dtype, ToDType),
                                   UnlessNone(device, ToDevice), ToMetadata(metadata), stream});
}

Stored Put(const Client& client, nb::handle source, nb::handle name, nb::handle dtype,
           nb::handle device, nb::handle metadata, Stream stream, nb::handle timeout,
           const Traits& traits) {
  PutOptions options = ToPutOptions(dtype, device, metadata, stream, traits);
  options.name = UnlessNone(name, ToName);
  options.timeout = ToTimeout(timeout);
  const auto put = [&](const auto& arrays) -> Stored {
    return Blocking([&] { return client.Put(arrays, options); });
  };
  return std::visit(put, ToArrayOrArrays(source));
}

// `make` returns what Put() takes as its source.
Stored GetOrPut(const Client& client, nb::handle name, nb::handle make, nb::handle timeout,
                nb::handle dtype, nb::handle device, nb::handle metadata, Stream stream,
                const Traits& traits) {
  const PutOptions options = ToPutOptions(dtype, device, metadata, stream, traits);
  nb::object source;  // owns the arrays' memory
  CallWithCallback call;
  const auto call_make = [&] {
    absl::StatusOr<Arrays> made = absl::CancelledError("make() has not returned");
    call.CallBack([&] {
      source = make();
      made = ToArrayOrArrays(source);
    });
    return made;
  };
  return call.Run([&, text = ToName(name), limit = ToTimeout(timeout)] {
    return client.GetOrPut(text, call_make, options, limit);
  });
}

Stored Load(const Client& client, const nb::bytes& path, nb::handle name, nb::handle dtype,
            nb::handle device, const Traits& traits) {
  const auto options =
      With<LoadOptions>(traits, {UnlessNone(dtype, ToDType), UnlessNone(device, ToDevice)});
  return Blocking([&, file = std::string(path.c_str(), path.size()), text = ToName(name)] {
    return client.Load(file, text, options);
  });
}

Stored Get(const Client& client, nb::handle name, nb::handle timeout, nb::handle newer_than) {
  const std::string text = ToName(name);
  const GetOptions options = ToGetOptions(timeout, newer_than);
  return Blocking([&] { return client.GetEither(text, options); });
}

Stored Follow(const Client& client, nb::handle name, nb::handle timeout) {
  return Blocking(
      [&, text = ToName(name), limit = ToTimeout(timeout)] { return client.Follow(text, limit); });
}

Buffer Convert(const Client& client, const nb::typed<nb::list, nb::object>& sources, bool stack,
               nb::handle dtype, nb::handle device, nb::handle name, nb::handle how, Stream stream,
               const Traits& traits) {
  std::vector<Source> inputs;
  inputs.reserve(sources.size());
  for (const nb::handle source : sources) inputs.push_back(ToSource(source));
  const auto options =
      With<ConvertOptions>(traits, {UnlessNone(dtype, ToDType), UnlessNone(device, ToDevice),
                                    UnlessNone(name, ToName), ToConversion(how), stream});
  return Blocking([&] {
    return stack ? client.Stack(inputs, options) : client.Convert(inputs.front(), options);
  });
}

void CopyInDaemon(const Client& client, nb::handle src, nb::handle dst, nb::handle how,
                  Stream stream) {
  const Source from = ToSource(src);
  const Source to = ToSource(dst);
  const Conversion conversion = ToConversion(how);
  Blocking([&] { return client.Copy(from, to, conversion, stream); });
}

// Both set `endpoint._handle`. A result would be dropped if a signal's handler raised as the call
// returns.
void OpenWriter(const Client& client, nb::handle endpoint, nb::handle name, nb::handle slot_bytes,
                nb::handle slots, nb::handle mode, nb::handle device, std::optional<bool> reset) {
  const std::string text = ToName(name);
  const int64_t bytes = ToInteger(slot_bytes, "slot_bytes");
  const WriterOptions options = {ToInteger(slots, "slots"),
                                 ToChoice<Mode>(mode, "mode", {"broadcast", "queue", "latest"}),
                                 UnlessNone(device, ToDevice), reset};
  endpoint.attr("_handle") = Blocking([&] { return client.OpenWriter(text, bytes, options); });
}

void OpenReader(const Client& client, nb::handle endpoint, nb::handle name, nb::handle timeout,
                nb::handle writers) {
  const std::string text = ToName(name);
  const auto to_count = [](nb::handle count) { return ToInteger(count, "writers"); };
  const ReaderOptions options = {ToTimeout(timeout), UnlessNone(writers, to_count)};
  endpoint.attr("_handle") = Blocking([&] { return client.OpenReader(text, options); });
}

IntTuple ToPids(const std::vector<int>& pids) { return ToTuple(Dims(pids.begin(), pids.end())); }

// The next four give the fields of Python dataclasses, in order.
using ProcessFields = std::optional<std::tuple<int, uint32_t, std::string, std::string>>;
ProcessFields FieldsOf(const std::optional<ProcessInfo>& process) {
  if (!process) return std::nullopt;
  return std::tuple(process->pid, process->uid, process->program, process->command);
}

auto List(const Client& client, nb::handle prefix) {
  const std::string text = ToText(prefix, "a prefix");
  std::vector<
      std::tuple<std::string, IntTuple, const char*, std::string, int64_t, uint64_t, IntTuple, bool,
                 std::optional<size_t>, bool, bool, bool, double, ProcessFields>>
      rows;
  for (const Listing& item : Blocking([&] { return client.List(text); })) {
    rows.emplace_back(item.name, ToTuple(item.layout.shape()), DTypeName(item.layout.dtype()),
                      item.device, item.layout.nbytes(), item.version, ToPids(item.holders),
                      item.durable, item.arrays, item.readonly, item.evictable, item.resident,
                      absl::ToDoubleSeconds(item.age), FieldsOf(item.maker));
  }
  return rows;
}

auto ListChannels(const Client& client, nb::handle prefix) {
  const std::string text = ToText(prefix, "a prefix");
  std::vector<std::tuple<std::string, std::string, std::string, int64_t, int64_t, uint64_t,
                         IntTuple, IntTuple, double, ProcessFields>>
      rows;
  for (const ChannelListing& item : Blocking([&] { return client.ListChannels(text); })) {
    rows.emplace_back(item.name, ModeName(item.mode), item.device, item.nbytes, item.depth,
                      item.frames, ToPids(item.writers), ToPids(item.readers),
                      absl::ToDoubleSeconds(item.age), FieldsOf(item.maker));
  }
  return rows;
}

auto GetStats(const Client& client) {
  const auto fields = [](const Usage& usage) {
    return std::tuple(usage.buffers, usage.clients, usage.used_bytes, usage.retired_bytes,
                      usage.reserved_bytes);
  };
  const Stats stats = Blocking([&] { return client.GetStats(); });
  std::map<std::string, decltype(fields({}))> devices;
  for (const auto& [name, usage] : stats.devices) devices[name] = fields(usage);
  return std::tuple(fields(stats.total), devices);
}

}  // namespace

void BindClients(nb::module_& module) {
  nb::class_<Client>(module, "Client")
      .def_static("connect", Connect)
      .def_prop_ro("address", [](const Client& self) { return nb::bytes(self.address().c_str()); })
      .def("allocate", Allocate, "shape"_a, "dtype"_a, "device"_a, "timeout"_a, "traits"_a,
           "zero"_a)
      .def("put", Put)
      .def("get_or_put", GetOrPut)
      .def("load", Load)
      .def("get", Get)
      .def("delete",
           [](const Client& self, nb::handle name) {
             Blocking([&, text = ToName(name)] { return self.Delete(text); });
           })
      .def("follow", Follow)
      .def("evict",
           [](const Client& self, nb::handle name) {
             Blocking([&, text = ToName(name)] { return self.Evict(text); });
           })
      .def("names", List)
      .def("channels", ListChannels)
      .def("stats", GetStats)
      .def("convert", Convert)
      .def("copy", CopyInDaemon)
      .def("writer", OpenWriter)
      .def("reader", OpenReader)
      .def("close", [](const Client& self) {
        Blocking([&] {
          self.Close();
          return absl::OkStatus();
        });
      });
}

}  // namespace bufsrv::python
