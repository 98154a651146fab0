#include "common/files/header.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "common/files/npy.h"
#include "common/files/safetensors.h"
#include "common/util/status.h"

namespace bufsrv::files {
namespace {

// Formats that users mistake for a checkpoint, by their first bytes.
constexpr std::pair<absl::string_view, absl::string_view> kLookalikes[] = {
    {"version https://git-lfs", "a Git LFS pointer and not the data; run `git lfs pull`"},
    {"PK\x03\x04",
     "a zip archive, such as a PyTorch .pt or .bin file or a NumPy .npz; open it with that library "
     "and put the dict, or save it as .safetensors"},
    {"\x80", "a pickle, such as an old PyTorch .pt file; open it with PyTorch and put the dict"},
    {"GGUF", "a GGUF file; only .safetensors and .npy are read"},
    {"<!DOC", "a web page; download the file itself"},
    {"<!doc", "a web page; download the file itself"},
    {"<html", "a web page; download the file itself"},
};

}  // namespace

absl::StatusOr<Header> ReadHeader(int64_t file_bytes, ReadAt read) {
  if (file_bytes == 0) return Invalid("the file is empty");
  ASSIGN_OR_RETURN(const std::string start, read(0, std::min<int64_t>(file_bytes, 32)));
  if (absl::StartsWith(start, kNpyMagic)) return ReadNpyHeader(file_bytes, read);
  // A .safetensors header's length may look like any magic number, but its high bytes are 0.
  const bool has_length = start.size() >= 8 && FromLittleEndian(start.substr(4, 4)) == 0;
  if (!has_length) {
    for (const auto& [magic, what] : kLookalikes) {
      if (absl::StartsWith(start, magic)) return Invalid("it is ", what);
    }
    if (start.size() > 8 && start[8] != '{') {
      return Invalid("it is neither a .safetensors nor a .npy file: it starts with ", Quote(start));
    }
  }
  return ReadSafetensorsHeader(file_bytes, read);
}

uint64_t FromLittleEndian(absl::string_view bytes) {
  uint64_t number = 0;
  for (size_t index = bytes.size(); index-- > 0;) {
    number = number << 8 | static_cast<uint8_t>(bytes[index]);
  }
  return number;
}

std::string ToLittleEndian(uint64_t number, size_t bytes) {
  std::string spelled;
  for (; spelled.size() < bytes; number >>= 8) spelled.push_back(static_cast<char>(number & 0xFF));
  return spelled;
}

absl::Status Truncated(uint64_t needed, int64_t file_bytes) {
  return Invalid("the file is truncated: it needs ", needed, " bytes and has ", file_bytes,
                 "; download or write it again");
}

}  // namespace bufsrv::files
