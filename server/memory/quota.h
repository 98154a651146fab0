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

  // Parses and adds one amount: "8G" or "50%", after "cpu=", "cuda=" or "cuda:N=" if it is not for
  // every device. InvalidArgument if it is malformed, or is a size below 2 MiB. Makes no CUDA call.
  absl::Status Add(const std::string& text);

  // Returns the most specific amount that applies to `device`, in bytes, or nullopt if none does. A
  // percentage is taken of `total_bytes`.
  std::optional<int64_t> For(Device device, int64_t total_bytes) const;
  // The highest GPU index that it names, or -1.
  int last_gpu() const { return amounts_.empty() ? -1 : std::max(amounts_.rbegin()->first, -1); }

 private:
  struct Amount {
    int64_t bytes;
    double share;  // of the device's total
  };
  // Keys of `amounts_`, whose other keys are values of Device::index().
  static constexpr int kEveryDevice = -3;
  static constexpr int kEveryGpu = -2;

  std::map<int, Amount> amounts_;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_MEMORY_QUOTA_H_
