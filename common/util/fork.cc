#include "common/util/fork.h"

#include <pthread.h>

namespace bufsrv {
namespace {

constinit std::atomic<uint32_t> generation = 0;
// Grows before a fork and after it, so that an object which is made meanwhile sees a change too.
constinit std::atomic<uint64_t> fork_steps = 0;

void CountForkStep() { ++fork_steps; }

[[maybe_unused]] const int counts_forks =
    pthread_atfork(CountForkStep, CountForkStep, [] { ++generation; });

}  // namespace

uint32_t Generation() { return generation.load(std::memory_order_relaxed); }

Birth::Birth() : generation_(Generation()), fork_steps_(fork_steps) {}

bool Birth::has_forked_since() const { return fork_steps_ != fork_steps; }

}  // namespace bufsrv
