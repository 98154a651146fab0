#ifndef BUFSRV_CLIENT_CPP_CHANNEL_SENDING_H_
#define BUFSRV_CLIENT_CPP_CHANNEL_SENDING_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/cpp/channel/writer.h"

namespace bufsrv::internal {

// Writer::Send() in steps, so that an event loop can keep those that wait off its own thread. Call
// Lend() until it succeeds, then Fill(), then Publish(). Destroying it before that sends nothing.
// Not thread-safe.
class Sending {
 public:
  // Each checks the frame, and marks the work that writes its arrays. None waits.
  static absl::StatusOr<Sending> Of(std::shared_ptr<WriterImpl> writer, Array array,
                                    SendOptions options);
  // With a `joined_key`, the arrays may be as many as a bundle's. They lie as in one, but readers
  // see all but the last as one array of bytes with that key.
  static absl::StatusOr<Sending> Of(std::shared_ptr<WriterImpl> writer, const KeyedArrays& arrays,
                                    SendOptions options, const std::string& joined_key = {});

  // Waits for a slot, as Writer::Loan() does.
  absl::Status Lend(absl::Duration timeout);
  // Whether Fill() neither waits for a GPU nor copies much.
  bool is_quick() const;
  absl::Status Fill();
  absl::Status Publish();

 private:
  Sending(std::shared_ptr<WriterImpl> writer, SendOptions options)
      : writer_(std::move(writer)), options_(std::move(options)) {}

  absl::Status Prepare(absl::StatusOr<ring::Description> frame);
  absl::Status CopyIntoLoan();

  std::shared_ptr<WriterImpl> writer_;
  SendOptions options_;
  std::vector<Array> sources_;
  std::vector<Layout> targets_;  // in the slot
  absl::StatusOr<ring::Description> frame_;
  bool only_queues_ = false;  // The copies go on the caller's stream.
  Fence written_;
  absl::StatusOr<Loan> loan_;
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_CHANNEL_SENDING_H_
