// Streams of frames between processes. Client::OpenWriter() and OpenReader() make the two ends.
//
// Calls fail with the codes in client.h, where kNotFound means that the channel has been deleted.
// Reader::Recv() has three more:
//   kOutOfRange          the end of the stream: the last open writer has closed
//   kAborted             a writer is lost: it has died or failed, or was never closed
//   kFailedPrecondition  this reader has failed 20 times on one frame of a queue, which stays there
// A reader gets each such event once, after the frames that came before it, and may then call
// Recv() again for later frames.
//
// Each Close() takes `failed`. Unset, that means: if this thread is unwinding from, or handling, an
// exception that was thrown after the endpoint was opened or the frame received.
#ifndef BUFSRV_CHANNEL_H_
#define BUFSRV_CHANNEL_H_

#include <memory>
#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "bufsrv/bundle.h"
#include "bufsrv/export.h"
#include "bufsrv/mode.h"

namespace bufsrv {

namespace internal {
class WriterImpl;
class ReaderImpl;
}  // namespace internal

struct WriterOptions {
  int64_t slots = 8;  // how many frames the writer's ring has room for: 1 to 1,024
  Mode mode = Mode::kBroadcast;
  std::optional<Device> device = {};  // by default the caller's current GPU, else the CPU
  // Whether to discard the frames of writers that have ended. Unset, a writer is refused if nobody
  // is attached and processes that have ended have left unread frames; but not in latest mode, nor
  // in a queue whose writers have all closed.
  std::optional<bool> reset = {};
};

struct ReaderOptions {
  absl::Duration timeout = absl::InfiniteDuration();  // how long to wait for the channel to exist
  // The stream ends only when this many writers have closed or been lost, and none is open.
  std::optional<int64_t> writers = {};
};

struct SendOptions {
  Metadata metadata = {};
  absl::Duration timeout = absl::InfiniteDuration();  // how long to wait for a slot
  // The GPU work that writes Send()'s source, or that fills a Loan.
  Stream stream = {};
};

struct RecvOptions {
  absl::Duration timeout = absl::InfiniteDuration();
  // The GPU work that uses the frame. If a stream is named, the slot's release waits for that
  // stream alone, and the stream must outlive the frame and its views.
  Stream stream = {};
};

// A Buffer that lies in one of a writer's slots. The writer can reuse the slot when the frame and
// every view of it are gone, and the GPU work queued by then has ended. Publish() and Share()
// refuse a frame; to keep its data, copy it with Client::Put().
//
// It is readonly() if another reader may get it too: in latest mode, and in broadcast mode if it
// was sent to several.
//
// In queue mode, Close() acknowledges the frame. One that is only destroyed is acknowledged when
// its reader next receives or waits, or has had the end of the stream, or closes without failing.
// It returns to the queue if an exception destroys it, or its reader ends in any other way. It
// also returns if Close() has been called on any frame of its reader, and it was one of several
// that were open at that end or close.
class BUFSRV_EXPORT Frame : public Buffer {
 public:
  // The frame's number among its writer's frames, from 0.
  uint64_t sequence() const { return sequence_; }
  // 1, plus in queue mode the times that a reader has had this frame, and has died, failed or been
  // interrupted.
  uint64_t deliveries() const { return deliveries_; }
  bool redelivered() const { return deliveries_ > 1; }
  // The frame's arrays, if it was sent with keys; the Frame itself is then their bytes, as uint8.
  // Otherwise nullopt.
  std::optional<Bundle> bundle() const;

  // As Buffer::Close(). In queue mode it also acknowledges the frame, once the work that `stream`
  // names has ended; or if it has `failed`, returns it to the queue. Other views stay valid.
  void Close(Stream stream = {}, std::optional<bool> failed = {});

 private:
  friend class internal::ReaderImpl;
  friend class internal::WriterImpl;

  Frame(Buffer buffer, std::shared_ptr<const BundleTable> table)
      : Buffer(std::move(buffer)), table_(std::move(table)) {}

  std::shared_ptr<const BundleTable> table_;
  uint64_t sequence_ = 0;
  uint64_t deliveries_ = 1;
};

// A slot that Writer::Loan() has lent, so that the caller can write a frame in place. Only
// Publish() sends the frame: destroying the Loan discards it. Not thread-safe.
class BUFSRV_EXPORT Loan {
 public:
  Loan(Loan&&) = default;
  Loan& operator=(Loan&&) noexcept = default;
  ~Loan();

  // The memory to fill, whose values are undefined at first. A view of it that outlives the Loan
  // keeps the writer from reusing the slot. bundle() is set for a loan of Fields.
  const Buffer& buffer() const { return frame_; }
  std::optional<Bundle> bundle() const { return frame_.bundle(); }
  void* data() const { return frame_.data(); }

  // Sends the frame, and consumes the Loan. Never waits for the GPU: readers get the frame once the
  // work that the loan's SendOptions::stream names has ended. InvalidArgument if the writer is
  // closed, the Loan has been published before, or a Client::Copy() into it has not ended.
  absl::Status Publish() &&;

 private:
  friend class internal::WriterImpl;

  Loan(std::shared_ptr<internal::WriterImpl> writer, Frame frame)
      : impl_(std::move(writer)), frame_(std::move(frame)) {}

  std::shared_ptr<internal::WriterImpl> impl_;
  Frame frame_;
};

// The sending end of a channel, with a ring of slots of its own. Thread-safe. Only Close() ends
// its stream well: a writer that is destroyed, or is open when the process ends, is lost.
class BUFSRV_EXPORT Writer {
 public:
  Writer(Writer&&) = default;
  Writer& operator=(Writer&& other) noexcept;
  ~Writer();

  // Waits until at least `count` readers are attached. DeadlineExceeded if `timeout` runs out
  // first, and InvalidArgument unless `count` is 0 to 64.
  absl::Status WaitReaders(int count, absl::Duration timeout = absl::InfiniteDuration()) const;

  // Waits for a free slot as Loan() does, with the same failures, then copies the array or arrays
  // into it and sends the frame.
  //
  // The source may be changed as soon as this returns. The exception is a call with a stream and a
  // source on the channel's GPU: that only queues the copy, so only later work on that stream may
  // change the source at once.
  absl::Status Send(const Array& array, const SendOptions& options = {}) const;
  absl::Status Send(const KeyedArrays& arrays, const SendOptions& options = {}) const;

  // Waits up to `options.timeout` for a free slot, and lends it as one array in C order, or as a
  // bundle of `fields`. DeadlineExceeded if no slot comes free; the message names who holds them.
  //
  // InvalidArgument if the frame has more than the writer's `slot_bytes`, 32 arrays or 4 KiB of
  // metadata. An infinite wait also gives InvalidArgument, after a second, if this writer's
  // own loans hold every slot.
  absl::StatusOr<bufsrv::Loan> Loan(absl::Span<const int64_t> shape, DType dtype,
                                    const SendOptions& options = {}) const;
  absl::StatusOr<bufsrv::Loan> Loan(absl::Span<const Field> fields,
                                    const SendOptions& options = {}) const;

  // Ends the writer, and waits until the GPU work of its published frames has ended. Other threads'
  // waits and later sends fail with InvalidArgument. Readers get kOutOfRange if this was the last
  // open writer; or if it has `failed`, kAborted, and the wait lasts 5 seconds at most. Only the
  // first call has an effect, and it does not wait for a paused daemon.
  absl::Status Close(std::optional<bool> failed = {}) const;
  // Close(true).
  absl::Status Abort() const;

 private:
  friend class internal::WriterImpl;
  friend struct internal::Access;

  explicit Writer(std::shared_ptr<internal::WriterImpl> writer) : impl_(std::move(writer)) {}

  std::shared_ptr<internal::WriterImpl> impl_;
};

// The receiving end of a channel. It gets the frames of all the channel's writers, each writer's in
// order. Thread-safe. The destructor detaches the reader without waiting, and acknowledges nothing.
class BUFSRV_EXPORT Reader {
 public:
  Reader(Reader&&) = default;
  Reader& operator=(Reader&& other) noexcept;
  ~Reader();

  // Returns the next frame, whose data is finished, waiting up to `options.timeout` for one.
  // DeadlineExceeded if none comes, OutOfRange at the end of the stream, and Aborted for a lost
  // writer. A queue ends only when no other reader is at work on a frame.
  //
  // No frame can come while this reader holds every slot. An infinite wait then gives
  // InvalidArgument after a second, and does not hang.
  absl::StatusOr<Frame> Recv(const RecvOptions& options = {}) const;
  // Waits until Recv() has a frame, an end of stream or a lost writer to report. Returns false if
  // `timeout` runs out first. It takes no frame, so in queue mode another reader may get there
  // first.
  absl::StatusOr<bool> Wait(absl::Duration timeout = absl::InfiniteDuration()) const;
  // A descriptor for poll() and the like, which is readable when Recv() would not wait. Never read
  // or close it: it lasts as long as the Reader. In queue mode another reader may get to the frame
  // first, so call Recv() with a timeout of 0. It is also readable while a destroyed frame awaits
  // that call.
  absl::StatusOr<int> Descriptor() const;

  // How many frames this reader has skipped: in latest mode, for a newer one; in broadcast mode,
  // because they were sent before it came.
  uint64_t dropped() const;

  // Detaches the reader. Other threads' waits and later receives fail with InvalidArgument, and
  // frames already received stay valid. If it has `failed`, that counts as its death: in queue
  // mode, the frames that it has not acknowledged go to another reader.
  absl::Status Close(std::optional<bool> failed = {}) const;
  // Close(true).
  absl::Status Abort() const;

 private:
  friend class internal::ReaderImpl;
  friend struct internal::Access;

  explicit Reader(std::shared_ptr<internal::ReaderImpl> reader) : impl_(std::move(reader)) {}

  std::shared_ptr<internal::ReaderImpl> impl_;
};

// Waits until Recv() would not wait on one or more of the readers, and returns their indexes in
// order; or none, if `timeout` runs out first. A reader whose Recv() would fail is among them. It
// takes no frame.
BUFSRV_EXPORT absl::StatusOr<std::vector<size_t>> WaitAny(
    absl::Span<const Reader* const> readers, absl::Duration timeout = absl::InfiniteDuration());

}  // namespace bufsrv

#endif  // BUFSRV_CHANNEL_H_
