#include "tests/fuzz/header_checks.h"

#include <cstdlib>
#include <iostream>

#include "common/files/npy.h"
#include "common/files/safetensors.h"

namespace bufsrv::test {
namespace {

void Require(bool condition, const char* what) {
  if (condition) return;
  std::cerr << "broken: " << what << "\n";
  std::abort();
}

absl::StatusOr<files::Header> Parse(absl::string_view bytes, int64_t file_bytes) {
  return files::ReadHeader(file_bytes, [&](int64_t position, int64_t count) {
    Require(position >= 0 && count >= 0 && position + count <= file_bytes, "a read is in the file");
    std::string text(bytes.substr(position, count));
    text.resize(count);
    return text;
  });
}

template <typename T>
bool IsTaken(const absl::StatusOr<T>& result) {
  const absl::string_view message = result.status().message();
  Require(result.ok() || absl::IsInvalidArgument(result.status()), "a refusal's code");
  Require(Printable(message) == message && message.size() < 4096,
          "a message is fit for a terminal");
  return result.ok();
}

void CheckRoundTrip(files::Header header) {
  const auto start = header.is_bundle ? files::WriteSafetensorsHeader(header)
                                      : files::WriteNpyHeader(header.arrays.front().layout);
  Require(start.ok(), "what is read can be written");
  int64_t file_bytes = std::ssize(*start);
  for (const files::StoredArray& array : header.arrays) file_bytes += array.layout.nbytes();
  const auto again = Parse(*start, file_bytes);
  Require(again.ok() && again->arrays.size() == header.arrays.size() &&
              again->metadata == header.metadata,
          "what is written can be read");
  for (size_t index = 0; index < header.arrays.size(); ++index) {
    const files::StoredArray& array = again->arrays[index];
    Require(array.key == header.arrays[index].key && array.layout == header.arrays[index].layout,
            "an array comes back the same");
    Require(array.position % ItemSize(array.layout.dtype()) == 0, "a written array is aligned");
  }
}

}  // namespace

bool CheckFile(absl::string_view bytes) {
  const absl::StatusOr<files::Header> header = Parse(bytes, std::ssize(bytes));
  if (!IsTaken(header)) return false;
  int64_t total = 0;
  for (const files::StoredArray& array : header->arrays) {
    total += array.layout.nbytes();
    Require(array.position > 0 && array.position + array.layout.nbytes() <= std::ssize(bytes) &&
                total < std::ssize(bytes),
            "the arrays lie in the file");
  }
  CheckRoundTrip(*header);
  return true;
}

bool CheckIndex(absl::string_view bytes) {
  const auto shards = files::ReadShardIndex(std::string(bytes));
  if (!IsTaken(shards)) return false;
  for (const auto& [key, shard] : *shards) {
    Require(!shard.starts_with('/') && !shard.starts_with("../") && shard.find('\0') > shard.size(),
            "a shard is in the index's folder");
  }
  return true;
}

}  // namespace bufsrv::test
