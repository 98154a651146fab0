// A libFuzzer target; see scripts/fuzz. A file's first bytes choose between the two header parsers.
#include <cstdint>

#include "tests/fuzz/header_checks.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const absl::string_view bytes(reinterpret_cast<const char*>(data), size);
  bufsrv::test::CheckFile(bytes);
  bufsrv::test::CheckIndex(bytes);
  return 0;
}
