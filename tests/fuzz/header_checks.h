// What must hold of the parsers for any bytes. Each aborts if not, and returns whether the bytes
// were taken.
#ifndef BUFSRV_TESTS_FUZZ_HEADER_CHECKS_H_
#define BUFSRV_TESTS_FUZZ_HEADER_CHECKS_H_

#include "absl/strings/string_view.h"

namespace bufsrv::test {

bool CheckFile(absl::string_view bytes);
bool CheckIndex(absl::string_view bytes);

}  // namespace bufsrv::test

#endif  // BUFSRV_TESTS_FUZZ_HEADER_CHECKS_H_
