#include "client/cpp/channel/sending.h"

#include <algorithm>

#include "client/cpp/buffer/pickle_trust.h"
#include "client/cpp/buffer/pinning.h"
#include "common/memory/cuda_streams.h"

namespace bufsrv::internal {

absl::StatusOr<Sending> Sending::Of(std::shared_ptr<WriterImpl> writer, Array array,
                                    SendOptions options) {
  Sending sending(std::move(writer), std::move(options));
  ASSIGN_OR_RETURN(const Layout layout, Layout::Contiguous(array.dtype(), array.shape()));
  sending.sources_.push_back(std::move(array));
  sending.targets_.push_back(layout);
  RETURN_IF_ERROR(sending.Prepare(ring::Description::Of(layout, sending.options_.metadata)));
  return sending;
}

absl::StatusOr<Sending> Sending::Of(std::shared_ptr<WriterImpl> writer, const KeyedArrays& arrays,
                                    SendOptions options, const std::string& joined_key) {
  Sending sending(std::move(writer), std::move(options));
  std::vector<Field> fields;
  for (const auto& [key, array] : arrays) {
    fields.push_back({key, array.shape(), array.dtype()});
    sending.sources_.push_back(array);
  }
  ASSIGN_OR_RETURN(const BundleTable table, Annotate("send", BundleTable::Pack(fields)));
  for (const BundleTable::Entry& entry : table.entries()) sending.targets_.push_back(entry.layout);
  if (!joined_key.empty() && !fields.empty()) {
    fields = {{joined_key, {sending.targets_.back().offset()}, DType::kUint8}, fields.back()};
  }
  RETURN_IF_ERROR(sending.Prepare(
      ring::Description::Of(fields, sending.options_.metadata, HasUntrustedPickle(arrays))));
  return sending;
}

absl::Status Sending::Prepare(absl::StatusOr<ring::Description> frame) {
  frame_ = std::move(frame);
  const auto check_and_mark = [this]() -> absl::Status {
    RETURN_IF_ERROR(writer_->CheckFits(frame_));
    Device gpu = writer_->device();
    only_queues_ = options_.stream && gpu.is_gpu() && gpu::MayQueueOn(*options_.stream, gpu);
    for (const Array& source : sources_) {
      RETURN_IF_ERROR(source.CheckUsable());
      only_queues_ &= source.device() == writer_->device();
      if (source.device().is_gpu()) gpu = source.device();
    }
    if (only_queues_) return absl::OkStatus();
    ASSIGN_OR_RETURN(written_, Fence::Mark(gpu, options_.stream));
    return absl::OkStatus();
  };
  return writer_->Named("send", check_and_mark());
}

absl::Status Sending::Lend(absl::Duration timeout) {
  options_.timeout = timeout;
  loan_ = writer_->Named("send", writer_->Lend(frame_, options_));
  return loan_.status();
}

bool Sending::is_quick() const {
  constexpr int64_t kMostBytes = 1 << 20;  // takes about as long as handing over to a thread
  const auto is_on_gpu = [](const Array& array) { return array.device().is_gpu(); };
  return only_queues_ || (!written_.pending() && frame_->payload() <= kMostBytes &&
                          !writer_->device().is_gpu() && std::ranges::none_of(sources_, is_on_gpu));
}

absl::Status Sending::Fill() { return writer_->Named("send", CopyIntoLoan()); }

absl::Status Sending::CopyIntoLoan() {
  RETURN_IF_ERROR(loan_.status());
  RETURN_IF_ERROR(written_.Wait({}));
  const Buffer& slot = loan_->buffer();
  std::vector<kernels::Pair> pairs;
  for (size_t index = 0; index < sources_.size(); ++index) {
    const Array& source = sources_[index];
    ASSIGN_OR_RETURN(const Buffer target, WithLayout(slot, targets_[index]));
    if (only_queues_) {
      RETURN_IF_ERROR(Copy(source, target, {}, options_.stream));
    } else if (source.nbytes() > 0) {
      PinForCopy(source, target);
      pairs.push_back({AsOperand(source), {AsOperand(slot).base, targets_[index], slot.device()}});
    }
  }
  return kernels::CopyEach(pairs, [] { return absl::OkStatus(); });
}

absl::Status Sending::Publish() {
  RETURN_IF_ERROR(loan_.status());
  return std::move(*loan_).Publish();
}

}  // namespace bufsrv::internal
