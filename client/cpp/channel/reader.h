#ifndef BUFSRV_CLIENT_CPP_CHANNEL_READER_H_
#define BUFSRV_CLIENT_CPP_CHANNEL_READER_H_

#include <map>
#include <memory>
#include <optional>

#include "bufsrv/channel.h"
#include "client/cpp/channel/endpoint.h"
#include "client/cpp/channel/slot_use.h"
#include "common/ring/reader.h"

namespace bufsrv::internal {

// What a Reader points to. It has a seat on the channel, maps each writer's ring, and merges them
// into one stream of frames, ends and losses. Each call is the Reader's of that name, and is
// thread-safe.
class ReaderImpl final : public Endpoint {
 public:
  static absl::StatusOr<Reader> Open(std::shared_ptr<Session> session, const std::string& name,
                                     const ReaderOptions& options,
                                     const Interruption& interruption);
  ReaderImpl(std::string name, const std::shared_ptr<Attachment>& attachment,
             const v1::Endpoint& facts, const ReaderOptions& options);

  // While a Waiting exists, the reader counts as waiting for a frame. Another reader that has
  // returned a frame to the queue then leaves that frame to this one.
  class Waiting {
   public:
    explicit Waiting(ReaderImpl& reader);
    Waiting(Waiting&&) = delete;
    ~Waiting();

   private:
    ReaderImpl& reader_;
  };
  // Why the stream is looked at. kWait and kTake are the program's own calls, which acknowledge the
  // frames that it has dropped. kPeek does not, and gives kReady while there is such a frame.
  enum class Intent : uint8_t { kPeek, kWait, kTake };

  absl::StatusOr<Frame> Recv(const RecvOptions& options);
  absl::StatusOr<bool> Wait(absl::Duration timeout);
  absl::StatusOr<int> Descriptor();
  // Like Recv() with no wait, but gives nothing in place of DeadlineExceeded. Unless it `may_ask`
  // the daemon, it also gives nothing if it would have to.
  absl::StatusOr<std::optional<Frame>> TryRecv(Stream stream, bool may_ask);
  absl::StatusOr<ring::Readiness> Peek() override { return Peek(Intent::kPeek, /*may_ask=*/true); }
  absl::StatusOr<ring::Readiness> Peek(Intent intent, bool may_ask);
  // While it is `forced`, Peek() and the descriptor say that the reader is ready.
  void ForceReady(bool forced);
  uint64_t dropped() const { return dropped_; }
  // Null unless it reads a queue.
  UnackedFrames* unacked() const { return unacked_.get(); }
  // Lets the queue end for other readers, though this one has unacknowledged frames.
  void BecomeIdle();
  // Ends a reader that the program has not closed. Never blocks.
  void Drop();

 private:
  // What this reader knows of one writer.
  struct Input {
    v1::Writer writer;                      // as the daemon last described it
    std::shared_ptr<MappedRing> ring = {};  // both are unset once it is gone
    std::unique_ptr<ring::Reader> ring_reader = {};
    ring::Offer offer = {};  // from the last look
    bool loss_reported = false;
    // The reader has got past this writer's end. In a queue the entry stays, since frames may
    // return.
    bool passed = false;
  };
  // What comes next in the stream.
  struct Next {
    // kAgain means that the stream has moved on to another epoch.
    enum Kind : uint8_t { kNothing, kPending, kFrame, kLoss, kEnd, kAgain };
    Kind kind = kNothing;
    Input* input = nullptr;
  };
  // A frame that has been taken.
  struct Taken {
    SlotUse use;
    ring::Offer offer;
    int writer_pid;
    bool is_shared;
  };

  void Prune() override;
  void OnEnd(EndReason reason) override;
  std::vector<std::shared_ptr<MappedRing>> Rings();

  // Learns of writers that have come or ended, and maps their memory.
  absl::Status Refresh(const Attachment& attachment, const Interruption& interruption);
  // Refresh(), but gives false if the daemon is silent, so that known writers' frames go on coming.
  absl::StatusOr<bool> TryRefresh(const Attachment& attachment);
  // Asks the daemon for the writers' states, and maps the rings of new ones.
  absl::Status FetchWriters(const Attachment& attachment, const Interruption& interruption);

  // Looks for what comes next. With kTake, it takes that: a frame goes to `taken`, and the end of
  // the stream or a lost writer is returned as a failure.
  absl::StatusOr<ring::Readiness> Look(const std::shared_ptr<Attachment>& attachment, Intent intent,
                                       std::optional<Taken>* taken = nullptr, bool may_ask = true);
  // The part of Look() that all modes share. It neither acknowledges frames nor reports their
  // failures.
  absl::StatusOr<ring::Readiness> LookAtRings(const std::shared_ptr<Attachment>& attachment,
                                              Intent intent, std::optional<Taken>* taken,
                                              bool may_ask);
  // For a queue's reader that has reached the end of `epoch`: kReady once no other is at work.
  ring::Readiness AwaitOthers(uint64_t epoch) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  ring::Seats AtWork() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void BecomeIdleLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Tells other readers which epoch this one waits in, if it does.
  void ShowWaiting();
  // Wakes whatever waits for this reader, so that the program asks for a frame, which acknowledges
  // the dropped one.
  void OnFrameDropped();
  absl::StatusOr<Frame> MakeFrame(Taken taken, Stream stream);
  // If there is a descriptor, makes it readable or not, according to a fresh look. It never asks
  // the daemon. With `has_failed`, the reader counts as ready.
  ring::Readiness SyncDescriptor(bool has_failed = false);
  // Calls SyncDescriptor() after a receive, and has the descriptor's watch listen to the bell
  // again.
  void UpdateDescriptor();
  Next FindNext(const Attachment& attachment) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Takes the frame that FindNext() has just found. False if that frame has gone meanwhile.
  bool Take(Input& input) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Sets `passed` for the writers of `epoch` that have ended and have no frame left for this
  // reader, and tells the daemon.
  void PassEndedWriters(const Attachment& attachment, uint64_t epoch)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool UsesEverySlot();
  // For a timeout's message: what keeps a stream with no open writer from ending, if anything.
  std::string ExplainMissingEnd();

  const int seat_;
  const Mode mode_;
  const uint64_t expected_writers_;         // ReaderOptions::writers, or 0
  std::shared_ptr<UnackedFrames> unacked_;  // set when it is opened
  std::atomic<int> waiting_ = 0;            // how many Waiting objects there are
  std::atomic<uint64_t> dropped_ = 0;
  std::atomic<uint64_t> refreshed_version_ = UINT64_MAX;  // of the page

  std::atomic<bool> is_forced_ready_ = false;

  // What Descriptor() has made: an eventfd, and the watch that keeps it up to date.
  struct Selectable {
    const Fd event;
    const Watch watch;
    std::atomic<bool> was_raised = false;  // by OnFrameDropped(), which takes no lock
    Mutex mutex = {};  // covers each look, so that an earlier one cannot overrule a later one
    bool is_readable ABSL_GUARDED_BY(mutex) = false;
  };
  std::atomic<Selectable*> selectable_ = nullptr;  // `kept_selectable_`, without the lock
  std::unique_ptr<Selectable> kept_selectable_ ABSL_GUARDED_BY(mutex_);

  std::map<uint64_t, Input> inputs_ ABSL_GUARDED_BY(mutex_);  // by writer
  uint64_t fetched_version_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t newest_writer_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t open_epoch_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t passed_writers_ ABSL_GUARDED_BY(mutex_);  // since the last end of the stream
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_CHANNEL_READER_H_
