#include "kernels/resize.h"

#include <algorithm>
#include <list>
#include <memory>
#include <new>

#include "common/memory/cuda_driver.h"
#include "common/util/status.h"
#include "common/util/trace.h"
#include "kernels/cpu/run.h"
#include "kernels/gpu/lane.h"
#include "kernels/gpu/resize/plan.h"

namespace bufsrv::kernels {
namespace {

template <typename Test>
bool AnyImage(const ResizeInput& input, Test test) {
  return std::ranges::any_of(input.images, [&](const ImageOperand& image) {
    return test(image.pixels) || (image.chroma && test(*image.chroma));
  });
}

template <typename Test>
bool AnyBoxes(const ResizeInput& input, Test test) {
  return (input.boxes && test(*input.boxes)) || (input.sources && test(*input.sources));
}

bool IsAligned(const Operand& array) {
  auto bits = reinterpret_cast<uintptr_t>(array.base) + array.layout.offset();
  for (const int64_t stride : array.layout.strides()) bits |= stride;
  return (bits & (ItemSize(array.layout.dtype()) - 1)) == 0;
}

// Runs a resize on one device. An array that its kernels cannot take as it is, because of its
// device, dtype or alignment, goes through a copy that lasts as long as this object.
class Resizer {
 public:
  Resizer() = default;  // the CPU
  explicit Resizer(const Queue& queue) : queue_(queue), device_(Device::Cuda(queue.gpu)) {}

  absl::Status Run(ResizeJob job, const ResizeInput& input, const Operand& out,
                   const Resizing& how) {
    const DType dtype = out.layout.dtype();
    const bool can_store = !queue_ || IsCanvas(out.layout);
    const auto overlaps = [&](const Operand& array) { return Overlap(array, out); };
    const bool is_direct = can_store && Suits(out) && !AnyImage(input, overlaps);
    ASSIGN_OR_RETURN(
        const Operand canvas,
        is_direct ? out : MakeArray(device_, can_store ? dtype : DType::kFloat32, out.layout));
    if (!is_direct || AnyImage(input, [&](const Operand& plane) { return !Suits(plane); })) {
      ASSIGN_OR_RETURN(const ResizeInput brought, BringImages(input));
      ASSIGN_OR_RETURN(job, ResizeJob::Make(brought, canvas, how));
    }
    OnHost on_host;
    RETURN_IF_ERROR(Snapshot(input.boxes, DType::kFloat32, job.scene.boxes, on_host.boxes));
    RETURN_IF_ERROR(Snapshot(input.sources, DType::kInt64, job.scene.sources, on_host.sources));
    if (queue_) {
      RETURN_IF_ERROR(EnqueueResize(*queue_, job, on_host));
    } else {
      ResizeOnCpu(job);
    }
    return is_direct ? absl::OkStatus() : Move(canvas, out);
  }

 private:
  bool Suits(const Operand& array) const {
    return array.device == device_ && (!queue_ || IsAligned(array));
  }

  // A new array in C order, of the shape of `like`.
  absl::StatusOr<Operand> MakeArray(Device device, DType dtype, const Layout& like) {
    ASSIGN_OR_RETURN(Layout dense, Layout::Contiguous(dtype, like.shape()));
    const Layout& layout = layouts_.emplace_back(std::move(dense));
    const int64_t bytes = std::max<int64_t>(layout.nbytes(), 1);
    if (device.is_gpu() && queue_) {
      ASSIGN_OR_RETURN(Scratch scratch, AllocateScratch(*queue_, bytes));
      return Operand{on_gpu_.emplace_back(std::move(scratch)).get(), layout, device};
    }
    std::byte* const data = on_host_.emplace_back(new (std::nothrow) std::byte[bytes]).get();
    if (data != nullptr) return Operand{data, layout, device};
    return absl::ResourceExhaustedError(
        absl::StrCat("it needs ", bytes, " bytes of scratch memory"));
  }

  absl::Status Move(const Operand& src, const Operand& dst) const {
    const Conversion how = {.rounding = Rounding::kNearestEven};
    if (queue_ && src.device == device_ && dst.device == device_) {
      return CopyOnStream(src, dst, how, reinterpret_cast<uintptr_t>(queue_->stream));
    }
    if (queue_ && (src.device == device_ || dst.device == device_)) {
      RETURN_IF_ERROR(gpu::Check(cudaStreamSynchronize(queue_->stream), "resizing on the GPU"));
    }
    return Copy(src, dst, how);
  }

  absl::StatusOr<Operand> CopyTo(Device device, DType dtype, const Operand& array) {
    ASSIGN_OR_RETURN(const Operand copy, MakeArray(device, dtype, array.layout));
    RETURN_IF_ERROR(Move(array, copy));
    return copy;
  }

  absl::StatusOr<ResizeInput> BringImages(const ResizeInput& input) {
    const auto bring = [&](const Operand& plane) {
      return Suits(plane) ? plane : CopyTo(device_, plane.layout.dtype(), plane);
    };
    ResizeInput brought = {{}, input.boxes, input.sources};
    for (const ImageOperand& image : input.images) {
      ASSIGN_OR_RETURN(const Operand pixels, bring(image.pixels));
      brought.images.push_back({pixels});
      if (!image.chroma) continue;
      ASSIGN_OR_RETURN(const Operand chroma, bring(*image.chroma));
      brought.images.back().chroma.emplace(chroma);
    }
    return brought;
  }

  // Copies boxes or sources, since another process could change them during the resize. The copy
  // of a host array stays on the host.
  template <typename Number>
  absl::Status Snapshot(const std::optional<Operand>& numbers, DType dtype, const Number*& data,
                        bool& is_on_host) {
    if (!numbers) return absl::OkStatus();
    is_on_host = !numbers->device.is_gpu();
    ASSIGN_OR_RETURN(const Operand copy,
                     CopyTo(is_on_host ? Device::Cpu() : device_, dtype, *numbers));
    data = reinterpret_cast<const Number*>(copy.base);
    return absl::OkStatus();
  }

  const std::optional<Queue> queue_ = {};
  const Device device_ = Device::Cpu();
  std::list<Layout> layouts_;
  std::vector<Scratch> on_gpu_;
  std::vector<std::unique_ptr<std::byte[]>> on_host_;
};

}  // namespace

absl::Status Resize(const ResizeInput& input, const Operand& out, const Resizing& how) {
  const Trace trace("resize");
  ASSIGN_OR_RETURN(ResizeJob job, ResizeJob::Make(input, out, how));
  if (job.scene.results == 0) return absl::OkStatus();
  Device device = Device::Cpu();
  const auto is_on_gpu = [&](const Operand& array) {
    device = array.device;
    return device.is_gpu();
  };
  if (!is_on_gpu(out) && !AnyImage(input, is_on_gpu) && !AnyBoxes(input, is_on_gpu)) {
    return Resizer().Run(std::move(job), input, out, how);
  }
  return Lane::Run(device.index(), [&](Lane& lane) {
    return Resizer(lane.queue()).Run(std::move(job), input, out, how);
  });
}

bool CanQueueResize(const ResizeInput& input, const Operand& out) {
  const auto is_elsewhere = [&](const Operand& array) { return array.device != out.device; };
  return out.device.is_gpu() && !AnyImage(input, is_elsewhere) &&
         !AnyBoxes(input, [&](const Operand& array) {
           return array.device.is_gpu() && is_elsewhere(array);
         });
}

absl::Status ResizeOnStream(const ResizeInput& input, const Operand& out, const Resizing& how,
                            uintptr_t stream) {
  const Trace trace("queue a resize");
  ASSIGN_OR_RETURN(ResizeJob job, ResizeJob::Make(input, out, how));
  if (job.scene.results == 0) return absl::OkStatus();
  const Queue queue = {out.device.index(), gpu::AsStream(stream)};
  ASSIGN_OR_RETURN(const gpu::Scope scope, EnterContextOf(queue));
  return Resizer(queue).Run(std::move(job), input, out, how);
}

}  // namespace bufsrv::kernels
