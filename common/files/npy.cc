#include "common/files/npy.h"

#include <charconv>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "common/util/status.h"

namespace bufsrv::files {
namespace {

constexpr int64_t kPrefixBytes = 8;  // the magic string and the version
constexpr uint64_t kMaxHeaderBytes = 1 << 20;

// Parses the few kinds of Python literal that a header has.
class Literals {
 public:
  explicit Literals(absl::string_view text) : rest_(text) {}

  bool Take(absl::string_view word) { return absl::ConsumePrefix(&Skip(), word); }
  bool AtEnd() { return Skip().empty(); }

  std::optional<absl::string_view> Text() {
    const char quote = Take("'") ? '\'' : Take("\"") ? '"' : '\0';
    const size_t end = rest_.find(quote);
    if (quote == '\0' || end == absl::string_view::npos) return std::nullopt;
    return std::exchange(rest_, rest_.substr(end + 1)).substr(0, end);
  }

  std::optional<bool> Truth() {
    if (Take("True")) return true;
    return Take("False") ? std::optional(false) : std::nullopt;
  }

  std::optional<Dims> Tuple() {
    if (!Take("(")) return std::nullopt;
    Dims sizes;
    for (bool more = true; !Take(")"); more = Take(",")) {
      Skip();
      const auto [end, error] = std::from_chars(rest_.begin(), rest_.end(), sizes.emplace_back());
      if (!more || error != std::errc()) return std::nullopt;
      rest_.remove_prefix(end - rest_.begin());
      Take("L");  // from Python 2
    }
    return sizes;
  }

  absl::Status Malformed() const { return Invalid("its header is malformed at ", Quote(rest_)); }

 private:
  absl::string_view& Skip() { return rest_ = absl::StripLeadingAsciiWhitespace(rest_); }

  absl::string_view rest_;
};

absl::StatusOr<DType> ReadType(absl::string_view descr) {
  absl::string_view code = descr;
  if (code.find_first_of("<>|=") == 0) code.remove_prefix(1);
  if (code.find('O') == 0) {
    return Invalid("it holds pickled Python objects, which are never loaded; save a plain array");
  }
  for (int i = 0; i < kDTypeCount; ++i) {
    const absl::string_view typestr = internal::kDTypes[i].typestr;
    if (!typestr.empty() && typestr.substr(1) == code) return static_cast<DType>(i);
  }
  return Invalid("its dtype ", Quote(descr), " is not supported",
                 code.find('V') == 0 ? "; for bfloat16 and fp8, use .safetensors" : "");
}

absl::StatusOr<StoredArray> ReadDict(absl::string_view text, int64_t position) {
  Literals in(text);
  std::optional<absl::string_view> descr;
  std::optional<bool> fortran;
  std::optional<Dims> shape;
  if (!in.Take("{")) return in.Malformed();
  for (bool more = true; !in.Take("}"); more = in.Take(",")) {
    const absl::string_view key = in.Text().value_or("");
    if (!more || !in.Take(":")) return in.Malformed();
    if (key == "descr" && in.Take("[")) {
      return Invalid("its dtype is structured, which is not supported; save each field on its own");
    }
    const bool read = key == "descr"   ? (descr = in.Text()).has_value()
                      : key == "shape" ? (shape = in.Tuple()).has_value()
                                       : key == "fortran_order" && (fortran = in.Truth());
    if (!read) return in.Malformed();
  }
  if (!in.AtEnd()) return in.Malformed();
  if (!descr || !fortran || !shape) {
    return Invalid("its header needs descr, fortran_order and shape");
  }
  ASSIGN_OR_RETURN(const DType dtype, ReadType(*descr));
  ASSIGN_OR_RETURN(Layout layout, Layout::Contiguous(dtype, *shape));
  return StoredArray{"", std::move(layout), position, *fortran, descr->front() == '>'};
}

}  // namespace

absl::StatusOr<Header> ReadNpyHeader(int64_t file_bytes, ReadAt read) {
  if (file_bytes < kPrefixBytes + 4) return Truncated(kPrefixBytes + 4, file_bytes);
  ASSIGN_OR_RETURN(const std::string prefix, read(0, kPrefixBytes + 4));
  const int version = static_cast<uint8_t>(prefix[kNpyMagic.size()]);
  if (version < 1 || version > 3) return Invalid(".npy version ", version, " is not supported");
  const int64_t start = kPrefixBytes + (version == 1 ? 2 : 4);
  const uint64_t length = FromLittleEndian(prefix.substr(kPrefixBytes, start - kPrefixBytes));
  if (length > kMaxHeaderBytes) {
    return Invalid("its header claims ", length, " bytes and the limit is ", kMaxHeaderBytes);
  }
  const int64_t position = start + static_cast<int64_t>(length);
  if (position > file_bytes) return Truncated(position, file_bytes);
  ASSIGN_OR_RETURN(const std::string text, read(start, position - start));
  ASSIGN_OR_RETURN(StoredArray array, ReadDict(text, position));
  // As NumPy does, allow bytes after the array.
  if (const int64_t end = position + array.layout.nbytes(); end > file_bytes) {
    return Truncated(end, file_bytes);
  }
  return Header{.arrays = {std::move(array)}, .is_bundle = false};
}

absl::StatusOr<std::string> WriteNpyHeader(const Layout& layout) {
  const absl::string_view typestr = internal::InfoOf(layout.dtype()).typestr;
  if (typestr.empty()) {
    return Invalid("the format has no ", DTypeName(layout.dtype()), "; use .safetensors");
  }
  std::string text =
      absl::StrCat("{'descr': '", typestr,
                   "', 'fortran_order': False, 'shape': ", FormatDims(layout.shape()), ", }");
  // The array starts at a multiple of 64.
  text.append(-(kPrefixBytes + 2 + text.size() + 1) % 64, ' ').append("\n");
  return absl::StrCat(kNpyMagic, ToLittleEndian(1, 2), ToLittleEndian(text.size(), 2), text);
}

}  // namespace bufsrv::files
