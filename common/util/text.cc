#include "common/util/text.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "common/util/status.h"

namespace bufsrv {
namespace {

constexpr char32_t kMalformed = 0xFFFFFFFF;

// Removes one character from the front of `text`, or one byte if it is malformed.
char32_t TakeCharacter(absl::string_view& text) {
  const auto lead = static_cast<unsigned char>(text.front());
  text.remove_prefix(1);
  if (lead < 0x80) return lead;
  const size_t rest = lead >= 0xF0 ? 3 : lead >= 0xE0 ? 2 : 1;
  if (lead < 0xC0 || lead > 0xF4 || text.size() < rest) return kMalformed;
  char32_t code = lead & (0x3FU >> rest);
  for (const char byte : text.substr(0, rest)) {
    if ((byte & 0xC0) != 0x80) return kMalformed;
    code = code << 6 | (byte & 0x3F);
  }
  constexpr std::array<char32_t, 4> kSmallest = {0, 0x80, 0x800, 0x10000};
  if (code < kSmallest[rest] || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) {
    return kMalformed;
  }
  text.remove_prefix(rest);
  return code;
}

bool IsControl(char32_t code) { return code < 0x20 || (code >= 0x7F && code <= 0x9F); }

bool MovesText(char32_t code) {
  return (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
}

}  // namespace

bool IsUtf8(absl::string_view text) {
  while (!text.empty()) {
    if (TakeCharacter(text) == kMalformed) return false;
  }
  return true;
}

absl::Status CheckName(absl::string_view name) {
  if (name.empty() || name.size() > kMaxNameBytes) {
    return Invalid("the name ", Quote(name), " has ", name.size(), " bytes; a name has 1 to ",
                   kMaxNameBytes);
  }
  if (std::all_of(name.begin(), name.end(), [](char c) { return c >= ' ' && c <= '~'; })) {
    return absl::OkStatus();
  }
  for (absl::string_view rest = name; !rest.empty();) {
    const char32_t code = TakeCharacter(rest);
    if (code == kMalformed) return Invalid("the name ", Quote(name), " is not UTF-8");
    if (IsControl(code)) return Invalid("the name ", Quote(name), " has a control character");
  }
  return absl::OkStatus();
}

absl::Status CheckMetadata(const Metadata& metadata, size_t limit) {
  size_t bytes = 0;
  for (const auto& [key, value] : metadata) {
    if (!IsUtf8(key) || !IsUtf8(value)) return Invalid("metadata ", Quote(key), " is not UTF-8");
    bytes += key.size() + value.size();
  }
  if (bytes > limit) {
    return Invalid("the metadata has ", bytes, " bytes and the limit is ", limit,
                   "; put large data in a buffer of its own");
  }
  return absl::OkStatus();
}

absl::Status CheckTimeout(absl::Duration timeout) {
  if (timeout >= absl::ZeroDuration()) return absl::OkStatus();
  return Invalid("the timeout is ", absl::ToDoubleSeconds(timeout),
                 "; it must be 0 or more seconds");
}

std::string Printable(absl::string_view text) {
  std::string out;
  while (!text.empty()) {
    const char* start = text.data();
    const char32_t code = TakeCharacter(text);
    if (code == kMalformed) {
      absl::StrAppendFormat(&out, "\\x%02x", static_cast<unsigned char>(*start));
    } else if (IsControl(code) || MovesText(code)) {
      absl::StrAppendFormat(&out, "\\u%04x", static_cast<uint32_t>(code));
    } else {
      out.append(start, text.data());
    }
  }
  return out;
}

std::string Quote(absl::string_view text) {
  constexpr size_t kShownBytes = 120;
  absl::string_view rest = text;
  while (!rest.empty() && text.size() - rest.size() < kShownBytes) TakeCharacter(rest);
  text.remove_suffix(rest.size());
  return absl::StrCat("'", Printable(text), rest.empty() ? "'" : "...'");
}

std::string QuotePath(absl::string_view path) { return absl::StrCat("'", Printable(path), "'"); }

std::string Within(absl::Duration timeout) {
  if (timeout <= absl::ZeroDuration()) return "so far";
  // A timeout that was computed has more digits than anyone wants to read.
  const bool is_long = timeout > absl::Milliseconds(10);
  return "within " + absl::FormatDuration(is_long ? absl::Floor(timeout + absl::Microseconds(500),
                                                                absl::Milliseconds(1))
                                                  : timeout);
}

std::string FormatBytes(int64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  const char* unit = "KMGTPE";
  double amount = static_cast<double>(bytes) / 1024;
  for (; amount >= 1024; ++unit) amount /= 1024;
  return absl::StrFormat("%.1f %ciB", amount, *unit);
}

absl::StatusOr<int64_t> ParseBytes(absl::string_view text) {
  const std::string lower = absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  absl::string_view number = lower;
  const bool needs_prefix = absl::ConsumeSuffix(&number, "ib");
  if (!needs_prefix) absl::ConsumeSuffix(&number, "b");
  const size_t prefix =
      number.empty() ? absl::string_view::npos : absl::string_view("kmgtp").find(number.back());
  const int power = prefix == absl::string_view::npos ? 0 : static_cast<int>(prefix) + 1;
  if (power > 0) number.remove_suffix(1);

  double amount = 0;
  if ((power > 0 || !needs_prefix) && absl::SimpleAtod(number, &amount)) {
    amount = std::ldexp(amount, 10 * power);
    if (amount >= 0 && amount < 0x1p62) return static_cast<int64_t>(amount);
  }
  return Invalid(Quote(text), " is not a size; write it like 512M, 8GiB or 1.5 GB");
}

}  // namespace bufsrv
