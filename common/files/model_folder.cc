#include "common/files/model_folder.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/util/status.h"
#include "common/util/text.h"

namespace bufsrv::files {
namespace {

namespace fs = std::filesystem;

using FileNames = std::set<std::string>;

// A file that is a model, or is part of one.
struct ModelFile {
  enum class Kind : uint8_t { kIndex, kWhole, kShard };

  std::string name;
  Kind kind;
  std::string stem = {};     // "model" in "model.fp16-00001-of-00002.safetensors"
  std::string variant = {};  // "fp16" there. Only the libraries' stems have variants.
};

bool IsLibraryStem(absl::string_view stem) {
  return stem == "model" || stem == "diffusion_pytorch_model" || stem == "adapter_model";
}

// Whether PEFT or diffusers gives an adapter's file that name.
bool IsAdapter(absl::string_view name) {
  return absl::StartsWith(name, "adapter_model") || absl::StartsWith(name, "pytorch_lora_weights");
}

// The Hugging Face cache keeps a model's files in snapshots/REVISION, and names that in refs/main.
fs::path Snapshot(const fs::path& folder) {
  std::error_code ignored;
  std::string revision;
  if (fs::is_regular_file(folder / "refs/main", ignored)) {
    std::ifstream refs(folder / "refs/main");
    refs.width(256);
    refs >> revision;
  }
  const fs::path snapshot = folder / "snapshots" / revision;
  return !revision.empty() && fs::is_directory(snapshot, ignored) ? snapshot : folder;
}

// Leaves out hidden files, such as the "._" files of macOS.
absl::StatusOr<FileNames> ListFolder(const fs::path& folder) {
  FileNames names;
  std::error_code error;
  for (fs::directory_iterator next(folder, error); !error && next != fs::directory_iterator();
       next.increment(error)) {
    std::string name = next->path().filename();
    if (!name.starts_with('.')) names.insert(std::move(name));
  }
  if (error) return SystemError(error.value(), "listing it");
  return names;
}

// Takes "-00001-of-00002" out of a name, and returns whether it had such a part.
bool RemoveShardNumbers(std::string& name) {
  const size_t middle = name.find("-of-0");
  if (middle == std::string::npos) return false;
  const size_t end = name.find('.', middle);
  size_t begin = middle;
  while (begin > 0 && absl::ascii_isdigit(name[begin - 1])) --begin;
  if (begin > 0 && name[begin - 1] == '-') --begin;
  name.erase(begin, end - begin);
  return true;
}

// The libraries have put the variant in several places: "model.safetensors.index.fp16.json",
// "model.safetensors.fp16.index.json", "model-00001-of-00002.fp16.safetensors".
std::optional<ModelFile> ParseFileName(const std::string& name) {
  const std::string lower = absl::AsciiStrToLower(name);
  const bool is_index = lower.ends_with(".json") && absl::StrContains(lower, ".safetensors.") &&
                        absl::StrContains(lower, ".index.");
  if (!is_index && !lower.ends_with(".safetensors")) return std::nullopt;
  ModelFile file = {name, is_index ? ModelFile::Kind::kIndex : ModelFile::Kind::kWhole};
  std::string bare = name.substr(0, name.rfind('.'));
  if (!is_index && RemoveShardNumbers(bare)) file.kind = ModelFile::Kind::kShard;
  std::vector<std::string> words = absl::StrSplit(bare, '.');
  const auto is_suffix = [](const std::string& word) {
    return absl::EqualsIgnoreCase(word, "safetensors") || absl::EqualsIgnoreCase(word, "index");
  };
  words.erase(std::remove_if(words.begin() + 1, words.end(), is_suffix), words.end());
  const auto variant = IsLibraryStem(words.front()) ? words.begin() + 1 : words.end();
  file.stem = absl::StrJoin(words.begin(), variant, ".");
  file.variant = absl::StrJoin(variant, words.end(), ".");
  return file;
}

// Whether a model's library prefers file `a` to file `b`. Only transformers prefers a whole file to
// an index.
bool IsReadBefore(const ModelFile& a, const ModelFile& b) {
  using enum ModelFile::Kind;
  if (a.stem == "model" && a.kind != kShard && b.kind != kShard) return a.kind > b.kind;
  return a.kind < b.kind;
}

// Returns one file for each model in the folder: a shard, if the model's index is missing.
std::vector<ModelFile> FindCandidates(const FileNames& names) {
  std::map<std::pair<std::string, std::string>, ModelFile> models;  // by stem and variant
  for (const std::string& name : names) {
    if (const std::optional<ModelFile> file = ParseFileName(name)) {
      ModelFile& best = models.try_emplace({file->stem, file->variant}, *file).first->second;
      if (IsReadBefore(*file, best)) best = *file;
    }
  }
  std::vector<ModelFile> candidates;
  for (const auto& [key, file] : models) {
    if (file.variant.empty() || !models.contains({file.stem, ""})) candidates.push_back(file);
  }
  const auto prefer = [&](auto is_better) {
    if (std::ranges::none_of(candidates, is_better)) return;
    std::erase_if(candidates, [&](const ModelFile& file) { return !is_better(file); });
  };
  const auto is_usable = [](const ModelFile& file) { return file.kind != ModelFile::Kind::kShard; };
  prefer([&](const ModelFile& file) {
    return is_usable(file) && file.stem == "model" && file.variant.empty();
  });
  // An index may give its shards any names, so the files beside it do not count as models.
  prefer([](const ModelFile& file) {
    return absl::EndsWithIgnoreCase(file.name, ".safetensors.index.json");
  });
  prefer([&](const ModelFile& file) { return is_usable(file) && IsLibraryStem(file.stem); });
  return candidates;
}

// The first few names, quoted.
std::string QuoteSome(const FileNames& names) {
  constexpr size_t kMostShown = 12;
  std::vector<std::string> shown;
  for (const std::string& name : names) {
    if (shown.size() < kMostShown) shown.push_back(Quote(name));
  }
  return absl::StrJoin(shown, ", ") + (names.size() > kMostShown ? ", ..." : "");
}

absl::Status RefusePipeline(const fs::path& folder, const FileNames& names) {
  FileNames parts;
  for (const std::string& name : names) {
    const absl::StatusOr<FileNames> inside = ListFolder(folder / name);
    if (inside.ok() && !FindCandidates(*inside).empty()) parts.insert(name);
  }
  if (parts.empty()) {
    return Invalid("the folder is a diffusers pipeline, and no part of it has a .safetensors file");
  }
  return Invalid("the folder is a diffusers pipeline; load each of its parts from its own folder: ",
                 QuoteSome(parts));
}

absl::Status RefuseEmpty(const FileNames& names) {
  const auto pickle = std::ranges::find_if(names, [](const std::string& name) {
    return name.starts_with("pytorch_model") || name.ends_with(".pt") ||
           (name.ends_with(".bin") && IsLibraryStem(name.substr(0, name.find_first_of(".-"))));
  });
  return Invalid(
      "the folder has no .safetensors file",
      pickle == names.end() ? "" : ", and PyTorch's " + Quote(*pickle) + " is never loaded");
}

// Returns a file of a second model in the folder, which a load of `chosen` would leave out. That is
// one with a stem that the libraries write, or beside an adapter any but an optimizer's state.
std::optional<std::string> FindSecondModel(const FileNames& names, const ModelFile& chosen) {
  for (const std::string& name : names) {
    const std::optional<ModelFile> file = ParseFileName(name);
    if (!file) {
      // A pickle counts only as the base model of an adapter, or the adapter of a base model. Any
      // other is the same model in another format.
      const bool is_other_half =
          IsAdapter(chosen.name) ? absl::StrContains(name, "pytorch_model") : IsAdapter(name);
      if (is_other_half && name.ends_with(".bin")) return name;
      continue;
    }
    // An index may give its shards any names.
    const bool may_be_its_shard =
        chosen.kind == ModelFile::Kind::kIndex && file->kind == ModelFile::Kind::kShard;
    if (file->stem == chosen.stem || file->stem == "optimizer" || may_be_its_shard) continue;
    if (IsLibraryStem(file->stem) || IsAdapter(name) || IsAdapter(chosen.name)) return name;
  }
  return std::nullopt;
}

absl::Status RefuseSeveral(const std::vector<ModelFile>& candidates) {
  FileNames names;
  for (const ModelFile& file : candidates) names.insert(file.name);
  const bool are_variants = candidates.front().stem == candidates.back().stem;
  return Invalid("the folder has ", names.size(),
                 are_variants ? " variants: " : " models: ", QuoteSome(names),
                 "; give the path of one");
}

}  // namespace

absl::StatusOr<std::string> FindModel(const std::string& folder) {
  const fs::path snapshot = Snapshot(folder);
  ASSIGN_OR_RETURN(const FileNames names, ListFolder(snapshot));
  const std::vector<ModelFile> candidates = FindCandidates(names);
  const bool is_pipeline =
      names.contains("model_index.json") || names.contains("modular_model_index.json");
  if (candidates.size() == 1 && !(is_pipeline && IsAdapter(candidates.front().name))) {
    const ModelFile& file = candidates.front();
    if (file.kind == ModelFile::Kind::kShard) {
      return Invalid("the folder has the shard ", Quote(file.name), " and no index");
    }
    if (const std::optional<std::string> second = FindSecondModel(names, file)) {
      return Invalid("the folder has both ", Quote(file.name), " and ", Quote(*second),
                     ", and a load reads one model and merges nothing; give the path of one");
    }
    return snapshot / file.name;
  }
  if (is_pipeline) return RefusePipeline(snapshot, names);
  return candidates.empty() ? RefuseEmpty(names) : RefuseSeveral(candidates);
}

}  // namespace bufsrv::files
