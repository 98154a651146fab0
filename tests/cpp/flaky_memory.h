#ifndef BUFSRV_TESTS_CPP_FLAKY_MEMORY_H_
#define BUFSRV_TESTS_CPP_FLAKY_MEMORY_H_

#include <functional>

#include "common/memory/memory.h"

namespace bufsrv::test {

// Host memory that fails on request.
class FlakyMemory : public MemorySource {
 public:
  explicit FlakyMemory(std::function<absl::Status()> fault) : fault_(std::move(fault)) {}

  absl::StatusOr<std::unique_ptr<Region>> Allocate(int64_t bytes) override {
    if (absl::Status status = fault_(); !status.ok()) return status;
    return host_->Allocate(bytes);
  }
  int64_t TotalBytes() override { return host_->TotalBytes(); }
  int64_t FreeBytes() override { return host_->FreeBytes(); }

 private:
  const std::function<absl::Status()> fault_;
  const std::unique_ptr<MemorySource> host_ = HostMemory();
};

}  // namespace bufsrv::test

#endif  // BUFSRV_TESTS_CPP_FLAKY_MEMORY_H_
