#include "client/cpp/channel/sending.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "client/cpp/buffer/fill.h"
#include "client/cpp/buffer/pickle_trust.h"
#include "client/cpp/buffer/pinning.h"
#include "client/cpp/channel/writer.h"
#include "common/memory/cuda_streams.h"

namespace bufsrv::internal {

Sending::Sending(const Writer& writer, const Array& array, SendOptions options)
    : writer_(writer.*Access::kWriterImpl),
      options_(std::move(options)),
      frame_(DescribeArray(array.shape(), array.dtype(), options_)) {
  if (frame_.ok()) parts_.emplace_back(array, frame_->layout);
  if (absl::Status status = CheckAndMark(); !status.ok()) frame_ = writer_->Named("send", status);
}

Sending::Sending(const Writer& writer, const KeyedArrays& arrays, SendOptions options,
                 const std::string& joined_key)
    : writer_(writer.*Access::kWriterImpl), options_(std::move(options)) {
  if (absl::Status status = Describe(arrays, joined_key); !status.ok()) frame_ = status;
  if (absl::Status status = CheckAndMark(); !status.ok()) frame_ = writer_->Named("send", status);
}

Sending::~Sending() {
  if (birth_.is_inherited()) Abandon(std::pair(std::move(writer_), std::move(written_)));
}

absl::Status Sending::Describe(const KeyedArrays& arrays, const std::string& joined_key) {
  std::vector<Field> fields;
  for (const auto& [key, array] : arrays) fields.push_back({key, array.shape(), array.dtype()});
  std::optional<BundleTable> unjoined;
  if (!joined_key.empty() && !fields.empty()) {
    ASSIGN_OR_RETURN(unjoined, BundleTable::Pack(fields));
    const int64_t joined_bytes = unjoined->entries().back().layout.offset();
    fields = {{joined_key, {joined_bytes}, DType::kUint8}, fields.back()};
  }
  ASSIGN_OR_RETURN(frame_,
                   ring::Description::Of(fields, options_.metadata, HasUntrustedPickle(arrays)));
  const BundleTable& table = unjoined ? *unjoined : *frame_->table;
  parts_.reserve(arrays.size());
  for (size_t index = 0; index < arrays.size(); ++index) {
    parts_.emplace_back(arrays[index].second, table.entries()[index].layout);
  }
  return absl::OkStatus();
}

absl::Status Sending::CheckAndMark() {
  RETURN_IF_ERROR(writer_->CheckFits(frame_));
  const Device device = writer_->device();
  const Stream stream = options_.stream;
  only_queues_ = stream && device.is_gpu() && gpu::MayQueueOn(*stream, device);
  for (const Part& part : parts_) {
    RETURN_IF_ERROR(part.source.CheckUsable());
    only_queues_ &= part.source.device() == device;
  }
  if (only_queues_) return absl::OkStatus();
  std::optional<Device> marked;
  for (const Part& part : parts_) {
    const Device gpu = part.source.device().is_gpu() ? part.source.device() : device;
    // Each GPU has its own default stream. With no stream, one fence covers all of them.
    if (marked && (!stream || marked == gpu)) continue;
    ASSIGN_OR_RETURN(Fence fence, Fence::Mark(gpu, stream));
    RETURN_IF_ERROR(fence.failure());
    if (fence.pending()) written_.push_back(std::move(fence));
    marked = gpu;
  }
  return absl::OkStatus();
}

absl::Status Sending::Finish() {
  RETURN_IF_ERROR(Lend(options_.timeout));
  RETURN_IF_ERROR(Fill());
  return Publish();
}

absl::Status Sending::Lend(absl::Duration timeout) {
  RETURN_IF_ERROR(status());
  options_.timeout = timeout;
  loan_ = writer_->Lend(frame_, options_);
  return writer_->Named("send", loan_.status());
}

bool Sending::is_quick() const {
  const auto is_on_gpu = [](const Part& part) { return part.source.device().is_gpu(); };
  return only_queues_ || (written_.empty() && frame_->payload() <= kMostQuickBytes &&
                          !writer_->device().is_gpu() && std::ranges::none_of(parts_, is_on_gpu));
}

absl::Status Sending::Fill() { return writer_->Named("send", CopyIntoLoan()); }

absl::Status Sending::CopyIntoLoan() {
  for (const Fence& fence : written_) RETURN_IF_ERROR(fence.Wait({}));
  const Buffer& slot = loan_->buffer();
  absl::InlinedVector<kernels::Pair, 1> pairs;
  for (const auto& [source, layout] : parts_) {
    if (only_queues_) {
      ASSIGN_OR_RETURN(const Buffer target, WithLayout(slot, layout));
      RETURN_IF_ERROR(Copy(source, target, {}, options_.stream));
    } else if (source.nbytes() > 0) {
      if (source.device() != slot.device()) {
        ASSIGN_OR_RETURN(const Buffer target, WithLayout(slot, layout));
        PinForCopy(source, target);
      }
      pairs.push_back({AsOperand(source), {AsOperand(slot).base, layout, slot.device()}});
    }
  }
  if (pairs.size() == 1) return kernels::Copy(pairs[0].src, pairs[0].dst, {});
  return FillEntries(pairs, [] { return absl::OkStatus(); });
}

absl::Status Sending::Publish() {
  return writer_->Named("send", writer_->Publish(*std::move(loan_)));
}

}  // namespace bufsrv::internal
