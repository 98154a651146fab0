#include "server/cli/output.h"

#include <cerrno>
#include <iostream>

#include "absl/strings/str_format.h"
#include "common/util/status.h"
#include "common/util/text.h"

namespace bufsrv::server {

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

std::string Format(const Json& json, bool on_one_line) {
  return json.dump(on_one_line ? -1 : 2, ' ', /*ensure_ascii=*/true,
                   Json::error_handler_t::replace) +
         "\n";
}

absl::Status Print(const std::string& text) {
  return (std::cout << text).flush() ? absl::OkStatus()
                                     : SystemError(errno, "cannot write to standard output");
}

}  // namespace bufsrv::server
