#include "tests/cpp/ring_world.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace bufsrv::test {
namespace {

using ring::Readiness;

// The writer; a reader that stays; one that may be killed; and one that comes after that.
constexpr uint32_t kProcesses = 4;

}  // namespace

RingWorld::RingWorld(Stage& stage, Options options)
    : stage_(stage),
      options_(options),
      ring_memory_(ring::Ring::BytesFor(options.slots) / sizeof(ring::Slot) -
                   options.slots * ring::Ring::kDescriptionBytes / sizeof(ring::Slot)),
      ring_(page_, reinterpret_cast<std::byte*>(ring_memory_.data()), options.slots, options.mode),
      memories_(1 + 3 * options.slots + 2 * options.frames),
      first_deliveries_(options.frames),
      completions_(options.frames),
      writable_(options.frames) {
  for (uint32_t id = 1; id <= kProcesses; ++id) {
    Process& process = processes_.emplace_back(id, std::mt19937(options.seed * kProcesses + id));
    ring_writer_.boards().Add(id, {std::shared_ptr<void>(), &process.board});
  }
  for (int slot = 0; slot < options.slots; ++slot) ring_.slot(slot).buffer.Store(++last_buffer_);
  seating_.Prepare(ring_);
}

void RingWorld::Start() {
  const auto end_writer = [this](bool lost) {
    processes_[0].dead = lost;
    Ask([this, lost] {
      ring_.header().ended.Store(1);
      writer_lost_ = lost;
      writer_ended_ = true;
      page_.frames.RingAgain();
    });
    --busy_;
  };
  ++busy_;
  AddReader(false);
  AddReader(!options_.victim_writes);
  stage_.Start([=, this] { Write(), end_writer(false); }, options_.victim_writes,
               [=] { end_writer(true); });
  stage_.Start([this] { RunDaemon(); }, false, nullptr);
  stage_.Start([this] { RunGpus(); }, false, nullptr);
}

void RingWorld::Ask(std::function<void()> request) {
  ++busy_;
  const std::scoped_lock lock(mutex_);
  requests_.push_back(std::move(request));
}

void RingWorld::AddReader(bool victim) {
  Process& self = processes_[started_++];
  ++busy_;
  Ask([this, &self] {
    const int seat = seating_.Attach({&ring_, 1}, static_cast<int>(self.id));
    self.latest_start = ring_.header().head.Load();
    self.ring_reader.emplace(ring_, seat)
        .boards()
        .Add(1, {std::shared_ptr<void>(), &processes_[0].board});
    self.seat = seat;
  });
  const auto killed = [this, &self] {
    self.dead = true;
    Ask([this, &self] {
      seating_.Detach({&ring_, 1}, self.seat, /*keep_frames=*/false);
      ring::Seating::Repair({&ring_, 1}, self.seat);
      seating_.Vacate(self.seat);
      AddReader(false);
    });
    --busy_;
  };
  stage_.Start([this, &self] { Read(self), --busy_; }, victim, killed);
}

// Does the work and opens the gate, now or later on the process's GPU.
void RingWorld::Finish(Process& process, ring::Word& gate, std::function<void()> work) {
  if (process.random() % 2 == 0) {
    std::exchange(work, nullptr)();
    gate.Store(ring::kOpen);
  } else {
    const uint32_t mark = ++process.last_mark;
    gate.Store(ring::PendingGate(process.id, mark));
    ++process.unfinished;
    ++busy_;
    const std::scoped_lock lock(mutex_);
    process.queued.push_back({std::move(work), &gate, mark});
  }
  ring_.header().room.Ring();
}

// As an endpoint does, but with no time limit on a sleep, so that a missed ring is a hang.
void RingWorld::Wait(ring::Bell& bell, const std::function<Readiness()>& look) {
  for (;;) {
    const uint32_t heard = bell.Listen();
    const Readiness readiness = look();
    if (readiness == Readiness::kReady) return;
    do {
      stage_.Yield();
    } while (readiness == Readiness::kNothing && !bell.HasRung(heard));
  }
}

void RingWorld::Verify(const Frame& frame) {
  const Memory& memory = memories_[frame.buffer];
  EXPECT_EQ(memory.first, frame.sequence + 1) << "a torn frame";
  EXPECT_EQ(memory.second, frame.sequence + 1) << "a torn frame";
}

void RingWorld::Write() {
  Process& self = processes_[0];
  for (uint64_t sequence = 0; sequence < completions_.size();) {
    int index = 0;
    Wait(ring_.header().room, [&] {
      const ring::Writer::Vacancy vacancy = ring_writer_.Acquire();
      index = vacancy.slot;
      return vacancy.readiness;
    });
    ring::Slot& slot = ring_.slot(index);
    if (slot.tainted.Load() != 0) {
      slot.buffer.Store(++last_buffer_);
      slot.tainted.Store(0);
    }
    Memory* const memory = &memories_[slot.buffer.Load()];
    memory->first = sequence + 1;
    // Sometimes the loan is discarded.
    if (self.random() % 8 != 0) {
      Finish(self, slot.written, [memory] { memory->second = memory->first; });
      EXPECT_EQ(ring_writer_.Publish(index), sequence++);
      page_.frames.Ring();
    }
    slot.lent.Store(ring::kOpen);
  }
  while (self.unfinished > 0) stage_.Yield();
}

void RingWorld::Release(Process& self) {
  const Frame* const frame = &self.held.front();
  // A small capture, so that a killed actor has nothing on the heap.
  const uint64_t packed = frame->sequence << 16 | frame->buffer;
  Finish(self, ring_.reading(self.seat, frame->slot), [this, packed] {
    Verify({0, packed >> 16, packed & 0xffff});
    ++completions_[packed >> 16];
  });
  if (options_.mode == Mode::kQueue) ring::Acknowledge(ring_, self.seat, frame->slot);
  self.held.pop_front();
}

void RingWorld::Read(Process& self) {
  while (self.seat < 0) stage_.Yield();
  for (;;) {
    ring::Offer offer;
    Wait(page_.frames, [&] {
      const bool ended = writer_ended_;
      offer = self.ring_reader->Peek(ended && writer_lost_);
      if (offer.readiness == Readiness::kReady) return Readiness::kReady;
      while (!self.held.empty()) Release(self);
      if (!ended || offer.readiness != Readiness::kNothing) return offer.readiness;
      if (options_.mode != Mode::kQueue) return Readiness::kReady;
      self.ring_reader->BecomeIdle();
      return self.ring_reader->AwaitOthers();
    });
    if (offer.readiness != Readiness::kReady || !self.ring_reader) return;
    const Frame frame = {offer.slot, offer.sequence, ring_.slot(offer.slot).buffer.Load()};
    if (!self.ring_reader->Take(offer)) {
      ring_.header().room.Ring();
      continue;
    }
    Verify(frame);
    if (options_.mode == Mode::kBroadcast) {
      EXPECT_EQ(writable_[frame.sequence], 0) << "another reader may have changed the frame";
      if (!self.ring_reader->IsShared(offer)) ++writable_[frame.sequence];
    }
    if (options_.mode == Mode::kQueue && self.random() % 4 == 0) {
      if (!offer.redelivered()) ++first_deliveries_[frame.sequence];
      ring::GiveBack(ring_, self.seat, frame.slot);
      continue;
    }
    self.got.push_back(frame.sequence);
    self.held.push_back(frame);
    if (!offer.redelivered()) ++first_deliveries_[frame.sequence];
    while (self.held.size() > self.random() % 3) Release(self);
  }
}

void RingWorld::RunDaemon() {
  while (busy_ > 0) {
    std::function<void()> request;
    if (const std::scoped_lock lock(mutex_); !requests_.empty()) {
      request = std::move(requests_.front());
      requests_.pop_front();
    }
    if (request) request(), --busy_;
    stage_.Yield();
  }
}

void RingWorld::RunGpus() {
  std::mt19937 random(options_.seed);
  while (busy_ > 0) {
    stage_.Yield();
    Process& process = processes_[random() % kProcesses];
    Work work = {};
    if (const std::scoped_lock lock(mutex_); !process.queued.empty()) {
      work = std::move(process.queued.front());
      process.queued.pop_front();
    }
    if (!work.run) continue;
    // A killed process's kernels may go on, or not.
    if (!process.dead || options_.seed % 2 == 0) {
      work.run();
      process.board.words[work.mark % ring::Board::kWords] = work.mark;
    }
    if (!process.dead) work.gate->Replace(ring::PendingGate(process.id, work.mark), ring::kOpen);
    --process.unfinished;
    --busy_;
  }
}

void RingWorld::CheckOutcome() {
  const uint64_t head = ring_.header().head.Load();
  EXPECT_TRUE(writer_lost_ || head == completions_.size());
  // A lost writer's frames whose gate is still pending may have come, or not.
  std::vector<uint64_t> due;
  for (uint64_t sequence = 0; sequence < head; ++sequence) {
    const ring::Slot& slot = ring_.slot(ring_.SlotOf(sequence));
    if (slot.number.Load() != sequence + 1 || slot.written.Load() == ring::kOpen) {
      due.push_back(sequence);
    }
  }
  for (size_t index = 1; index < started_; ++index) {
    const Process& reader = processes_[index];
    // The slots that a dead reader held are never written again.
    if (reader.dead && reader.held.size() > 1) Verify(reader.held.back());
    if (reader.dead || options_.mode == Mode::kQueue) continue;
    EXPECT_EQ(std::ranges::adjacent_find(reader.got, std::greater_equal()), reader.got.end());
    for (const uint64_t sequence : due) {
      const bool owed =
          options_.mode == Mode::kBroadcast
              ? index == 1 || sequence >= reader.latest_start
              : !writer_lost_ && sequence == head - 1 && (index == 1 || reader.latest_start < head);
      EXPECT_TRUE(!owed || std::ranges::binary_search(reader.got, sequence))
          << "reader " << index << " missed frame " << sequence;
    }
  }
  for (const uint64_t sequence : options_.mode == Mode::kQueue ? due : std::vector<uint64_t>()) {
    EXPECT_GE(completions_[sequence], 1) << "frame " << sequence << " is lost";
    EXPECT_LE(first_deliveries_[sequence], 1) << "frame " << sequence << " came twice, unflagged";
  }
  EXPECT_TRUE(seating_.IsConsumed(ring_) || (options_.mode == Mode::kLatest && writer_lost_));
  for (int slot = 0; slot < options_.slots && !writer_lost_; ++slot) {
    EXPECT_EQ(ring_writer_.Acquire().readiness, Readiness::kReady) << "the ring has shrunk";
  }
}

}  // namespace bufsrv::test
