#include "server/admin.h"

#include <array>
#include <iostream>
#include <nlohmann/json.hpp>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "bufsrv/v1/bufsrv.grpc.pb.h"
#include "common/rpc.h"
#include "common/session_socket.h"
#include "common/status.h"
#include "common/wire.h"
#include "server/runtime_folder.h"

namespace bufsrv::server {
namespace {

constexpr absl::Duration kPatience = absl::Seconds(30);

// The session socket's errors say what is wrong; gRPC's would not.
absl::StatusOr<std::unique_ptr<v1::BufferService::Stub>> Dial(const Address& address,
                                                              grpc::ClientContext& context) {
  RETURN_IF_ERROR(SessionSocket::Connect(address).status());
  context.set_deadline(absl::ToChronoTime(absl::Now() + kPatience));
  return v1::BufferService::NewStub(OpenChannel(address));
}

struct Row {
  const v1::ListResponse::Entry& entry;
  Layout layout;
  std::string device;
};

void PrintJson(const std::vector<Row>& rows) {
  nlohmann::ordered_json list = nlohmann::ordered_json::array();
  for (const auto& [entry, layout, device] : rows) {
    list.push_back({
        {"name", entry.name()},
        {"shape", std::vector(layout.shape().begin(), layout.shape().end())},
        {"dtype", DTypeName(layout.dtype())},
        {"device", device},
        {"nbytes", layout.nbytes()},
        {"version", entry.version()},
        {"holders", std::vector(entry.holders().begin(), entry.holders().end())},
    });
  }
  std::cout << list.dump(2, ' ', /*ensure_ascii=*/true) << "\n";
}

// The name goes last, since its width on a terminal cannot be known.
void PrintTable(const std::vector<Row>& rows) {
  constexpr size_t kColumns = 7;
  std::vector<std::array<std::string, kColumns>> lines = {
      {"DEVICE", "DTYPE", "SHAPE", "SIZE", "VERSION", "HOLDERS", "NAME"}};
  for (const auto& [entry, layout, device] : rows) {
    lines.push_back({device, DTypeName(layout.dtype()), FormatDims(layout.shape()),
                     FormatBytes(layout.nbytes()), absl::StrCat(entry.version()),
                     entry.holders().empty() ? "-" : absl::StrJoin(entry.holders(), ","),
                     Printable(entry.name())});
  }
  std::array<size_t, kColumns - 1> widths = {};
  for (const auto& line : lines) {
    for (size_t i = 0; i < widths.size(); ++i) widths[i] = std::max(widths[i], line[i].size());
  }
  for (const auto& line : lines) {
    for (size_t i = 0; i < widths.size(); ++i) {
      std::cout << absl::StrFormat("%-*s  ", widths[i], line[i]);
    }
    std::cout << line.back() << "\n";
  }
}

}  // namespace

absl::Status StopDaemon(const Address& address) {
  grpc::ClientContext context;
  ASSIGN_OR_RETURN(const auto stub, Dial(address, context));
  v1::StopResponse response;
  // The daemon may be gone before it has answered.
  absl::Status status = FromGrpc(stub->Stop(&context, {}, &response));
  if (!status.ok() && !absl::IsUnavailable(status)) return status;
  if (AwaitUnclaimed(address, kPatience)) return absl::OkStatus();
  return absl::DeadlineExceededError("the daemon is still running after " +
                                     absl::FormatDuration(kPatience));
}

absl::Status PrintNames(const Address& address, const std::string& prefix, bool json) {
  if (!IsUtf8(prefix)) return Invalid("the prefix ", Quote(prefix), " is not UTF-8");
  grpc::ClientContext context;
  ASSIGN_OR_RETURN(const auto stub, Dial(address, context));
  v1::ListRequest request;
  request.set_prefix(prefix);
  const auto reader = stub->List(&context, request);
  v1::ListResponse all;
  for (v1::ListResponse page; reader->Read(&page);) all.MergeFrom(page);
  RETURN_IF_ERROR(FromGrpc(reader->Finish()));

  std::vector<Row> rows;
  for (const v1::ListResponse::Entry& entry : all.entries()) {
    ASSIGN_OR_RETURN(Layout layout, FromWire(entry.layout()));
    rows.push_back({entry, std::move(layout), LocalDeviceName(entry.device())});
  }
  json ? PrintJson(rows) : PrintTable(rows);
  return std::cout.flush() ? absl::OkStatus() : Unavailable("cannot write to standard output");
}

}  // namespace bufsrv::server
