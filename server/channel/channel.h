// One channel, as the daemon sees it: who is attached, and which writers each reader has yet to
// finish with. Frames never pass through here.
#ifndef BUFSRV_SERVER_CHANNEL_CHANNEL_H_
#define BUFSRV_SERVER_CHANNEL_CHANNEL_H_

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/ring/end_reason.h"
#include "common/ring/upkeep.h"
#include "server/channel/pages.h"
#include "server/memory/block.h"

namespace bufsrv::server {

inline constexpr int kMaxWriters = 64;
// Counting those that have ended, while a reader has yet to hear of it.
inline constexpr size_t kMaxRememberedWriters = 10'000;

struct RingFacts {
  uint32_t page;
  int slots;
  uint32_t board;
};

struct WriterFacts {
  uint64_t id;
  int pid;
  uint64_t epoch;
  int64_t slot_bytes;
  std::optional<EndReason> end = {};
  std::optional<RingFacts> ring = {};
  uint64_t sent = 0;
};

struct ReaderFacts {
  int pid;
  int64_t lag;
  int64_t held;
  bool closed;
};

struct Survey {
  uint64_t version;
  uint64_t epoch;
  std::vector<WriterFacts> writers;
};

struct ChannelFacts {
  std::string name;
  Mode mode;
  Device device;
  int64_t bytes = 0;
  int64_t depth = 0;
  uint64_t frames = 0;
  std::vector<WriterFacts> writers = {};
  std::vector<ReaderFacts> readers = {};  // the slowest first
};

// Not thread-safe.
class Channel {
 public:
  // Sets `last_drop` whenever it lets go of slots, which endpoints then release within moments.
  Channel(std::string name, Mode mode, Device device, PagePtr page, absl::Time& last_drop);

  const std::string& name() const { return name_; }
  Mode mode() const { return mode_; }
  Device device() const { return device_; }
  uint32_t page_id() const { return page_->id; }
  bool HasOpenEndpoints() const { return open_writers_ > 0 || seating_.attached() != 0; }
  // Whether it is deleted, or has neither a frame nor an open endpoint.
  bool IsOver() const;

  absl::Status CheckRoomForWriter(Mode mode, Device device) const;
  // `page` has Ring::BytesFor() that many slots. Returns the writer's id.
  uint64_t AddWriter(int pid, int64_t slot_bytes, PagePtr page, PagePtr board,
                     std::vector<std::shared_ptr<Block>> slots);
  void EndWriter(uint64_t id, EndReason reason);
  // Gives an open writer's slot other memory, or none. Returns the writer's slot_bytes.
  absl::StatusOr<int64_t> SetSlot(uint64_t id, int index, std::shared_ptr<Block> block);

  // Returns its seat.
  absl::StatusOr<int> AddReader(int pid);
  void EndReader(int seat, EndReason reason);
  // The reader has ended, and will never touch the pages again.
  void RemoveReader(int seat);
  // The reader has got further with writers that have ended. `passed_writer` may be 0.
  void NoteProgress(int seat, uint64_t passed_writer);

  // Discards the frames of writers that have ended.
  void Reset();
  void Delete();

  Survey SurveyFor(int seat) const;
  ChannelFacts Facts() const;

 private:
  // A writer's writer in the stream, which outlasts the writer.
  struct WriterRecord {
    WriterFacts facts;
    PagePtr page;
    PagePtr board;
    std::vector<std::shared_ptr<Block>> slots;  // empty once the ring is dropped
    ring::Seats audience;                       // the readers that have yet to report its end
    bool unclaimed;                             // it waits for the first reader to come

    bool has_ring() const { return !slots.empty(); }
  };

  ring::Ring RingOf(const WriterRecord& writer) const;
  std::vector<ring::Ring> Rings() const;
  WriterFacts FactsOf(const WriterRecord& writer) const;
  void DropRing(WriterRecord& writer);
  // Drops the rings and the parts that nobody needs.
  void Collect();
  // Makes the endpoints look again.
  void Announce();

  const std::string name_;
  const Mode mode_;
  const Device device_;
  const PagePtr page_;
  ring::ChannelPage& shared_;
  absl::Time& last_drop_;
  ring::Seating seating_;
  std::array<int, ring::kSeats> pids_ = {};
  std::map<uint64_t, WriterRecord> writers_;  // by writer
  uint64_t last_writer_ = 0;
  int open_writers_ = 0;
  bool end_is_due_ = false;  // The last writer to leave has closed, while others were open.
  uint64_t dropped_rings_frames_ = 0;
  uint64_t epoch_ = 0;
  uint64_t version_ = 0;
  bool deleted_ = false;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_CHANNEL_CHANNEL_H_
