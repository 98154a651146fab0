// Finds the weights in a folder that transformers, diffusers or PEFT saved.
#ifndef BUFSRV_COMMON_FILES_MODEL_FOLDER_H_
#define BUFSRV_COMMON_FILES_MODEL_FOLDER_H_

#include <string>

#include "absl/status/statusor.h"

namespace bufsrv::files {

// Returns the path of the .safetensors file or the sharded index that stands for `folder`, which
// may be a model's folder in the Hugging Face cache. It goes by the files' names alone. If there is
// no model, or more than one, the failure names what there is, and not the folder.
absl::StatusOr<std::string> FindModel(const std::string& folder);

}  // namespace bufsrv::files

#endif  // BUFSRV_COMMON_FILES_MODEL_FOLDER_H_
