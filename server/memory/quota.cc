#include "server/memory/quota.h"

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/util/status.h"
#include "common/util/text.h"
#include "server/memory/pool.h"

namespace bufsrv::server {

absl::Status Quota::Add(const std::string& text) {
  int key = kEveryDevice;
  absl::string_view size = text;
  if (const size_t equals = text.find('='); equals != std::string::npos) {
    const std::string name =
        absl::AsciiStrToLower(absl::StripAsciiWhitespace(size.substr(0, equals)));
    absl::string_view index = name;
    if (name == "cpu" || name == "cuda") {
      key = name == "cpu" ? Device::Cpu().index() : kEveryGpu;
    } else if (!absl::ConsumePrefix(&index, "cuda:") || !absl::SimpleAtoi(index, &key) || key < 0) {
      return Invalid(Quote(name), " is not a device; write cpu=8G, cuda=50% or cuda:1=8G");
    }
    size.remove_prefix(equals + 1);
  }
  size = absl::StripAsciiWhitespace(size);
  Amount amount = {0, 0};
  if (absl::ConsumeSuffix(&size, "%")) {
    if (!absl::SimpleAtod(size, &amount.share) || !(amount.share > 0 && amount.share <= 100)) {
      return Invalid(Quote(text), " is not a share above 0% and up to 100%");
    }
    amount.share /= 100;
  } else {
    ASSIGN_OR_RETURN(amount.bytes, ParseBytes(size));
    if (amount.bytes < kAllocationUnit) {
      return Invalid(Quote(text), " is less than one allocation, 2MiB");
    }
  }
  amounts_[key] = amount;
  return absl::OkStatus();
}

std::optional<int64_t> Quota::For(Device device, int64_t total_bytes) const {
  for (const int key : {device.index(), device.is_gpu() ? kEveryGpu : kEveryDevice, kEveryDevice}) {
    if (const auto found = amounts_.find(key); found != amounts_.end()) {
      const auto [bytes, share] = found->second;
      return bytes + static_cast<int64_t>(share * static_cast<double>(total_bytes));
    }
  }
  return std::nullopt;
}

}  // namespace bufsrv::server
