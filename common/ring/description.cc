#include "common/ring/description.h"

#include <cstring>

#include "common/ring/pages.h"
#include "common/util/status.h"

namespace bufsrv::ring {
namespace {

using Count = uint16_t;
enum Kind : uint8_t { kArray, kBundle, kUntrustedBundle };

// Only one key is empty, so each other pair of metadata has a byte or more.
static_assert(Ring::kDescriptionBytes >=
              kMaxFrameArrays * (kMaxNameBytes + (kMaxRank + 1) * sizeof(int64_t)) +
                  (kMaxFrameMetadataBytes + 4) * (1 + 2 * sizeof(Count)));

class Output {
 public:
  explicit Output(std::byte* at) : at_(at) {}

  void Number(size_t number) { Copy(std::array{static_cast<Count>(number)}); }
  template <typename Items>
  void List(const Items& items) {
    Number(items.size());
    Copy(items);
  }
  void Array(const std::string& key, const Layout& layout) {
    List(key);
    List(layout.shape());
    Number(static_cast<size_t>(layout.dtype()));
  }

 private:
  template <typename Items>
  void Copy(const Items& items) {
    const size_t bytes = items.size() * sizeof items[0];
    std::memcpy(at_, items.data(), bytes);
    at_ += bytes;
  }

  std::byte* at_;
};

// Past the end, it gives zeros.
class Input {
 public:
  explicit Input(std::span<const std::byte> bytes) : rest_(bytes) {}

  bool overran() const { return overran_; }

  Count Number() {
    std::array<Count, 1> number = {};
    Fill(number);
    return number[0];
  }
  template <typename Items>
  Items List() {
    Items items(Number(), {});
    Fill(items);
    return items;
  }

 private:
  template <typename Items>
  void Fill(Items& items) {
    const size_t bytes = items.size() * sizeof items[0];
    overran_ |= bytes > rest_.size();
    if (overran_) return;
    std::memcpy(items.data(), rest_.data(), bytes);
    rest_ = rest_.subspan(bytes);
  }

  std::span<const std::byte> rest_;
  bool overran_ = false;
};

}  // namespace

absl::StatusOr<Description> Description::Of(Layout layout, Metadata metadata) {
  RETURN_IF_ERROR(CheckMetadata(metadata, kMaxFrameMetadataBytes));
  return Description{std::move(layout), nullptr, std::move(metadata)};
}

absl::StatusOr<Description> Description::Of(absl::Span<const Field> fields, Metadata metadata,
                                            bool untrusted) {
  if (fields.size() > kMaxFrameArrays) {
    return Invalid("the frame has ", fields.size(), " arrays and the limit is ", kMaxFrameArrays);
  }
  ASSIGN_OR_RETURN(BundleTable table, BundleTable::Pack(fields));
  table.set_untrusted(untrusted);
  ASSIGN_OR_RETURN(Layout bytes, Layout::Contiguous(DType::kUint8, {table.bytes()}));
  ASSIGN_OR_RETURN(Description description, Of(std::move(bytes), std::move(metadata)));
  description.table = std::make_shared<const BundleTable>(std::move(table));
  return description;
}

int64_t Description::payload() const {
  if (table == nullptr) return layout.nbytes();
  int64_t bytes = 0;
  for (const BundleTable::Entry& entry : table->entries()) bytes += entry.layout.nbytes();
  return bytes;
}

void Description::Write(std::span<std::byte> bytes) const {
  Output out(bytes.data());
  if (table == nullptr) {
    out.Number(kArray);
    out.Array("", layout);
  } else {
    out.Number(table->untrusted() ? kUntrustedBundle : kBundle);
    out.Number(table->entries().size());
    for (const auto& [key, array] : table->entries()) out.Array(key, array);
  }
  out.Number(metadata.size());
  for (const auto& [key, value] : metadata) {
    out.List(key);
    out.List(value);
  }
}

absl::StatusOr<Description> Description::Read(std::span<const std::byte> bytes) {
  Input in(bytes);
  const Count kind = in.Number();
  const bool is_bundle = kind != kArray;
  absl::InlinedVector<Field, 1> fields;
  for (int left = is_bundle ? in.Number() : 1; left > 0; --left) {
    Field field = {in.List<std::string>(), in.List<Dims>(), {}};
    const int dtype = in.Number();
    if (dtype >= kDTypeCount) return Invalid("the dtype ", dtype, " is unknown");
    field.dtype = static_cast<DType>(dtype);
    fields.push_back(std::move(field));
  }
  Metadata metadata;
  for (int left = in.Number(); left > 0; --left) {
    auto key = in.List<std::string>();
    metadata[std::move(key)] = in.List<std::string>();
  }
  if (in.overran()) return Invalid("it is too long");
  if (is_bundle) return Of(fields, std::move(metadata), kind != kBundle);
  ASSIGN_OR_RETURN(Layout layout, Layout::Contiguous(fields[0].dtype, fields[0].shape));
  return Of(std::move(layout), std::move(metadata));
}

}  // namespace bufsrv::ring
