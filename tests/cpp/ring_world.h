// One ring with everything around it: a writer, readers that come and die, the daemon, and a GPU
// for each endpoint whose queued work outlives it. It checks what each of them sees.
#ifndef BUFSRV_TESTS_CPP_RING_WORLD_H_
#define BUFSRV_TESTS_CPP_RING_WORLD_H_

#include <atomic>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <random>
#include <vector>

#include "common/ring/reader.h"
#include "common/ring/upkeep.h"
#include "common/ring/writer.h"

namespace bufsrv::test {

// Runs actors side by side. ring::Step() is where it may switch between them, or end one.
class Stage {
 public:
  virtual ~Stage() = default;

  // `killed` runs if the actor is ended at a step. The victim is the one that the stage picks on.
  virtual void Start(std::function<void()> actor, bool victim, std::function<void()> killed) = 0;
  // Lets the others run.
  virtual void Yield() = 0;
};

class RingWorld {
 public:
  struct Options {
    Mode mode;
    int slots;
    int frames;
    bool victim_writes;
    uint32_t seed;
  };

  RingWorld(Stage& stage, Options options);

  // Starts the actors. When they have all ended, call CheckOutcome().
  void Start();
  void CheckOutcome();

 private:
  // Plain memory, so that ThreadSanitizer sees whether the protocol orders its uses.
  struct Memory {
    uint64_t first = 0;
    uint64_t second = 0;
  };
  struct Frame {
    int slot;
    uint64_t sequence;
    uint64_t buffer;
  };
  struct Work {
    std::function<void()> run;
    ring::Word* gate;
    uint32_t mark;
  };
  struct Process {
    uint32_t id;
    std::mt19937 random;
    ring::Board board = {};
    uint32_t last_mark = 0;
    std::deque<Work> queued = {};  // guarded by mutex_
    std::atomic<int> unfinished = 0;
    std::atomic<bool> dead = false;

    // Of a reader.
    std::atomic<int> seat = -1;
    uint64_t latest_start = 0;  // the head, once it was attached
    std::optional<ring::Reader> ring_reader = {};
    std::vector<uint64_t> got = {};
    std::deque<Frame> held = {};
  };

  void Ask(std::function<void()> request);
  void AddReader(bool victim);
  void Finish(Process& process, ring::Word& gate, std::function<void()> work);
  void Wait(ring::Bell& bell, const std::function<ring::Readiness()>& look);
  void Verify(const Frame& frame);

  void Write();
  void Read(Process& self);
  void Release(Process& self);
  void RunDaemon();
  void RunGpus();

  Stage& stage_;
  const Options options_;
  ring::ChannelPage page_ = {};
  std::vector<ring::Slot> ring_memory_;  // for its alignment
  const ring::Ring ring_;
  ring::Seating seating_{page_};
  ring::Writer ring_writer_{ring_};
  std::vector<Memory> memories_;
  std::atomic<uint64_t> last_buffer_ = 0;

  std::deque<Process> processes_;  // the writer first
  std::atomic<size_t> started_ = 1;
  std::atomic<int> busy_ = 0;  // endpoints and requests that have not ended
  std::atomic<bool> writer_lost_ = false;
  std::atomic<bool> writer_ended_ = false;
  std::vector<std::atomic<int>> first_deliveries_;  // by sequence
  std::vector<std::atomic<int>> completions_;
  std::vector<std::atomic<int>> writable_;  // how many readers have had write access

  std::mutex mutex_;  // never held across a step
  std::deque<std::function<void()>> requests_;
};

}  // namespace bufsrv::test

#endif  // BUFSRV_TESTS_CPP_RING_WORLD_H_
