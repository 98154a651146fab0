#ifndef BUFSRV_CLIENT_CPP_CHANNEL_SENDING_H_
#define BUFSRV_CLIENT_CPP_CHANNEL_SENDING_H_

#include <memory>
#include <string>

#include "absl/container/inlined_vector.h"
#include "bufsrv/channel.h"
#include "client/cpp/runtime/fence.h"
#include "common/ring/description.h"
#include "common/util/fork.h"

namespace bufsrv::internal {

// An event loop copies this much itself, which takes about as long as handing over to a thread.
inline constexpr int64_t kMostQuickBytes = 1 << 20;

// One Writer::Send(). After the constructor, either call Finish(); or, to keep the steps that wait
// off an event loop's thread, call Lend() until it succeeds, then Fill(), then Publish().
// Destroying it before the end sends nothing. Not thread-safe.
class Sending {
 public:
  // Both check the frame, and mark the GPU work that writes its arrays. Neither waits.
  Sending(const Writer& writer, const Array& array, SendOptions options);
  // With a `joined_key`, the arrays may be as many as a bundle's. They lie as in a bundle, but
  // readers see all but the last as one array of bytes with that key.
  Sending(const Writer& writer, const KeyedArrays& arrays, SendOptions options,
          const std::string& joined_key = {});
  Sending(Sending&&) = delete;
  ~Sending();

  // The constructor's failure, if any. Lend() and Finish() return it too.
  const absl::Status& status() const { return frame_.status(); }
  absl::Status Finish();

  // Waits for a slot, as Writer::Loan() does.
  absl::Status Lend(absl::Duration timeout);
  // Whether Fill() neither waits for a GPU nor copies much.
  bool is_quick() const;
  absl::Status Fill();
  absl::Status Publish();

 private:
  struct Part {
    Array source;
    Layout target;  // in the slot
  };

  absl::Status Describe(const KeyedArrays& arrays, const std::string& joined_key);
  absl::Status CheckAndMark();
  absl::Status CopyIntoLoan();

  const Birth birth_;
  std::shared_ptr<WriterImpl> writer_;
  SendOptions options_;
  absl::InlinedVector<Part, 1> parts_;
  absl::StatusOr<ring::Description> frame_;
  bool only_queues_ = false;               // The copies go on the caller's stream.
  absl::InlinedVector<Fence, 1> written_;  // the work on the sources that has yet to end
  absl::StatusOr<Loan> loan_;
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_CHANNEL_SENDING_H_
