// How a request or a reply lies in a call's buffers.
#ifndef BUFSRV_CLIENT_CPP_CALL_MANIFEST_H_
#define BUFSRV_CLIENT_CPP_CALL_MANIFEST_H_

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "client/cpp/buffer/hold.h"
#include "client/cpp/call/message.h"
#include "common/ring/service.h"

namespace bufsrv::internal {

using SharedBuffer = std::shared_ptr<const Buffer>;
// One call's buffers, by ring::Side. The GPU's is null until a message needs it.
using CallBuffers = std::array<SharedBuffer, 2>;

// Where a message's parts lie. The host buffer has the *head*, which is a v1::Manifest after its
// size and the text's; and then the text. The arrays follow there, or lie in the GPU buffer, each
// in C order.
class Manifest {
 public:
  struct Entry {
    std::string key;
    Layout layout;  // at offset 0
    ring::Side side;
    int64_t offset = 0;
  };

  // A reply's smaller arrays cross the bus twice in far less time than the GPU takes to switch
  // between two processes.
  static constexpr int64_t kLeastBytesOnGpu = 256 << 10;

  // Each array stays on its kind of device. Those on GPUs go to the first one's.
  static absl::StatusOr<Manifest> OfRequest(const Message& request);
  // The large arrays that are on `destination` stay there, and the rest go through the host.
  static absl::StatusOr<Manifest> OfReply(const Message& reply, Device destination);
  // Parses the start of a host buffer. It is safe on any bytes.
  static absl::StatusOr<Manifest> Read(const Buffer& host);

  Message::Kind kind() const { return kind_; }
  // Whether the buffer has a message that differs from this one in nothing but its arrays' values.
  bool Describes(const Buffer& host) const;
  // See ring::CallState.
  uint32_t signature() const;
  // How much of that side's buffer it takes, and where that must be.
  int64_t bytes(ring::Side side) const { return bytes_[side]; }
  Device device(ring::Side side) const { return side == ring::kGpuSide ? gpu_ : Device::Cpu(); }
  int64_t bytes() const { return bytes_[ring::kHostSide] + bytes_[ring::kGpuSide]; }
  bool Fits(const CallBuffers& buffers, ring::Side side) const;
  // Where the reply to this request is wanted: on the device of its first array.
  Device reply_device() const {
    return entries_.empty() ? Device::Cpu() : device(entries_[0].side);
  }

  // Writes the head and the text, and adds the copies that write the arrays. `message` is the one
  // that this was made of, and must fit. The pairs refer to all three.
  void Write(const Message& message, const CallBuffers& buffers,
             std::vector<kernels::Pair>& pairs) const;

  // A message in its buffers.
  struct Source {
    const Manifest* manifest;
    const CallBuffers* buffers;
  };
  // Copies messages into new private memory, on `device` or each array on its own. If it `stacks`,
  // the first must describe them all, and the result is one message with a new first axis.
  // `is_gpu_busy` is as for kernels::CopyMany().
  static absl::StatusOr<std::vector<Message>> Gather(absl::Span<const Source> sources, bool stacks,
                                                     std::optional<Device> device,
                                                     bool is_gpu_busy = false);

 private:
  static absl::StatusOr<Manifest> Of(const Message& message, Device gpu,
                                     absl::FunctionRef<bool(const Array&)> is_for_gpu);
  // Sets the entries and the sizes, once `head_` and `text_` are there.
  absl::Status Place(const v1::Manifest& described);
  kernels::Operand OperandOf(const Entry& entry, const CallBuffers& buffers) const;

  Message::Kind kind_ = Message::kError;
  std::string head_;
  Text text_;
  std::vector<Entry> entries_;
  Device gpu_ = Device::Cpu();
  std::array<int64_t, 2> bytes_ = {};
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_CALL_MANIFEST_H_
