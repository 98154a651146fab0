// What the commands print with.
#ifndef BUFSRV_SERVER_CLI_OUTPUT_H_
#define BUFSRV_SERVER_CLI_OUTPUT_H_

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace bufsrv::server {

using Json = nlohmann::ordered_json;
// A header, and rows. Users' text goes in the last column, since its width on a terminal cannot be
// known.
using Table = std::vector<std::vector<std::string>>;

std::string Format(const Table& table);
// In ASCII, with a newline.
std::string Format(const Json& json, bool on_one_line = false);

absl::Status Print(const std::string& text);

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_CLI_OUTPUT_H_
