// Where memory lives, and which GPU work a call follows.
#ifndef BUFSRV_DEVICE_H_
#define BUFSRV_DEVICE_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace bufsrv {

// Host memory, or one GPU in this process's numbering.
class Device {
 public:
  static constexpr Device Cpu() { return Device(-1); }
  static constexpr Device Cuda(int index) { return Device(index); }
  // "cpu", "cuda:N", or "cuda" for the calling thread's current GPU. Unavailable if that GPU is
  // not there.
  static absl::StatusOr<Device> Parse(const std::string& text);
  // The calling thread's current GPU, or the CPU where there is none. Makes no CUDA context.
  static Device Current();

  constexpr bool is_gpu() const { return index_ >= 0; }
  constexpr int index() const { return index_; }
  std::string ToString() const;

  bool operator==(const Device&) const = default;

 private:
  explicit constexpr Device(int index) : index_(index) {}

  int index_;
};

// A cudaStream_t, as an integer. No value means all the GPU work that this process has queued.
using Stream = std::optional<uintptr_t>;

}  // namespace bufsrv

#endif  // BUFSRV_DEVICE_H_
