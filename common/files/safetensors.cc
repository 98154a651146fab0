#include "common/files/safetensors.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "common/core/bundle_table.h"
#include "common/files/json.h"
#include "common/util/status.h"

namespace bufsrv::files {
namespace {

constexpr int64_t kLengthBytes = 8;
constexpr absl::string_view kMetadataKey = "__metadata__";

// An entry of the header, as far as it has been read.
struct Draft {
  std::string key;
  std::optional<DType> dtype = {};
  std::optional<Dims> shape = {};
  std::optional<Dims> offsets = {};
};

absl::Status ReadType(const JsonValue& value, Draft& draft) {
  const auto* name = std::get_if<std::string>(&value);
  if (name == nullptr || name->empty()) return Invalid("its dtype is not a name");
  for (int i = 0; i < kDTypeCount; ++i) {
    if (*name != internal::kDTypes[i].safetensors) continue;
    draft.dtype = static_cast<DType>(i);
    return absl::OkStatus();
  }
  return Invalid("its dtype ", Quote(*name), " is not supported");
}

// Records one JSON value of an array's entry in `draft`. `path` is relative to that entry.
absl::Status ReadField(JsonPath path, const JsonValue& value, Draft& draft) {
  if (path[0] == "dtype") return ReadType(value, draft);
  if (path[0] != "shape" && path[0] != "data_offsets") return absl::OkStatus();
  std::optional<Dims>& numbers = path[0] == "shape" ? draft.shape : draft.offsets;
  if (path.size() == 1 && Is(value, JsonKind::kList)) {
    numbers.emplace();
    return absl::OkStatus();
  }
  const auto* number = std::get_if<uint64_t>(&value);
  if (path.size() != 2 || !numbers || number == nullptr || *number > INT64_MAX) {
    return Invalid("its ", path[0], " is not a list of whole numbers from 0 to 2^63");
  }
  if (numbers->size() == kMaxRank) {
    return Invalid("its ", path[0], " has over ", kMaxRank, " numbers");
  }
  numbers->push_back(static_cast<int64_t>(*number));
  return absl::OkStatus();
}

// `bytes` counts the keys and values so far.
absl::Status ReadMetadata(JsonPath path, const JsonValue& value, Metadata& metadata,
                          size_t& bytes) {
  if (path.size() == 1 && (Is(value, JsonKind::kObject) || Is(value, JsonKind::kOther))) {
    return absl::OkStatus();
  }
  const auto* text = std::get_if<std::string>(&value);
  if (path.size() != 2 || text == nullptr) return Invalid("it does not map text to text");
  bytes += path[1].size() + text->size();
  RETURN_IF_ERROR(CheckFileMetadataBytes(bytes));
  metadata[path[1]] = *text;
  return absl::OkStatus();
}

absl::Status ReadEntries(const std::string& text, std::vector<Draft>& drafts, Metadata& metadata) {
  size_t metadata_bytes = 0;
  return WalkJson(text, [&](JsonPath path, const JsonValue& value) {
    if (path.empty()) {
      return Is(value, JsonKind::kObject) ? absl::OkStatus() : Invalid("it is not a JSON object");
    }
    absl::Status status;
    if (path[0] == kMetadataKey) {
      status = ReadMetadata(path, value, metadata, metadata_bytes);
    } else if (path.size() > 1) {
      status = ReadField(path.subspan(1), value, drafts.back());
    } else {
      RETURN_IF_ERROR(CheckArrayCount(drafts.size() + 1));
      RETURN_IF_ERROR(Annotate("a key", CheckName(path[0])));
      if (!Is(value, JsonKind::kObject)) status = Invalid("it is not a JSON object");
      drafts.push_back({path[0]});
    }
    return status.ok() ? status : Annotate(Quote(path[0]), status);
  });
}

// The shape of an array that a header describes. A header counts 4-bit numbers along the last axis,
// and an element is a pair of them.
absl::StatusOr<Dims> ShapeFromHeader(DType dtype, Dims shape) {
  if (dtype != DType::kFloat4E2M1FnX2) return shape;
  if (shape.empty() || shape.back() % 2 != 0) {
    return Invalid("its shape is ", FormatDims(shape),
                   ", but F4 needs a last axis of even size, since a byte holds two numbers");
  }
  shape.back() /= 2;
  return shape;
}

// The reverse of ShapeFromHeader().
absl::StatusOr<Dims> ShapeForHeader(const StoredArray& array) {
  Dims shape = array.layout.shape();
  if (array.layout.dtype() != DType::kFloat4E2M1FnX2) return shape;
  if (shape.empty() || shape.back() > INT64_MAX / 2) {
    return Invalid(Quote(array.key), " is ", DTypeName(array.layout.dtype()), FormatDims(shape),
                   ", and the format needs a last axis to count its numbers along; reshape it");
  }
  shape.back() *= 2;
  return shape;
}

// The result's position counts from the end of the header.
absl::StatusOr<StoredArray> Finish(const Draft& draft) {
  if (!draft.dtype || !draft.shape || !draft.offsets || draft.offsets->size() != 2) {
    return Invalid("it needs a dtype, a shape and two data_offsets");
  }
  ASSIGN_OR_RETURN(const Dims shape, ShapeFromHeader(*draft.dtype, *draft.shape));
  ASSIGN_OR_RETURN(Layout layout, Layout::Contiguous(*draft.dtype, shape));
  if (const Dims& offsets = *draft.offsets; offsets[1] - offsets[0] != layout.nbytes()) {
    return Invalid("its data_offsets are ", FormatDims(offsets), ", but ",
                   DTypeName(layout.dtype()), FormatDims(layout.shape()), " has ", layout.nbytes(),
                   " bytes");
  }
  return StoredArray{draft.key, std::move(layout), draft.offsets->front()};
}

template <typename Array, typename Key>
std::vector<Array*> SortedBy(absl::Span<Array> arrays, Key key) {
  std::vector<Array*> sorted;
  sorted.reserve(arrays.size());
  for (Array& array : arrays) sorted.push_back(&array);
  std::sort(sorted.begin(), sorted.end(),
            [&](Array* a, Array* b) { return std::pair(key(*a), a) < std::pair(key(*b), b); });
  return sorted;
}

absl::Status CheckTiling(absl::Span<const StoredArray> arrays, int64_t start, int64_t file_bytes) {
  const auto place = [](const StoredArray& a) { return std::pair(a.position, a.layout.nbytes()); };
  const StoredArray* before = nullptr;
  int64_t end = 0;
  for (const StoredArray* array : SortedBy(arrays, place)) {
    if (before != nullptr && array->position < end) {
      return Invalid("the data of ", Quote(before->key), " and ", Quote(array->key), " overlap");
    }
    const int64_t gap = array->position - end;
    end = array->position + array->layout.nbytes();
    if (end > file_bytes - start) {
      return Annotate(Quote(array->key) + " passes the end",
                      Truncated(static_cast<uint64_t>(end) + start, file_bytes));
    }
    if (gap > 0) return Invalid(gap, " bytes before ", Quote(array->key), " belong to no array");
    before = array;
  }
  if (start + end == file_bytes) return absl::OkStatus();
  return Invalid("its last ", file_bytes - start - end, " bytes belong to no array");
}

}  // namespace

absl::Status CheckFileMetadataBytes(size_t bytes) {
  if (bytes <= kMaxMetadataBytes) return absl::OkStatus();
  return Invalid("the metadata has over ", kMaxMetadataBytes,
                 " bytes; save the file with less, or read it with the safetensors library and put"
                 " its arrays");
}

absl::StatusOr<Header> ReadSafetensorsHeader(int64_t file_bytes, ReadAt read) {
  if (file_bytes < kLengthBytes) return Truncated(kLengthBytes, file_bytes);
  ASSIGN_OR_RETURN(const std::string prefix, read(0, kLengthBytes));
  const uint64_t length = FromLittleEndian(prefix);
  if (length > kMaxJsonBytes) {
    return Invalid("its header claims ", length, " bytes and the limit is ", kMaxJsonBytes);
  }
  const int64_t start = kLengthBytes + static_cast<int64_t>(length);
  if (start > file_bytes) return Truncated(start, file_bytes);
  ASSIGN_OR_RETURN(const std::string text, read(kLengthBytes, start - kLengthBytes));

  Header header;
  std::vector<Draft> drafts;
  RETURN_IF_ERROR(Annotate("its header", ReadEntries(text, drafts, header.metadata)));
  absl::flat_hash_set<absl::string_view> keys;
  header.arrays.reserve(drafts.size());
  for (const Draft& draft : drafts) {
    if (!keys.insert(draft.key).second) {
      return Invalid("the key ", Quote(draft.key), " comes twice");
    }
    absl::StatusOr<StoredArray> array = Finish(draft);
    if (!array.ok()) return Annotate(Quote(draft.key), array.status());
    header.arrays.push_back(*std::move(array));
  }
  RETURN_IF_ERROR(CheckTiling(header.arrays, start, file_bytes));
  for (StoredArray& array : header.arrays) array.position += start;
  return header;
}

absl::StatusOr<std::string> WriteSafetensorsHeader(Header& header) {
  // The widest elements first, so that every array is aligned.
  const auto width = [](const StoredArray& array) { return -ItemSize(array.layout.dtype()); };
  int64_t end = 0;
  for (StoredArray* array : SortedBy(absl::MakeSpan(header.arrays), width)) {
    array->position = std::exchange(end, end + array->layout.nbytes());
  }
  std::vector<std::string> entries;
  if (!header.metadata.empty()) {
    entries.push_back(
        absl::StrCat("\"", kMetadataKey, "\":", nlohmann::json(header.metadata).dump()));
  }
  for (const StoredArray& array : header.arrays) {
    const absl::string_view type = internal::InfoOf(array.layout.dtype()).safetensors;
    if (array.key == kMetadataKey) return Invalid("the format reserves the key ", Quote(array.key));
    if (type.empty()) {
      return Invalid(Quote(array.key), " is ", DTypeName(array.layout.dtype()),
                     ", which the format lacks; .npy has it");
    }
    ASSIGN_OR_RETURN(const Dims shape, ShapeForHeader(array));
    entries.push_back(absl::StrCat(nlohmann::json(array.key).dump(), R"(:{"dtype":")", type,
                                   R"(","shape":[)", absl::StrJoin(shape, ","),
                                   R"(],"data_offsets":[)", array.position, ",",
                                   array.position + array.layout.nbytes(), "]}"));
  }
  std::string text = absl::StrCat("{", absl::StrJoin(entries, ","), "}");
  text.append(-text.size() % 8, ' ');
  if (text.size() > kMaxJsonBytes) {
    return Invalid("the header would have ", text.size(), " bytes; the limit is ", kMaxJsonBytes);
  }
  for (StoredArray& array : header.arrays) array.position += kLengthBytes + std::ssize(text);
  return ToLittleEndian(text.size(), kLengthBytes) + text;
}

absl::StatusOr<std::map<std::string, std::string>> ReadShardIndex(const std::string& text) {
  if (absl::StartsWith(text, "\xFF\xFE") || absl::StartsWith(text, "\xFE\xFF")) {
    return Invalid("it is in UTF-16; save it as UTF-8");
  }
  std::map<std::string, std::string> shards;
  RETURN_IF_ERROR(WalkJson(text, [&](JsonPath path, const JsonValue& value) {
    if (path.size() != 2 || path[0] != "weight_map") return absl::OkStatus();
    const auto* shard = std::get_if<std::string>(&value);
    if (shard == nullptr || !CheckName(*shard).ok() || absl::StartsWith(*shard, "/") ||
        absl::StrContains(absl::StrCat("/", *shard, "/"), "/../")) {
      return Invalid("the shard of ", Quote(path[1]), " is not a file in the index's own folder");
    }
    if (shards.emplace(path[1], *shard).first->second != *shard) {
      return Invalid("it puts ", Quote(path[1]), " in two shards");
    }
    return CheckArrayCount(shards.size());
  }));
  if (shards.empty()) {
    return Invalid("it has no weight_map, so it is not the index of a checkpoint");
  }
  return shards;
}

}  // namespace bufsrv::files
