#include "client/python/src/doorbell.h"

#include <liburing.h>
#include <sys/eventfd.h>

#include <cerrno>

#include "absl/container/flat_hash_map.h"
#include "client/python/src/boundary.h"
#include "common/util/fd.h"
#include "common/util/fork.h"
#include "common/util/mutex.h"
#include "common/util/status.h"

namespace bufsrv::python {

struct Doorbell::State {
  const Fd event{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  Mutex mutex;
  std::vector<std::pair<uint64_t, bool>> rung ABSL_GUARDED_BY(mutex);
};

// Futex waits in an io_uring, which signals `event` as each ends. A forked child shares the
// io_uring's memory, so there it does nothing.
class Doorbell::Futexes {
 public:
  explicit Futexes(int event) {
    if (io_uring_queue_init(64, &uring_, 0) != 0) return;
    io_uring_probe* const probe = io_uring_get_probe_ring(&uring_);
    is_open_ = probe != nullptr && io_uring_opcode_supported(probe, kFutexWait) != 0 &&
               io_uring_register_eventfd(&uring_, event) == 0;
    io_uring_free_probe(probe);
    if (!is_open_) io_uring_queue_exit(&uring_);
  }
  Futexes(Futexes&&) = delete;
  ~Futexes() {
    if (is_open_) io_uring_queue_exit(&uring_);
  }

  // Returns the wait's id, or 0 if it has not started.
  uint64_t Start(uint64_t key, const void* futex, uint32_t heard) {
    constexpr int kOf32Bits = 2;
    io_uring_sqe* const request = works() ? io_uring_get_sqe(&uring_) : nullptr;
    if (request == nullptr) return 0;
    *request = {};
    io_uring_prep_rw(kFutexWait, request, kOf32Bits, futex, 0, heard);
    request->addr3 = UINT32_MAX;  // for any waker
    request->user_data = ++last_id_;
    if (io_uring_submit(&uring_) <= 0 || io_uring_sq_ready(&uring_) > 0) return 0;
    keys_[last_id_] = key;
    return last_id_;
  }

  void Cancel(uint64_t id) {
    io_uring_sqe* const request = works() && keys_.erase(id) ? io_uring_get_sqe(&uring_) : nullptr;
    if (request == nullptr) return;
    io_uring_prep_cancel64(request, id, 0);
    request->user_data = 0;
    io_uring_submit(&uring_);
  }

  void TakeEnded(std::vector<std::pair<uint64_t, bool>>& rung) {
    for (io_uring_cqe* end = nullptr; works() && io_uring_peek_cqe(&uring_, &end) == 0;) {
      if (const auto wait = keys_.extract(end->user_data)) rung.emplace_back(wait.mapped(), false);
      io_uring_cqe_seen(&uring_, end);
    }
  }

 private:
  static constexpr int kFutexWait = 51;  // IORING_OP_FUTEX_WAIT, which liburing has from 2.5

  bool works() const { return is_open_ && !birth_.is_inherited(); }

  const Birth birth_;
  io_uring uring_ = {};
  bool is_open_ = false;
  uint64_t last_id_ = 0;
  absl::flat_hash_map<uint64_t, uint64_t> keys_;  // of the running waits, by id
};

Doorbell::Doorbell() : state_(std::make_shared<State>()) {
  if (!state_->event.valid()) Raise(SystemError(errno, "making a descriptor"));
}

int Doorbell::descriptor() const { return state_->event.get(); }

binding::Notify Doorbell::For(uint64_t key) const {
  return [state = state_, key] {
    state->mutex.Lock();
    state->rung.emplace_back(key, true);
    const bool is_first = state->rung.size() == 1;
    state->mutex.Unlock();
    if (is_first) eventfd_write(state->event.get(), 1);
  };
}

std::shared_ptr<void> Doorbell::Listen(uint64_t key, const void* futex, uint32_t heard) {
  if (futexes_ == nullptr) futexes_ = std::make_shared<Futexes>(descriptor());
  const uint64_t id = futexes_->Start(key, futex, heard);
  if (id == 0) return nullptr;
  return {futexes_.get(), [futexes = futexes_, id](void* /*same*/) { futexes->Cancel(id); }};
}

std::vector<std::pair<uint64_t, bool>> Doorbell::Take() {
  eventfd_t count = 0;
  eventfd_read(state_->event.get(), &count);
  state_->mutex.Lock();
  auto rung = std::exchange(state_->rung, {});
  state_->mutex.Unlock();
  if (futexes_ != nullptr) futexes_->TakeEnded(rung);
  return rung;
}

}  // namespace bufsrv::python
