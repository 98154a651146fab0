// The ring's protocol, with an endpoint paused or killed at each of its steps.
#include <ucontext.h>

#include <list>
#include <thread>

#include "common/ring/description.h"
#include "tests/cpp/ring_world.h"
#include "tests/cpp/support.h"

namespace bufsrv {
namespace {

thread_local std::function<void()>* on_step = nullptr;

}  // namespace

void ring::Step() {
  if (on_step != nullptr) (*on_step)();
}

namespace test {
namespace {

// One thread, and a seeded choice of who takes the next steps.
class Fibers final : public Stage {
 public:
  Fibers(uint32_t seed, int stop_at, bool kill) : random_(seed), stop_at_(stop_at), kill_(kill) {}

  void Start(std::function<void()> actor, bool victim, std::function<void()> killed) override {
    static thread_local Fibers* self = nullptr;
    self = this;
    Fiber& fiber = fibers_.emplace_back(std::move(actor), std::move(killed), victim);
    getcontext(&fiber.context);
    fiber.context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_flags = 0, .ss_size = kStackBytes};
    fiber.context.uc_link = &scheduler_;
    makecontext(&fiber.context, [] { self->current_->actor(), self->current_->ended = true; }, 0);
  }

  void Yield() override { swapcontext(&current_->context, &scheduler_); }

  // False on a hang.
  bool Run() {
    std::function<void()> step = [this] { Step(); };
    for (; turn_ < 200'000; ++turn_) {
      std::vector<Fiber*> ready;
      for (Fiber& fiber : fibers_) {
        if (!fiber.ended) ready.push_back(&fiber);
      }
      if (ready.empty()) return true;
      current_ = ready[random_() % ready.size()];
      if (current_->victim && turn_ < paused_until_) continue;
      steps_left_ = 1 << random_() % 6;
      on_step = &step;
      swapcontext(&scheduler_, &current_->context);
      on_step = nullptr;
      if (current_->victim && kill_ && stopped()) current_->killed();
    }
    return false;
  }

  bool stopped() const { return victim_steps_ > stop_at_; }

 private:
  static constexpr size_t kStackBytes = 128 << 10;
  struct Fiber {
    std::function<void()> actor;
    std::function<void()> killed;
    bool victim;
    bool ended = false;
    ucontext_t context = {};
    std::unique_ptr<char[]> stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  };

  void Step() {
    if (current_->victim && victim_steps_++ == stop_at_) {
      current_->ended = kill_;
      paused_until_ = turn_ + 1000;  // time for the others to go round the ring
      steps_left_ = 0;
    }
    if (steps_left_-- <= 0) Yield();
  }

  std::mt19937 random_;
  const int stop_at_;
  const bool kill_;
  std::list<Fiber> fibers_;
  Fiber* current_ = nullptr;
  ucontext_t scheduler_ = {};
  int turn_ = 0;
  int steps_left_ = 0;
  int victim_steps_ = 0;
  int paused_until_ = 0;
};

// Real threads, for ThreadSanitizer.
class Threads final : public Stage {
 public:
  explicit Threads(int kill_at) : kill_at_(kill_at) {}

  void Start(std::function<void()> actor, bool victim, std::function<void()> killed) override {
    const std::scoped_lock lock(mutex_);
    threads_.emplace_back([=, this, actor = std::move(actor), killed = std::move(killed)] {
      struct Killed : std::exception {};
      int steps = 0;
      std::function<void()> step = [&] {
        if (steps++ == kill_at_) throw Killed();
      };
      on_step = victim ? &step : nullptr;
      try {
        actor();
      } catch (const Killed&) {
        killed();
      }
    });
  }

  void Yield() override { std::this_thread::yield(); }

  void Join() {
    for (;;) {
      std::jthread thread;  // joined after the lock has gone
      const std::scoped_lock lock(mutex_);
      if (threads_.empty()) return;
      thread = std::move(threads_.front());
      threads_.pop_front();
    }
  }

 private:
  const int kill_at_;
  std::mutex mutex_;
  std::deque<std::jthread> threads_;
};

class RingTest : public testing::TestWithParam<std::tuple<Mode, bool>> {
 protected:
  static RingWorld::Options OptionsFor(uint32_t seed, int frames) {
    const auto [mode, victim_writes] = GetParam();
    return {mode, static_cast<int>(1 + seed / 2 % 3), frames, victim_writes, seed};
  }

  static void StopAtEachStep(bool kill) {
    int stops = 0;
    for (int seed = 0; seed < Rounds(12); ++seed) {
      for (int step = 0; !HasFailure(); ++step, ++stops) {
        SCOPED_TRACE(testing::Message() << "seed " << seed << ", step " << step);
        Fibers fibers(seed, step, kill);
        RingWorld world(fibers, OptionsFor(seed, 7));
        world.Start();
        ASSERT_TRUE(fibers.Run()) << "a hang";
        world.CheckOutcome();
        if (!fibers.stopped()) break;
      }
    }
    EXPECT_GT(stops, 50 * Rounds(12));
  }
};

TEST_P(RingTest, AnEndpointIsKilledAtEachStep) { StopAtEachStep(/*kill=*/true); }

TEST_P(RingTest, AnEndpointIsPausedAtEachStep) { StopAtEachStep(/*kill=*/false); }

TEST_P(RingTest, RunsOnThreads) {
  for (int seed = 0; seed < Rounds(24) && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Threads threads(static_cast<int>(std::mt19937(seed)() % 5000));
    RingWorld world(threads, OptionsFor(seed, 300));
    world.Start();
    threads.Join();
    world.CheckOutcome();
  }
}

INSTANTIATE_TEST_SUITE_P(, RingTest,
                         testing::Combine(testing::Values(Mode::kBroadcast, Mode::kQueue,
                                                          Mode::kLatest),
                                          testing::Bool()),
                         [](const auto& info) {
                           return std::string(ModeName(std::get<0>(info.param))) +
                                  (std::get<1>(info.param) ? "_writer" : "_reader");
                         });

TEST(DescriptionTest, TheLargestFitsAndComesBack) {
  std::vector<Field> fields;
  fields.reserve(ring::kMaxFrameArrays);
  for (size_t index = 0; index < ring::kMaxFrameArrays; ++index) {
    fields.push_back({std::string(kMaxNameBytes, static_cast<char>('A' + index)), Dims(kMaxRank, 1),
                      DType::kComplex128});
  }
  Metadata metadata;
  for (int index = 0; index < 2048; ++index) {
    metadata[{static_cast<char>('0' + index / 64), static_cast<char>('0' + index % 64)}];
  }
  std::vector<std::byte> bytes(ring::Ring::kDescriptionBytes);
  Must(ring::Description::Of(fields, metadata)).Write(bytes);
  const ring::Description read = Must(ring::Description::Read(bytes));
  EXPECT_EQ(read.metadata, metadata);
  EXPECT_EQ(read.payload(), 32 * 16);
  EXPECT_LE(read.layout.nbytes(), read.payload() + ring::kMaxPadding);
  EXPECT_EQ(read.table->Find(fields.back().key)->offset(), 31 * 256);
}

TEST(DescriptionTest, DamageIsRefusedOrReadAsSomeValidFrame) {
  std::vector<std::byte> good(200);
  Must(ring::Description::Of({{"a", {2, 3}, DType::kInt8}, {"b", {}, DType::kFloat64}},
                             {{"k", "v"}}))
      .Write(good);
  std::mt19937 random(Rounds(1));
  int refused = 0;
  for (int round = 0; round < Rounds(2000); ++round) {
    std::vector<std::byte> bytes = good;
    bytes[random() % 50] = static_cast<std::byte>(random());
    const auto read = ring::Description::Read(bytes);
    refused += read.ok() ? 0 : 1;
    EXPECT_TRUE(!read.ok() || read->payload() <= read->layout.nbytes());
  }
  EXPECT_GT(refused, Rounds(2000) / 4);
}

}  // namespace
}  // namespace test
}  // namespace bufsrv
