#include "server/listing.h"

#include <nlohmann/json.hpp>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/status.h"
#include "common/wire.h"

namespace bufsrv::server {
namespace {

using Json = nlohmann::ordered_json;
using Table = std::vector<std::vector<std::string>>;

// The name goes last, since its width on a terminal cannot be known.
std::string Format(const Table& table) {
  std::vector<size_t> widths(table.front().size() - 1);
  for (const auto& line : table) {
    for (size_t i = 0; i < widths.size(); ++i) widths[i] = std::max(widths[i], line[i].size());
  }
  std::string text;
  for (const auto& line : table) {
    for (size_t i = 0; i < widths.size(); ++i) {
      absl::StrAppendFormat(&text, "%-*s  ", widths[i], line[i]);
    }
    absl::StrAppend(&text, Printable(line.back()), "\n");
  }
  return text;
}

template <typename Pids>
std::string FormatPids(const Pids& pids) {
  return pids.empty() ? "-" : absl::StrJoin(pids, ",");
}

absl::Status Add(const v1::ListResponse::Entry& entry, Json& list, Table& table) {
  ASSIGN_OR_RETURN(const Layout layout, FromWire(entry.layout()));
  const std::string device = LocalDeviceName(entry.device());
  list.push_back({
      {"name", entry.name()},
      {"kind", entry.has_arrays() ? "bundle" : "buffer"},
      {"shape", std::vector(layout.shape().begin(), layout.shape().end())},
      {"dtype", DTypeName(layout.dtype())},
      {"device", device},
      {"nbytes", layout.nbytes()},
      {"version", entry.version()},
      {"durable", entry.durable()},
      {"holders", std::vector(entry.holders().begin(), entry.holders().end())},
  });
  if (entry.has_arrays()) list.back()["arrays"] = entry.arrays();
  table.push_back(
      {device, entry.has_arrays() ? "bundle" : DTypeName(layout.dtype()),
       entry.has_arrays() ? absl::StrCat(entry.arrays(), " arrays") : FormatDims(layout.shape()),
       FormatBytes(layout.nbytes()), absl::StrCat(entry.version()), entry.durable() ? "yes" : "no",
       FormatPids(entry.holders()), entry.name()});
  return absl::OkStatus();
}

const char* StateName(v1::Writer::State state) {
  if (state == v1::Writer::STATE_OPEN) return "open";
  return state == v1::Writer::STATE_CLOSED ? "closed" : "lost";
}

absl::Status Add(const v1::Channel& channel, Json& list, Table& table) {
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
  list.push_back({
      {"name", channel.name()},
      {"kind", "channel"},
      {"mode", ModeName(mode)},
      {"device", device},
      {"nbytes", channel.bytes()},
      {"depth", channel.depth()},
      {"writers", writers},
      {"readers", readers},
      {"slowest_reader", slowest},
  });
  table.push_back({device, ModeName(mode), FormatBytes(channel.bytes()),
                   absl::StrCat(channel.depth()), FormatPids(writer_pids), FormatPids(reader_pids),
                   slowest_text, channel.name()});
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> FormatListing(std::span<const v1::ListResponse> pages,
                                          std::span<const v1::Channel> channels, bool json) {
  Json list = Json::array();
  Table buffers = {{"DEVICE", "DTYPE", "SHAPE", "SIZE", "VERSION", "DURABLE", "HOLDERS", "NAME"}};
  Table streams = {{"DEVICE", "MODE", "SIZE", "DEPTH", "WRITERS", "READERS", "SLOWEST", "CHANNEL"}};
  for (const v1::ListResponse& page : pages) {
    for (const auto& entry : page.entries()) RETURN_IF_ERROR(Add(entry, list, buffers));
  }
  for (const v1::Channel& channel : channels) RETURN_IF_ERROR(Add(channel, list, streams));
  if (json) return list.dump(2, ' ', /*ensure_ascii=*/true) + "\n";
  if (channels.empty()) return Format(buffers);
  return (pages.empty() ? "" : Format(buffers) + "\n") + Format(streams);
}

}  // namespace bufsrv::server
