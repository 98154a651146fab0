#ifndef BUFSRV_CLIENT_PYTHON_SRC_DOORBELL_H_
#define BUFSRV_CLIENT_PYTHON_SRC_DOORBELL_H_

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "client/cpp/binding_steps.h"

namespace bufsrv::python {

// Tells an event loop which of its waits, each of which has a key, should look again. Its
// descriptor is readable while any should. Its calls need the GIL.
class Doorbell {
 public:
  Doorbell();

  int descriptor() const;
  // For a thread of the library's, which has found that the wait is over.
  binding::Notify For(uint64_t key) const;
  // Has the kernel ring when a futex is woken, which spares a thread's wake-up. It is a
  // binding::Listen, whose result must be dropped with the GIL. It needs Linux 6.7 and io_uring,
  // which Docker denies by default.
  std::shared_ptr<void> Listen(uint64_t key, const void* futex, uint32_t heard);
  // The keys that have rung, each with whether that was through For().
  std::vector<std::pair<uint64_t, bool>> Take();

 private:
  struct State;
  class Futexes;

  std::shared_ptr<State> state_;
  std::shared_ptr<Futexes> futexes_;  // from the first Listen()
};

}  // namespace bufsrv::python

#endif  // BUFSRV_CLIENT_PYTHON_SRC_DOORBELL_H_
