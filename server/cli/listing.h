// How the commands show names, channels and the daemon.
#ifndef BUFSRV_SERVER_CLI_LISTING_H_
#define BUFSRV_SERVER_CLI_LISTING_H_

#include <string>

#include "bufsrv/v1/bufsrv.pb.h"
#include "server/cli/output.h"

namespace bufsrv::server {

// Collects names and channels, both as JSON and as tables of text.
struct Overview {
  absl::Status Add(const v1::ListResponse::Entry& entry);
  absl::Status Add(const v1::Channel& channel);
  std::string Text() const;

  Json json = Json::array();
  Table buffers = {{"DEVICE", "DTYPE", "SHAPE", "SIZE", "VERSION", "DURABLE", "READONLY",
                    "RESIDENT", "HOLDERS", "NAME"}};
  Table channels = {
      {"DEVICE", "MODE", "SIZE", "DEPTH", "WRITERS", "READERS", "SLOWEST", "CHANNEL"}};
};

inline const char* YesOrNo(bool yes) { return yes ? "yes" : "no"; }

using Processes = google::protobuf::RepeatedPtrField<v1::StatsResponse::Process>;
Json ProcessesAsJson(const Processes& processes);
// `header` names the columns: the bytes, the device, the count, the pid and the command.
Table ProcessesAsTable(Table::value_type header, const Processes& processes);

Json DaemonAsJson(const v1::StatsResponse& stats);
std::string DaemonAsText(const v1::StatsResponse& stats);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_CLI_LISTING_H_
