// A view of an array in host or GPU memory, and conversions between any two. No daemon is needed.
#ifndef BUFSRV_ARRAY_H_
#define BUFSRV_ARRAY_H_

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "bufsrv/conversion.h"
#include "bufsrv/device.h"
#include "bufsrv/layout.h"

namespace bufsrv {

namespace internal {
struct Access;
struct Owner;
}  // namespace internal

// Copies and views of an Array share its memory, and each keeps that memory alive. Const methods
// are thread-safe.
class Array {
 public:
  // Views memory of the caller's, which `owner` keeps alive if it is given. On a GPU, the pointer
  // decides which one, and one that is not device memory is refused. A const pointer makes a
  // read-only array.
  static absl::StatusOr<Array> Wrap(void* base, Layout layout, Device device,
                                    std::shared_ptr<void> owner = nullptr);
  static absl::StatusOr<Array> Wrap(const void* base, Layout layout, Device device,
                                    std::shared_ptr<void> owner = nullptr);

  // The element whose indices are all 0. Null if the array is empty or closed. The pointer alone
  // holds nothing.
  void* data() const;

  const Layout& layout() const { return layout_; }
  const Dims& shape() const { return layout_.shape(); }
  const Dims& strides() const { return layout_.strides(); }  // in bytes
  DType dtype() const { return layout_.dtype(); }
  int64_t nbytes() const { return layout_.nbytes(); }
  Device device() const { return device_; }
  bool readonly() const { return readonly_; }

  // InvalidArgument if this is a closed Buffer; Unavailable if it is one in a forked child.
  absl::Status CheckUsable() const;

  // Views; see Layout.
  absl::StatusOr<Array> Index(absl::Span<const Subscript> subscripts) const;
  absl::StatusOr<Array> Permute(absl::Span<const int64_t> axes) const;
  absl::StatusOr<Array> Reshape(absl::Span<const int64_t> shape) const;
  absl::StatusOr<Array> View(DType dtype) const;

 private:
  friend class Buffer;
  friend struct internal::Access;

  Array(std::byte* base, Layout layout, Device device, std::shared_ptr<internal::Owner> owner)
      : base_(base), layout_(std::move(layout)), device_(device), owner_(std::move(owner)) {}

  std::byte* base_;
  Layout layout_;
  Device device_;
  bool readonly_ = false;
  std::shared_ptr<internal::Owner> owner_;
};

// Converts `src`, broadcast if need be, into `dst`, in this process. Where they overlap, the result
// is that of reading all of `src` first.
//
// Given a stream and two arrays on one GPU, it only queues its work there. Otherwise it waits for
// the work that `stream` names, and returns when its own is done.
absl::Status Copy(const Array& src, const Array& dst, const Conversion& how = {},
                  Stream stream = {});

}  // namespace bufsrv

#endif  // BUFSRV_ARRAY_H_
