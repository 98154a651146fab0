#include "server/channel/channel.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "common/util/status.h"
#include "common/util/text.h"

namespace bufsrv::server {

using ring::Only;
using ring::Seating;

Channel::Channel(std::string name, Mode mode, Device device, PagePtr page, absl::Time& last_drop)
    : name_(std::move(name)),
      mode_(mode),
      device_(device),
      page_(std::move(page)),
      shared_(*reinterpret_cast<ring::ChannelPage*>(page_->region->data())),
      last_drop_(last_drop),
      seating_(shared_) {}

bool Channel::IsOver() const {
  const auto has_ring = [](const auto& entry) { return entry.second.has_ring(); };
  return deleted_ || (!HasOpenEndpoints() && std::ranges::none_of(parts_, has_ring));
}

absl::Status Channel::CheckRoomForWriter(Mode mode, Device device) const {
  if (mode != mode_ || device != device_) {
    return Invalid("the channel ", Quote(name_), " has the mode '", ModeName(mode_), "' on ",
                   device_.ToString(), ", and this writer has '", ModeName(mode), "' on ",
                   device.ToString(), "; give the same, or delete the channel");
  }
  if (open_writers_ >= kMaxWriters) {
    return Invalid("the channel ", Quote(name_), " has ", kMaxWriters,
                   " writers, which is the limit; close one");
  }
  if (parts_.size() >= kMaxRememberedWriters) {
    return Invalid("a reader of ", Quote(name_), " is ", kMaxRememberedWriters,
                   " writers behind, which is the limit; `bufsrv ls` shows the readers");
  }
  return absl::OkStatus();
}

uint64_t Channel::AddWriter(int pid, int64_t slot_bytes, PagePtr page, PagePtr board,
                            std::vector<std::shared_ptr<Block>> slots) {
  const uint64_t id = ++last_writer_;
  Part& part = parts_[id] = {.facts = {id, pid, epoch_, slot_bytes},
                             .page = std::move(page),
                             .board = std::move(board),
                             .slots = std::move(slots),
                             .audience = seating_.attached(),
                             .unclaimed = seating_.attached() == 0};
  const ring::Ring ring = RingOf(part);
  for (int index = 0; index < ring.slots(); ++index) {
    ring.slot(index).buffer.Store(part.slots[index]->id);
  }
  seating_.Prepare(ring);
  ++open_writers_;
  Announce();
  return id;
}

void Channel::EndWriter(uint64_t id, Parting parting) {
  const auto found = parts_.find(id);
  if (found == parts_.end() || found->second.facts.end) return;
  Part& part = found->second;
  const ring::Ring ring = RingOf(part);
  ring.header().ended.Store(1);
  --open_writers_;
  // Without this writer the stream would have ended by now, so it ends it.
  if (parting == Parting::kWithdrawn && open_writers_ == 0 && end_is_due_) {
    parting = Parting::kClosed;
  }
  if (parting != Parting::kWithdrawn) {
    end_is_due_ = parting == Parting::kClosed && open_writers_ > 0;
  }
  if (open_writers_ == 0 && parting == Parting::kClosed) ++epoch_;
  part.facts.end = parting;
  if (parting == Parting::kWithdrawn) {
    DropRing(part);
    parts_.erase(found);
  } else if (mode_ == Mode::kLatest && part.unclaimed && ring::Backlog(ring) > 0) {
    // Or a writer that restarts with nobody reading would leave a ring each time.
    for (auto& [other_id, other] : parts_) {
      if (other_id != id && other.facts.end) other.unclaimed = false;
    }
  }
  Collect();
  Announce();
}

absl::StatusOr<int64_t> Channel::SetSlot(uint64_t id, int index, std::shared_ptr<Block> block) {
  const auto found = parts_.find(id);
  if (found == parts_.end() || found->second.facts.end) {
    return absl::NotFoundError("the writer has ended, or its channel has been deleted");
  }
  Part& part = found->second;
  if (index < 0 || index >= std::ssize(part.slots)) return Invalid("there is no slot ", index);
  ring::Slot& slot = RingOf(part).slot(index);
  slot.buffer.Store(block != nullptr ? block->id : 0);
  slot.tainted.Store(block != nullptr ? 0 : 1);
  if (const auto old = std::exchange(part.slots[index], std::move(block))) {
    old->retire = true;
    last_drop_ = absl::Now();
  }
  Announce();
  return part.facts.slot_bytes;
}

absl::StatusOr<int> Channel::AddReader(int pid) {
  if (std::popcount(seating_.seated()) == ring::kSeats) {
    return Invalid("the channel ", Quote(name_), " has ", ring::kSeats,
                   " readers, which is the limit; a closed one counts while it holds a frame");
  }
  const int seat = seating_.Attach(Rings(), pid);
  pids_[seat] = pid;
  for (auto& [id, part] : parts_) {
    if (part.unclaimed || !part.facts.end || (mode_ == Mode::kQueue && part.has_ring())) {
      part.audience |= Only(seat);
    }
    part.unclaimed = false;
  }
  return seat;
}

void Channel::EndReader(int seat, Parting parting) {
  const std::vector<ring::Ring> rings = Rings();
  if ((seating_.attached() & Only(seat)) != 0) {
    const bool withdrawn = parting == Parting::kWithdrawn;
    seating_.Detach(rings, seat, /*keep_frames=*/withdrawn);
    for (auto& [id, part] : parts_) {
      const bool was_owed = (part.audience & Only(seat)) != 0;
      part.unclaimed = seating_.attached() == 0 && (!part.facts.end || (withdrawn && was_owed));
      part.audience &= ~Only(seat);
    }
  }
  if (parting == Parting::kLost) Seating::Repair(rings, seat);
  Collect();
}

void Channel::RemoveReader(int seat) {
  EndReader(seat, Parting::kLost);
  seating_.Vacate(seat);
}

void Channel::NoteProgress(int seat, uint64_t passed_writer) {
  if (const auto found = parts_.find(passed_writer);
      found != parts_.end() && found->second.facts.end) {
    found->second.audience &= ~Only(seat);
  }
  Collect();
}

void Channel::Reset() {
  for (auto& [id, part] : parts_) {
    if (!part.facts.end) continue;
    DropRing(part);
    part.unclaimed = false;
  }
  Collect();
  Announce();
}

void Channel::Delete() {
  deleted_ = true;
  shared_.deleted.Store(1);
  for (auto& [id, part] : parts_) DropRing(part);
  parts_.clear();
  Announce();
}

Survey Channel::SurveyFor(int seat) const {
  Survey survey = {version_, epoch_, {}};
  for (const auto& [id, part] : parts_) {
    if ((part.audience & Only(seat)) != 0) survey.writers.push_back(FactsOf(part));
  }
  return survey;
}

ChannelFacts Channel::Facts() const {
  ChannelFacts facts = {name_, mode_, device_};
  for (const auto& [id, part] : parts_) {
    if (part.has_ring()) facts.writers.push_back(FactsOf(part));
    for (const auto& block : part.slots) facts.bytes += block ? block->extent.size : 0;
  }
  const std::vector<ring::Ring> rings = Rings();
  facts.frames = dropped_rings_frames_;
  for (const WriterFacts& writer : facts.writers) facts.frames += writer.sent;
  for (const ring::Ring& ring : rings) facts.depth += ring::Backlog(ring);
  ring::ForEachSeat(seating_.seated(), [&](int seat) {
    ReaderFacts reader = {pids_[seat], 0, 0, (seating_.attached() & Only(seat)) == 0};
    for (const ring::Ring& ring : rings) {
      if (!reader.closed && mode_ != Mode::kQueue) reader.lag += ring::Backlog(ring, seat);
      reader.held += ring::Held(ring, seat);
    }
    facts.depth = std::max(facts.depth, reader.lag);
    facts.readers.push_back(reader);
  });
  std::ranges::sort(facts.readers, std::greater(), [](const ReaderFacts& reader) {
    return std::tuple(reader.lag, reader.held, reader.pid);
  });
  return facts;
}

ring::Ring Channel::RingOf(const Part& part) const {
  return {shared_, part.page->region->data(), static_cast<int>(part.slots.size()), mode_};
}

std::vector<ring::Ring> Channel::Rings() const {
  std::vector<ring::Ring> rings;
  for (const auto& [id, part] : parts_) {
    if (part.has_ring()) rings.push_back(RingOf(part));
  }
  return rings;
}

WriterFacts Channel::FactsOf(const Part& part) const {
  WriterFacts facts = part.facts;
  if (part.has_ring()) {
    facts.ring = {part.page->id, static_cast<int>(part.slots.size()), part.board->id};
    facts.sent = RingOf(part).header().head.Load();
  }
  return facts;
}

void Channel::DropRing(Part& part) {
  if (!part.has_ring()) return;
  const ring::Ring ring = RingOf(part);
  dropped_rings_frames_ += ring.header().head.Load();
  ring.header().gone.Store(1);
  ring.header().room.RingAgain();
  // A frame that is still held keeps its own share of its slot.
  part.slots.clear();
  part.page.reset();
  part.board.reset();
  last_drop_ = absl::Now();
}

void Channel::Collect() {
  bool dropped = false;
  for (auto next = parts_.begin(); next != parts_.end();) {
    Part& part = next->second;
    const bool awaited = part.audience != 0 || part.unclaimed;
    if (part.facts.end && part.has_ring() &&
        ((!awaited && mode_ != Mode::kQueue) || seating_.IsDrained(RingOf(part)))) {
      DropRing(part);
      dropped = true;
    }
    next = awaited || part.has_ring() ? std::next(next) : parts_.erase(next);
  }
  if (dropped) Announce();
}

void Channel::Announce() {
  shared_.version.Store(++version_);
  shared_.frames.RingAgain();
}

}  // namespace bufsrv::server
