// Streams of frames between processes. Client::OpenWriter() and OpenReader() make the two ends.
//
// Beside the codes in client.h, a reader gets:
//   kOutOfRange  the end of the stream: the last open writer has closed
//   kAborted     a writer is lost
// Each comes once, in its place, and the next call goes on from there.
#ifndef BUFSRV_CHANNEL_H_
#define BUFSRV_CHANNEL_H_

#include <memory>
#include <optional>

#include "absl/time/time.h"
#include "bufsrv/bundle.h"
#include "bufsrv/mode.h"

namespace bufsrv {

namespace internal {
class WriterImpl;
class ReaderImpl;
}  // namespace internal

struct WriterOptions {
  int64_t slots = 8;
  Mode mode = Mode::kBroadcast;
  std::optional<Device> device = {};  // by default the caller's current GPU, else the CPU
  bool reset = false;                 // discards the frames of writers that have ended
};

struct ReaderOptions {
  absl::Duration timeout = absl::InfiniteDuration();  // how long to wait for the channel to exist
};

struct SendOptions {
  Metadata metadata = {};
  absl::Duration timeout = absl::InfiniteDuration();  // how long to wait for a slot
  Stream stream = {};
};

struct RecvOptions {
  absl::Duration timeout = absl::InfiniteDuration();
  // The release follows only this stream, which must outlive the frame and its views.
  Stream stream = {};
};

// A Buffer in a channel's slot. The slot comes back when the frame and every view of it are gone,
// and the GPU work queued by then has ended. It cannot be published or shared.
class Frame : public Buffer {
 public:
  // Counts its writer's frames from 0.
  uint64_t sequence() const { return sequence_; }
  // Whether a reader has died holding it.
  bool redelivered() const { return redelivered_; }
  // Set if the frame has several arrays. The Frame itself is then their bytes.
  std::optional<Bundle> bundle() const;

 private:
  friend class internal::ReaderImpl;
  friend class internal::WriterImpl;

  Frame(Buffer buffer, std::shared_ptr<const BundleTable> table)
      : Buffer(std::move(buffer)), table_(std::move(table)) {}

  std::shared_ptr<const BundleTable> table_;
  uint64_t sequence_ = 0;
  bool redelivered_ = false;
};

// A slot to write a frame in. Destroying it discards the frame.
class Loan {
 public:
  Loan(Loan&&) = default;
  Loan& operator=(Loan&&) noexcept = default;
  ~Loan();

  // Its contents are undefined. A view that outlives the loan keeps the slot.
  const Buffer& buffer() const { return frame_; }
  std::optional<Bundle> bundle() const { return frame_.bundle(); }
  void* data() const { return frame_.data(); }

  // Readers get the frame once the work on the loan's stream has ended. Never waits for that.
  absl::Status Publish() &&;

 private:
  friend class internal::WriterImpl;

  Loan(std::shared_ptr<internal::WriterImpl> writer, Frame frame)
      : impl_(std::move(writer)), frame_(std::move(frame)) {}

  std::shared_ptr<internal::WriterImpl> impl_;
  Frame frame_;
};

// Thread-safe. Destroying it closes it without waiting, or during an exception aborts it.
class Writer {
 public:
  Writer(Writer&&) = default;
  Writer& operator=(Writer&& other) noexcept;
  ~Writer();

  absl::Status WaitReaders(int count, absl::Duration timeout = absl::InfiniteDuration()) const;

  // Copies once. The source may be changed as soon as this returns; or given a stream and a source
  // on the channel's GPU, by work on that stream, and then this does not wait for the GPU.
  absl::Status Send(const Array& array, const SendOptions& options = {}) const;
  absl::Status Send(const KeyedArrays& arrays, const SendOptions& options = {}) const;

  absl::StatusOr<bufsrv::Loan> Loan(absl::Span<const int64_t> shape, DType dtype,
                                    const SendOptions& options = {}) const;
  absl::StatusOr<bufsrv::Loan> Loan(absl::Span<const Field> fields,
                                    const SendOptions& options = {}) const;

  // Both end the waits of other threads, and wait for published frames to finish. After Abort(),
  // readers hear that the writer is lost.
  absl::Status Close() const;
  absl::Status Abort() const;

 private:
  friend class internal::WriterImpl;

  explicit Writer(std::shared_ptr<internal::WriterImpl> writer);

  std::shared_ptr<internal::WriterImpl> impl_;
  int exceptions_;  // in flight when it was made
};

// Thread-safe. Destroying it closes it without waiting.
class Reader {
 public:
  Reader(Reader&&) = default;
  Reader& operator=(Reader&& other) noexcept;
  ~Reader();

  // Rather than wait for ever while this reader holds every slot, it fails with kInvalidArgument.
  absl::StatusOr<Frame> Recv(const RecvOptions& options = {}) const;
  // Whether Recv() has something to return. It takes nothing, so in a queue another reader may.
  absl::StatusOr<bool> Wait(absl::Duration timeout = absl::InfiniteDuration()) const;
  // In latest mode, how many frames it has skipped.
  uint64_t dropped() const;

  // Both end the waits of other threads, and frames stay valid. After Abort(), those that it holds
  // return to a queue, as if it had died.
  absl::Status Close() const;
  absl::Status Abort() const;

 private:
  friend class internal::ReaderImpl;

  explicit Reader(std::shared_ptr<internal::ReaderImpl> reader) : impl_(std::move(reader)) {}

  std::shared_ptr<internal::ReaderImpl> impl_;
};

}  // namespace bufsrv

#endif  // BUFSRV_CHANNEL_H_
