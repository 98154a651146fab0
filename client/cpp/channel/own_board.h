// This process's board (see common/ring/gate.h), and the GPU's writes to it.
#ifndef BUFSRV_CLIENT_CPP_CHANNEL_OWN_BOARD_H_
#define BUFSRV_CLIENT_CPP_CHANNEL_OWN_BOARD_H_

#include <map>
#include <memory>
#include <set>

#include "client/cpp/runtime/fence.h"
#include "common/memory/cuda_driver.h"
#include "common/memory/memory.h"
#include "common/ring/gate.h"
#include "common/util/mutex.h"

namespace bufsrv::internal {

// The page is never unmapped or unpinned, since a GPU may write to it at any time. Thread-safe.
class OwnBoard {
 public:
  static OwnBoard& Get();

  // Makes the page if need be, and returns a copy of its memfd. The rest may be called after this.
  absl::StatusOr<Fd> Share();

  // Returns a number for the GPU to write, which is never 0.
  uint32_t NewSerial();
  // Whether the GPU has written that number.
  bool Shows(uint32_t serial) const { return board_.load()->Shows(serial); }

  // Pins the page for the channel's GPU; for a host channel, for each GPU that the process uses by
  // now.
  void Prepare(Device device);
  // Has the GPU write `serial` when the work of `fence`, which was marked with `stream`, has ended.
  // It never pins, since it is on a frame's path. For a GPU that is not prepared it fails, and
  // leaves that to the next CheckGpus().
  absl::Status WriteAfter(const Fence& fence, Stream stream, uint32_t serial);

  // Fails if the context of a GPU that was prepared has failed.
  absl::Status CheckGpus();

 private:
  // How one GPU writes to the board.
  struct Route {
    cudaStream_t stream;  // ours, to wait for a whole context's work on
    CUdeviceptr words;
  };

  absl::Status AddRoute(int gpu);

  std::atomic<ring::Board*> board_ = nullptr;
  std::atomic<uint32_t> last_serial_ = 0;
  std::atomic<bool> pinned_ = false;
  Mutex mutex_;
  std::unique_ptr<Region> region_ ABSL_GUARDED_BY(mutex_);
  std::map<int, Route> routes_ ABSL_GUARDED_BY(mutex_);  // `words` is 0 if pinning failed
  std::set<int> wanted_ ABSL_GUARDED_BY(mutex_);         // GPUs that WriteAfter() had no route for
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_CHANNEL_OWN_BOARD_H_
