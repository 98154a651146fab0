#include "server/channel/channel.h"

#include <algorithm>

#include "common/util/clock.h"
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
  return deleted_ || (!HasOpenEndpoints() && std::ranges::none_of(writers_, has_ring));
}

absl::Status Channel::CheckRoomForWriter(Mode mode, Device device) const {
  if (mode != mode_ || device != device_) {
    return Invalid("the channel ", Quote(name_), " has the mode '", ModeName(mode_), "' on ",
                   device_.ToString(), ", and this writer has '", ModeName(mode), "' on ",
                   device.ToString(), "; give the same, or delete the channel");
  }
  if (open_writers_ + std::ssize(attaching_) >= kMaxWriters) {
    return Invalid("the channel ", Quote(name_), " has ", kMaxWriters,
                   " writers, which is the limit; close one");
  }
  if (writers_.size() >= kMaxRememberedWriters) {
    return Invalid("a reader of ", Quote(name_), " is ", kMaxRememberedWriters,
                   " writers behind, which is the limit; `bufsrv stat NAME` shows the readers");
  }
  return absl::OkStatus();
}

absl::Status Channel::CheckNoLeftovers(absl::FunctionRef<bool(const Author&)> has_ended) const {
  const auto is_lost = [](const auto& entry) { return entry.second.end == EndReason::kLost; };
  if (HasOpenEndpoints() || mode_ == Mode::kLatest ||
      (mode_ == Mode::kQueue && std::ranges::none_of(writers_, is_lost))) {
    return absl::OkStatus();
  }
  for (const auto& [id, writer] : writers_) {
    const int unread = writer.has_ring() ? ring::Backlog(RingOf(writer)) : 0;
    if (unread == 0 || !has_ended(writer.author)) continue;
    return Invalid(
        "the channel ", Quote(name_), " has ", unread, " unread frame", unread > 1 ? "s" : "",
        " of an earlier run, whose process (pid ", writer.author.process.pid(),
        ") has ended; pass reset=True to discard such frames, or reset=False to keep "
        "them, as each of several writers of one run should (C has `leftovers` for this)");
  }
  return absl::OkStatus();
}

int64_t Channel::BytesOfEndedWriters() const {
  int64_t bytes = 0;
  for (const auto& [id, writer] : writers_) {
    for (const auto& block : writer.slots) {
      if (writer.end && block) bytes += Pool::AllocationSizeFor(block->extent.size);
    }
  }
  return bytes;
}

uint64_t Channel::AddWriter(const Author& author, int64_t slot_bytes, bool resets, PagePtr page,
                            PagePtr board, std::vector<std::shared_ptr<Block>> slots) {
  maker_ = author.info;
  opened_ = MonotonicNow();
  const uint64_t id = --last_attaching_;
  const WriterRecord& writer = attaching_[id] = {.author = author,
                                                 .slot_bytes = slot_bytes,
                                                 .resets = resets,
                                                 .page = std::move(page),
                                                 .board = std::move(board),
                                                 .slots = std::move(slots)};
  const ring::Ring ring = RingOf(writer);
  for (int index = 0; index < ring.slots(); ++index) {
    ring.slot(index).buffer.Store(writer.slots[index]->id);
  }
  return id;
}

uint64_t Channel::BeginWriter(uint64_t id) {
  auto attached = attaching_.extract(id);
  if (attached.empty()) return id;
  if (attached.mapped().resets) Reset();
  if (end_is_due_ && open_writers_ == 1) {
    for (auto& [other_id, other] : writers_) other.joins_epochs |= !other.end;
  }
  // Readers count on later writers' having greater ids.
  id = ++last_writer_;
  WriterRecord& writer = writers_[id] = std::move(attached.mapped());
  writer.epoch = epoch_;
  writer.audience = seating_.attached();
  writer.awaits_first_reader = seating_.attached() == 0;
  seating_.Prepare(RingOf(writer));
  ++open_writers_;
  Announce();
  return id;
}

void Channel::EndWriter(uint64_t id, EndReason reason) {
  if (auto attached = attaching_.extract(id)) return DropRing(attached.mapped());
  const auto found = writers_.find(id);
  if (found == writers_.end() || found->second.end) return;
  WriterRecord& writer = found->second;
  const ring::Ring ring = RingOf(writer);
  ring.header().ended.Store(1);
  --open_writers_;
  last_close_ = MonotonicNow();
  // This writer kept two epochs from being separated, which cannot be undone, so report it lost.
  if (reason == EndReason::kOpenCancelled && writer.joins_epochs) reason = EndReason::kLost;
  // Without this writer the stream would have ended by now, so it ends it.
  if (reason == EndReason::kOpenCancelled && open_writers_ == 0 && end_is_due_) {
    reason = EndReason::kClosed;
  }
  if (reason != EndReason::kOpenCancelled) {
    end_is_due_ = reason == EndReason::kClosed && open_writers_ > 0;
  }
  if (open_writers_ == 0 && reason == EndReason::kClosed) ++epoch_;
  writer.end = reason;
  if (reason != EndReason::kOpenCancelled) ++ended_writers_;
  if (reason == EndReason::kOpenCancelled) {
    DropRing(writer);
    writers_.erase(found);
  } else if (mode_ == Mode::kLatest && writer.awaits_first_reader && ring::Backlog(ring) > 0) {
    // Keep only this writer's frames, or one that restarts with no reader would leave a ring each
    // time.
    for (auto& [other_id, other] : writers_) {
      if (other_id != id && other.end) other.awaits_first_reader = false;
    }
  }
  Collect();
  DropEmptySlots();
  Announce();
}

absl::StatusOr<std::optional<int64_t>> Channel::SetSlot(uint64_t id, int index, uint64_t old_id,
                                                        std::shared_ptr<Block> block) {
  const auto found = writers_.find(id);
  if (found == writers_.end() || found->second.end) {
    return absl::NotFoundError("the writer has ended, or its channel has been deleted");
  }
  WriterRecord& writer = found->second;
  if (index < 0 || index >= std::ssize(writer.slots)) return Invalid("there is no slot ", index);
  std::shared_ptr<Block>& memory = writer.slots[index];
  if (old_id != (memory != nullptr ? memory->id : 0)) return std::nullopt;
  ring::Slot& slot = RingOf(writer).slot(index);
  slot.buffer.Store(block != nullptr ? block->id : 0);
  slot.tainted.Store(block != nullptr ? 0 : 1);
  // The reader that tainted the old memory still holds it, or its death has retired it.
  if (std::exchange(memory, std::move(block)) != nullptr) last_drop_ = MonotonicNow();
  Announce();
  return writer.slot_bytes;
}

void Channel::VisitSlots(uint64_t writer, int seat,
                         absl::FunctionRef<void(uint64_t, bool)> visit) const {
  for (const auto& [id, record] : writers_) {
    if (!record.has_ring() || (writer != 0 && writer != id)) continue;
    const ring::Ring ring = RingOf(record);
    for (int index = 0; index < ring.slots(); ++index) {
      if (record.slots[index] == nullptr) continue;
      const ring::Slot& slot = ring.slot(index);
      const bool in_use =
          writer != 0 ? slot.lent.Load() != ring::kOpen || slot.written.Load() != ring::kOpen
                      : ring.reading(seat, index).Load() != ring::kOpen || slot.tainted.Load() != 0;
      visit(record.slots[index]->id, in_use);
    }
  }
}

absl::StatusOr<v1::Endpoint> Channel::AddReader(int pid, const Page& board) {
  if (std::popcount(seating_.seated()) == ring::kSeats) {
    return Invalid("the channel ", Quote(name_), " has ", ring::kSeats,
                   " readers, which is the limit; a closed one counts while it holds a frame");
  }
  const int seat = seating_.Attach(Rings(), pid);
  pids_[seat] = pid;
  uint64_t missed_writers = ended_writers_;
  uint64_t missed_frames = dropped_rings_frames_;
  for (auto& [id, writer] : writers_) {
    if (writer.awaits_first_reader || !writer.end || (mode_ == Mode::kQueue && writer.has_ring())) {
      writer.audience |= Only(seat);
      if (writer.end) --missed_writers;
    }
    if (writer.has_ring()) missed_frames += RingOf(writer).cursor(seat).Load();
    writer.awaits_first_reader = false;
  }
  v1::Endpoint endpoint = DescribeEndpoint(board);
  endpoint.set_seat(seat);
  endpoint.set_missed_writers(missed_writers);
  if (mode_ == Mode::kBroadcast) endpoint.set_missed_frames(missed_frames);
  return endpoint;
}

void Channel::EndReader(int seat, EndReason reason) {
  const std::vector<ring::Ring> rings = Rings();
  if ((seating_.attached() & Only(seat)) != 0) {
    const bool open_cancelled = reason == EndReason::kOpenCancelled;
    seating_.Detach(rings, seat, /*keep_frames=*/open_cancelled);
    last_close_ = MonotonicNow();
    for (auto& [id, writer] : writers_) {
      const bool was_owed = (writer.audience & Only(seat)) != 0;
      writer.awaits_first_reader =
          seating_.attached() == 0 && (!writer.end || (open_cancelled && was_owed));
      writer.audience &= ~Only(seat);
    }
  }
  if (reason == EndReason::kLost) Seating::Repair(rings, seat);
  Collect();
  if (DropEmptySlots()) Announce();
}

void Channel::RemoveReader(int seat) {
  EndReader(seat, EndReason::kLost);
  seating_.Vacate(seat);
}

void Channel::NoteProgress(int seat, uint64_t passed_writer) {
  if (const auto found = writers_.find(passed_writer);
      found != writers_.end() && found->second.end) {
    found->second.audience &= ~Only(seat);
  }
  Collect();
}

void Channel::Reset() {
  for (auto& [id, writer] : writers_) {
    if (!writer.end) continue;
    DropRing(writer);
    writer.awaits_first_reader = false;
  }
  Collect();
  if (writers_.empty()) ended_writers_ = dropped_rings_frames_ = 0;  // It starts afresh.
  Announce();
}

void Channel::Delete() {
  deleted_ = true;
  shared_.deleted.Store(1);
  for (auto& [id, writer] : writers_) DropRing(writer);
  for (auto& [id, writer] : attaching_) DropRing(writer);
  writers_.clear();
  attaching_.clear();
  Announce();
}

v1::SurveyResponse Channel::SurveyFor(int seat) const {
  v1::SurveyResponse survey;
  survey.set_version(version_);
  survey.set_epoch(epoch_);
  for (const auto& [id, writer] : writers_) {
    if ((writer.audience & Only(seat)) != 0) *survey.add_writers() = DescribeWriter(id, writer);
  }
  return survey;
}

v1::Channel Channel::Describe() const {
  v1::Channel out;
  out.set_name(name_);
  out.set_mode(ToWire(mode_));
  out.set_device(NameOf(device_));
  out.set_frames(dropped_rings_frames_);
  out.set_age_seconds(absl::ToDoubleSeconds(MonotonicNow() - opened_));
  if (maker_ != nullptr) *out.mutable_maker() = *maker_;
  for (const auto& [id, writer] : writers_) {
    if (!writer.has_ring()) continue;
    const v1::Writer& described = *out.add_writers() = DescribeWriter(id, writer);
    out.set_frames(out.frames() + described.sent());
    out.set_depth(out.depth() + ring::Backlog(RingOf(writer)));
    for (const auto& block : writer.slots) {
      out.set_bytes(out.bytes() + (block ? block->extent.size : 0));
    }
  }
  ring::ForEachSeat(seating_.seated(), [&, rings = Rings()](int seat) {
    v1::Channel::Reader& reader = *out.add_readers();
    reader.set_pid(pids_[seat]);
    reader.set_closed((seating_.attached() & Only(seat)) == 0);
    for (const ring::Ring& ring : rings) {
      if (!reader.closed() && mode_ != Mode::kQueue) {
        reader.set_lag(reader.lag() + ring::Backlog(ring, seat));
      }
      reader.set_held(reader.held() + ring::SlotsInUse(ring, seat));
    }
    out.set_depth(std::max(out.depth(), reader.lag()));
  });
  std::ranges::sort(*out.mutable_readers(), std::greater(), [](const v1::Channel::Reader& reader) {
    return std::tuple(reader.lag(), reader.held(), reader.pid());
  });
  return out;
}

v1::Endpoint Channel::DescribeEndpoint(const Page& board) const {
  v1::Endpoint endpoint;
  endpoint.set_mode(ToWire(mode_));
  endpoint.set_device(NameOf(device_));
  endpoint.set_page(page_->id);
  endpoint.set_board(board.id);
  return endpoint;
}

v1::Endpoint Channel::DescribeNewWriter(uint64_t id) const {
  const WriterRecord& writer = attaching_.at(id);
  v1::Endpoint endpoint = DescribeEndpoint(*writer.board);
  *endpoint.mutable_ring() = DescribeWriter(id, writer).ring();
  return endpoint;
}

ring::Ring Channel::RingOf(const WriterRecord& writer) const {
  return {shared_, writer.page->region->data(), static_cast<int>(writer.slots.size()), mode_};
}

std::vector<ring::Ring> Channel::Rings() const {
  std::vector<ring::Ring> rings;
  for (const auto& [id, writer] : writers_) {
    if (writer.has_ring()) rings.push_back(RingOf(writer));
  }
  return rings;
}

v1::Writer Channel::DescribeWriter(uint64_t id, const WriterRecord& writer) const {
  v1::Writer out;
  out.set_id(id);
  out.set_pid(writer.author.process.pid());
  if (writer.end) {
    out.set_state(writer.end == EndReason::kLost ? v1::Writer::STATE_LOST
                                                 : v1::Writer::STATE_CLOSED);
  }
  out.set_epoch(writer.epoch);
  out.set_slot_bytes(writer.slot_bytes);
  if (!writer.has_ring()) return out;
  out.mutable_ring()->set_page(writer.page->id);
  out.mutable_ring()->set_slots(static_cast<int>(writer.slots.size()));
  out.mutable_ring()->set_board(writer.board->id);
  out.set_sent(RingOf(writer).header().head.Load());
  return out;
}

void Channel::DropRing(WriterRecord& writer) {
  if (!writer.has_ring()) return;
  const ring::Ring ring = RingOf(writer);
  dropped_rings_frames_ += ring.header().head.Load();
  ring.header().gone.Store(1);
  ring.header().room.RingAgain();
  // A reader that still has a frame has a hold on that slot's memory.
  writer.slots.clear();
  writer.page.reset();
  writer.board.reset();
  last_drop_ = MonotonicNow();
}

bool Channel::DropEmptySlots() {
  bool dropped = false;
  for (auto& [id, writer] : writers_) {
    if (!writer.end || !writer.has_ring()) continue;
    const ring::Ring ring = RingOf(writer);
    for (int index = 0; index < ring.slots(); ++index) {
      if (writer.slots[index] == nullptr || seating_.IsNeeded(ring, index)) continue;
      ring.slot(index).buffer.Store(0);
      writer.slots[index].reset();
      dropped = true;
    }
  }
  if (dropped) last_drop_ = MonotonicNow();
  return dropped;
}

void Channel::Collect() {
  bool dropped = false;
  for (auto next = writers_.begin(); next != writers_.end();) {
    WriterRecord& writer = next->second;
    const bool awaited = writer.audience != 0 || writer.awaits_first_reader;
    if (writer.end && writer.has_ring() &&
        ((!awaited && mode_ != Mode::kQueue) || seating_.IsConsumed(RingOf(writer)))) {
      DropRing(writer);
      dropped = true;
    }
    next = awaited || writer.has_ring() ? std::next(next) : writers_.erase(next);
  }
  if (dropped) Announce();
}

void Channel::Announce() {
  shared_.version.Store(++version_);
  shared_.frames.RingAgain();
}

}  // namespace bufsrv::server
