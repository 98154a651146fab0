#ifndef BUFSRV_COMMON_FILES_CHECKPOINT_H_
#define BUFSRV_COMMON_FILES_CHECKPOINT_H_

#include <string>
#include <vector>

#include "common/files/header.h"
#include "common/files/input_file.h"

namespace bufsrv::files {

// The files behind a path that a user gives to load: open, and with their headers checked.
struct Checkpoint {
  struct Shard {
    InputFile file;
    std::vector<StoredArray> arrays;
  };

  // `path` is a .safetensors or .npy file, a sharded index, or a model's folder. A failure names
  // the file.
  static absl::StatusOr<Checkpoint> Open(const std::string& path);

  std::vector<Shard> shards;
  bool is_bundle = true;   // otherwise there is one array
  Metadata metadata = {};  // of all the files; for a key that several have, the last one's
  std::string stamp = {};  // equal for two Checkpoints of the same unchanged files
};

}  // namespace bufsrv::files

#endif  // BUFSRV_COMMON_FILES_CHECKPOINT_H_
