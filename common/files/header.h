// What a .safetensors or .npy file holds, and where. The parsers take any bytes, and touch no file.
#ifndef BUFSRV_COMMON_FILES_HEADER_H_
#define BUFSRV_COMMON_FILES_HEADER_H_

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "bufsrv/layout.h"
#include "common/util/text.h"

namespace bufsrv::files {

struct StoredArray {
  std::string key;  // empty in a .npy file
  Layout layout;    // in C order, from 0
  int64_t position;
  bool fortran = false;  // stored in Fortran order
  bool big_endian = false;
};

struct Header {
  std::vector<StoredArray> arrays;  // each lies within the file
  Metadata metadata = {};           // of any size
  bool is_bundle = true;
};

// Returns `bytes` bytes of the file from `position`. The parsers never ask for any past its end.
using ReadAt = absl::FunctionRef<absl::StatusOr<std::string>(int64_t position, int64_t bytes)>;

// Parses the header of a .npy or .safetensors file, and tells which it is by the first bytes. A
// failure names the cause, and not the file.
absl::StatusOr<Header> ReadHeader(int64_t file_bytes, ReadAt read);

// Convert between an unsigned number and up to 8 bytes, the lowest byte first.
uint64_t FromLittleEndian(absl::string_view bytes);
std::string ToLittleEndian(uint64_t number, size_t bytes);

// The failure for a file that has `file_bytes` where its header calls for `needed`.
absl::Status Truncated(uint64_t needed, int64_t file_bytes);

}  // namespace bufsrv::files

#endif  // BUFSRV_COMMON_FILES_HEADER_H_
