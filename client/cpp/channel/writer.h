#ifndef BUFSRV_CLIENT_CPP_CHANNEL_WRITER_H_
#define BUFSRV_CLIENT_CPP_CHANNEL_WRITER_H_

#include <memory>

#include "bufsrv/channel.h"
#include "client/cpp/channel/endpoint.h"
#include "client/cpp/channel/mapped_ring.h"
#include "common/ring/writer.h"

namespace bufsrv::internal {

// What a Writer and its Loans share. It owns the writer's ring and the holds on its slots. It finds
// a slot that nobody needs, lends it, and publishes the frame. Each call is the Writer's of that
// name, and is thread-safe.
class WriterImpl final : public Endpoint {
 public:
  static absl::StatusOr<Writer> Open(std::shared_ptr<Session> session, const std::string& name,
                                     int64_t slot_bytes, const WriterOptions& options,
                                     const Interruption& interruption);
  WriterImpl(std::string name, const std::shared_ptr<Attachment>& attachment,
             std::shared_ptr<MappedRing> ring, int64_t slot_bytes);

  int CountReaders() const { return std::popcount(page().attached.Load()); }
  absl::Status WaitReaders(int count, absl::Duration timeout);
  // A `frame` that is a failure is returned, unless the writer has ended.
  absl::StatusOr<Loan> Lend(const absl::StatusOr<ring::Description>& frame,
                            const SendOptions& options);
  absl::Status Publish(Loan loan);

  absl::StatusOr<ring::Readiness> Peek() override;
  // The failure that Lend() would give before it waits.
  absl::Status CheckFits(const absl::StatusOr<ring::Description>& frame);
  Device device() const { return device_; }

 private:
  void Prune() override { ring_->Prune(/*all=*/false); }
  void OnEnd(EndReason /*reason*/) override { ring_->Prune(/*all=*/true); }

  absl::Status CheckSize(const absl::StatusOr<ring::Description>& frame) const;
  // If the result is kReady, `slot` is a free one, with its `lent` gate closed.
  absl::StatusOr<ring::Readiness> LookForSlot(const Attachment& attachment, int& slot);

  // Returns a free slot, with its `lent` gate closed.
  absl::StatusOr<int> AwaitSlot(const Attachment& attachment, absl::Duration timeout);
  // Returns the hold on the slot's memory. A tainted slot gets new memory first.
  absl::StatusOr<std::shared_ptr<const Hold>> HoldUntainted(const Attachment& attachment, int slot,
                                                            const Interruption& interruption);
  // InvalidArgument if no slot can come free while the calling thread waits for one.
  absl::Status CheckNotStuck() const;
  // Says who is using the slots, for a timeout's message.
  std::string DescribeSlotUsers() const;

  const std::shared_ptr<MappedRing> ring_;
  const int64_t slot_bytes_;
  const Device device_;
  ring::Writer ring_writer_ ABSL_GUARDED_BY(mutex_);
};

// Describes a frame of one array in C order.
absl::StatusOr<ring::Description> DescribeArray(absl::Span<const int64_t> shape, DType dtype,
                                                const SendOptions& options);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_CHANNEL_WRITER_H_
