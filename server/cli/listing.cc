#include "server/cli/listing.h"

#include <fstream>
#include <vector>

#include "absl/strings/str_join.h"
#include "common/util/status.h"
#include "common/wire/messages.h"

namespace bufsrv::server {
namespace {

template <typename Pids>
std::string FormatPids(const Pids& pids) {
  return pids.empty() ? "-" : absl::StrJoin(pids, ",");
}

const char* StateName(v1::Writer::State state) {
  if (state == v1::Writer::STATE_OPEN) return "open";
  return state == v1::Writer::STATE_CLOSED ? "closed" : "lost";
}

std::string CommandOf(int pid) {
  std::string command;
  std::getline(std::ifstream(absl::StrCat("/proc/", pid, "/comm")), command);
  return pid == 0 ? "(in another pid namespace)" : command;
}

}  // namespace

Json ProcessesAsJson(const Processes& processes) {
  Json json = Json::array();
  for (const auto& process : processes) {
    json.push_back({{"pid", process.pid()},
                    {"device", LocalDeviceName(process.device())},
                    {"buffers", process.buffers()},
                    {"nbytes", process.bytes()}});
  }
  return json;
}

Table ProcessesAsTable(Table::value_type header, const Processes& processes) {
  Table table = {std::move(header)};
  for (const auto& process : processes) {
    table.push_back({FormatBytes(process.bytes()), LocalDeviceName(process.device()),
                     absl::StrCat(process.buffers()), absl::StrCat(process.pid()),
                     CommandOf(process.pid())});
  }
  return table;
}

absl::Status Overview::Add(const v1::ListResponse::Entry& entry) {
  ASSIGN_OR_RETURN(const Layout layout, FromWire(entry.layout()));
  const std::string device = LocalDeviceName(entry.device());
  json.push_back({
      {"name", entry.name()},
      {"kind", entry.has_arrays() ? "bundle" : "buffer"},
      {"shape", std::vector(layout.shape().begin(), layout.shape().end())},
      {"dtype", DTypeName(layout.dtype())},
      {"device", device},
      {"nbytes", layout.nbytes()},
      {"version", entry.version()},
      {"durable", entry.durable()},
      {"readonly", entry.readonly()},
      {"evictable", entry.evictable()},
      {"resident", !entry.evicted()},
      {"holders", std::vector(entry.holders().begin(), entry.holders().end())},
  });
  if (entry.has_arrays()) json.back()["arrays"] = entry.arrays();
  buffers.push_back(
      {device, entry.has_arrays() ? "bundle" : DTypeName(layout.dtype()),
       entry.has_arrays() ? absl::StrCat(entry.arrays(), " arrays") : FormatDims(layout.shape()),
       FormatBytes(layout.nbytes()), absl::StrCat(entry.version()), YesOrNo(entry.durable()),
       YesOrNo(entry.readonly()), YesOrNo(!entry.evicted()), FormatPids(entry.holders()),
       entry.name()});
  return absl::OkStatus();
}

absl::Status Overview::Add(const v1::Channel& channel) {
  ASSIGN_OR_RETURN(const Mode mode, FromWire(channel.mode()));
  Json writers = Json::array();
  std::vector<int> writer_pids;
  for (const v1::Writer& writer : channel.writers()) {
    writers.push_back({{"pid", writer.pid()},
                       {"state", StateName(writer.state())},
                       {"slots", writer.ring().slots()},
                       {"slot_bytes", writer.slot_bytes()},
                       {"sent", writer.sent()}});
    if (writer.state() == v1::Writer::STATE_OPEN) writer_pids.push_back(writer.pid());
  }
  Json readers = Json::array();
  std::vector<int> reader_pids;
  for (const v1::Channel::Reader& reader : channel.readers()) {
    readers.push_back({{"pid", reader.pid()},
                       {"state", reader.closed() ? "closed" : "open"},
                       {"lag", reader.lag()},
                       {"held", reader.held()}});
    if (!reader.closed()) reader_pids.push_back(reader.pid());
  }
  Json slowest;
  std::string slowest_text = "-";
  if (!channel.readers().empty()) {
    const v1::Channel::Reader& reader = channel.readers(0);
    slowest = reader.pid();
    slowest_text =
        absl::StrCat(reader.pid(), " (", reader.lag(), " behind, ", reader.held(), " held)");
  }
  const std::string device = LocalDeviceName(channel.device());
  json.push_back({
      {"name", channel.name()},
      {"kind", "channel"},
      {"mode", ModeName(mode)},
      {"device", device},
      {"nbytes", channel.bytes()},
      {"depth", channel.depth()},
      {"frames", channel.frames()},
      {"writers", writers},
      {"readers", readers},
      {"slowest_reader", slowest},
  });
  channels.push_back({device, ModeName(mode), FormatBytes(channel.bytes()),
                      absl::StrCat(channel.depth()), FormatPids(writer_pids),
                      FormatPids(reader_pids), slowest_text, channel.name()});
  return absl::OkStatus();
}

std::string Overview::Text() const {
  if (channels.size() == 1) return Format(buffers);
  return (buffers.size() == 1 ? "" : Format(buffers) + "\n") + Format(channels);
}

Json DaemonAsJson(const v1::StatsResponse& stats) {
  Json devices = Json::object();
  for (const v1::StatsResponse::Device& device : stats.devices()) {
    devices[LocalDeviceName(device.device())] = {
        {"buffers", device.buffers()},
        {"clients", device.clients()},
        {"used_bytes", device.used_bytes()},
        {"retired_bytes", device.retired_bytes()},
        {"reserved_bytes", device.reserved_bytes()},
        {"limit_bytes", device.limit_bytes()},
        {"evicted_bytes", device.evicted_bytes()},
    };
  }
  return {{"version", stats.version()},
          {"pid", stats.pid()},
          {"uptime_seconds", stats.uptime_seconds()},
          {"clients", stats.clients()},
          {"names", stats.names()},
          {"references", stats.references()},
          {"senders", ProcessesAsJson(stats.largest_senders())},
          {"devices", devices}};
}

std::string DaemonAsText(const v1::StatsResponse& stats) {
  Table table = {
      {"USED", "RETIRED", "RESERVED", "LIMIT", "EVICTED", "BUFFERS", "CLIENTS", "DEVICE"}};
  for (const v1::StatsResponse::Device& device : stats.devices()) {
    table.push_back({FormatBytes(device.used_bytes()), FormatBytes(device.retired_bytes()),
                     FormatBytes(device.reserved_bytes()), FormatBytes(device.limit_bytes()),
                     FormatBytes(device.evicted_bytes()), absl::StrCat(device.buffers()),
                     absl::StrCat(device.clients()), LocalDeviceName(device.device())});
  }
  const Table senders = ProcessesAsTable({"UNOPENED", "DEVICE", "REFERENCES", "PID", "SENDER"},
                                         stats.largest_senders());
  const absl::Duration uptime = absl::Seconds(static_cast<int64_t>(stats.uptime_seconds()));
  return absl::StrCat("bufsrv ", Printable(stats.version()), ", pid ", stats.pid(), ", up ",
                      absl::FormatDuration(uptime), ": ", stats.clients(), " clients, ",
                      stats.names(), " names, ", stats.references(), " references\n\n",
                      Format(table), senders.size() > 1 ? "\n" + Format(senders) : "");
}

}  // namespace bufsrv::server
