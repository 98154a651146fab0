#include "common/files/checkpoint.h"

#include <filesystem>
#include <set>

#include "absl/strings/match.h"
#include "common/core/bundle_table.h"
#include "common/files/model_folder.h"
#include "common/files/safetensors.h"
#include "common/util/status.h"

namespace bufsrv::files {
namespace {

namespace fs = std::filesystem;

absl::Status AddShard(const std::string& path, Checkpoint& checkpoint) {
  ASSIGN_OR_RETURN(InputFile file, InputFile::Open(path));
  const auto read = [&](int64_t position, int64_t bytes) { return file.Read(position, bytes); };
  ASSIGN_OR_RETURN(Header header, ReadHeader(file.size(), read));
  checkpoint.is_bundle = header.is_bundle;
  absl::StrAppend(&checkpoint.stamp, file.stamp(), " ");
  checkpoint.shards.push_back({std::move(file), std::move(header.arrays)});

  header.metadata.merge(checkpoint.metadata);
  checkpoint.metadata = std::move(header.metadata);
  size_t bytes = 0;
  for (const auto& [key, value] : checkpoint.metadata) bytes += key.size() + value.size();
  return CheckFileMetadataBytes(bytes);
}

absl::StatusOr<std::map<std::string, std::string>> ReadIndex(const std::string& path,
                                                             Checkpoint& checkpoint) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  if (file.size() == 0) return Invalid("the file is empty");
  if (file.size() > kMaxJsonBytes) {
    return Invalid("it has ", file.size(), " bytes and the limit for an index is ", kMaxJsonBytes);
  }
  checkpoint.stamp = file.stamp() + " ";
  ASSIGN_OR_RETURN(const std::string text, file.Read(0, file.size()));
  return ReadShardIndex(text);
}

absl::Status AddShards(const std::string& index, Checkpoint& checkpoint) {
  ASSIGN_OR_RETURN(const auto homes, ReadIndex(index, checkpoint));
  std::map<std::string, std::set<std::string>> wanted;  // by shard
  for (const auto& [key, shard] : homes) wanted[shard].insert(key);
  std::set<std::string> unlisted;
  for (auto& [shard, keys] : wanted) {
    const std::string what = "its shard " + Quote(shard);
    // Shards are found from the index's path as given, without resolving it: in the Hugging Face
    // cache the index is a symbolic link into another folder.
    RETURN_IF_ERROR(Annotate(what, AddShard(fs::path(index).replace_filename(shard), checkpoint)));
    if (!checkpoint.is_bundle) return Invalid(what, " is not a .safetensors file");
    // Drop an array that the index assigns to another shard. Keep one that the index omits.
    std::vector<StoredArray> kept;
    for (StoredArray& array : checkpoint.shards.back().arrays) {
      const bool is_listed = homes.contains(array.key);
      if (!is_listed && !unlisted.insert(array.key).second) {
        return Invalid(Quote(array.key), " is in two shards, and not in the index");
      }
      if (!is_listed || keys.erase(array.key) > 0) kept.push_back(std::move(array));
    }
    checkpoint.shards.back().arrays = std::move(kept);
    if (!keys.empty()) return Invalid(what, " lacks ", Quote(*keys.begin()));
    RETURN_IF_ERROR(CheckArrayCount(homes.size() + unlisted.size()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Checkpoint> Checkpoint::Open(const std::string& path) {
  if (path.find('\0') != std::string::npos) return Invalid("the path ", Quote(path), " has a NUL");
  std::string file = path;
  if (std::error_code ignored; fs::is_directory(path, ignored)) {
    ASSIGN_OR_RETURN(file, Annotate(QuotePath(path), FindModel(path)));
  }
  Checkpoint checkpoint;
  const bool is_index = absl::EndsWithIgnoreCase(file, ".json");
  RETURN_IF_ERROR(Annotate(QuotePath(file),
                           is_index ? AddShards(file, checkpoint) : AddShard(file, checkpoint)));
  return checkpoint;
}

}  // namespace bufsrv::files
