// NumPy's .npy format, versions 1 to 3: a magic string, a Python dict, and one array.
#ifndef BUFSRV_COMMON_FILES_NPY_H_
#define BUFSRV_COMMON_FILES_NPY_H_

#include "common/files/header.h"

namespace bufsrv::files {

inline constexpr absl::string_view kNpyMagic = "\x93NUMPY";

// Parses the header of a file that the caller has seen to start with kNpyMagic.
absl::StatusOr<Header> ReadNpyHeader(int64_t file_bytes, ReadAt read);

// Returns the file's bytes up to the array's data, which the caller appends in C order.
absl::StatusOr<std::string> WriteNpyHeader(const Layout& layout);

}  // namespace bufsrv::files

#endif  // BUFSRV_COMMON_FILES_NPY_H_
