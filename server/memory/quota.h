#ifndef BUFSRV_SERVER_MEMORY_QUOTA_H_
#define BUFSRV_SERVER_MEMORY_QUOTA_H_

#include <map>
#include <optional>

#include "absl/status/status.h"
#include "bufsrv/device.h"

namespace bufsrv::server {

// An amount of memory for each device, as --memory-limit and --client-limit give it.
class Quota {
 public:
  Quota() = default;
  explicit Quota(int64_t bytes) : amounts_{{kEveryDevice, {bytes, 0}}} {}

  // "8G" or "50%", after "cpu=", "cuda=" or "cuda:N=" if it is not for every device. The most
  // specific one applies. Touches no driver.
  absl::Status Add(const std::string& text);

  std::optional<int64_t> For(Device device, int64_t total_bytes) const;
  // The highest GPU index that it names, or -1.
  int last_gpu() const { return amounts_.empty() ? -1 : std::max(amounts_.rbegin()->first, -1); }

 private:
  struct Amount {
    int64_t bytes;
    double share;  // of the device's total
  };
  // Beside Device::index().
  static constexpr int kEveryDevice = -3;
  static constexpr int kEveryGpu = -2;

  std::map<int, Amount> amounts_;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_MEMORY_QUOTA_H_
