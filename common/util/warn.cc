#include "common/util/warn.h"

#include <cstdio>

namespace bufsrv {
namespace {

void PrintWarning(const std::string& message) {
  std::fprintf(stderr, "bufsrv: %s\n", message.c_str());
}

void (*current_warner)(const std::string&) = PrintWarning;

}  // namespace

void Warn(const std::string& message) { current_warner(message); }

void SetWarner(void (*warner)(const std::string&)) { current_warner = warner; }

}  // namespace bufsrv
