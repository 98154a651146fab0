// Finds the weights in a folder that transformers, diffusers or PEFT saved.
#ifndef BUFSRV_COMMON_FILES_MODEL_FOLDER_H_
#define BUFSRV_COMMON_FILES_MODEL_FOLDER_H_

#include <string>

#include "absl/status/statusor.h"

namespace bufsrv::files {

// Returns the path of the .safetensors file or sharded index of the model in `folder`, judging by
// file names alone. `folder` may be a model's folder in the Hugging Face cache. With no model or
// several, the error lists the files found, and leaves out the folder's path.
absl::StatusOr<std::string> FindModel(const std::string& folder);

}  // namespace bufsrv::files

#endif  // BUFSRV_COMMON_FILES_MODEL_FOLDER_H_
