// A view of an array in host or GPU memory, and conversions between any two. No daemon is needed.
#ifndef BUFSRV_ARRAY_H_
#define BUFSRV_ARRAY_H_

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "bufsrv/conversion.h"
#include "bufsrv/device.h"
#include "bufsrv/export.h"
#include "bufsrv/layout.h"

namespace bufsrv {

namespace internal {
struct Access;
struct Owner;
}  // namespace internal

// Copies and views of an Array share its memory, and each keeps that memory alive. Const methods
// are thread-safe.
class BUFSRV_EXPORT Array {
 public:
  // Returns a view of the caller's own memory. It copies nothing, and waits for no GPU work. If
  // `owner` is given, the Array and its views keep it alive; otherwise the memory must outlive
  // them. A const pointer makes a read-only array. If `device` is a GPU, the pointer decides which
  // GPU.
  //
  // InvalidArgument if the array has elements and `base` is null, or if `device` is a GPU and the
  // first or last byte is not device memory.
  static absl::StatusOr<Array> Wrap(void* base, Layout layout, Device device,
                                    std::shared_ptr<void> owner = nullptr);
  static absl::StatusOr<Array> Wrap(const void* base, Layout layout, Device device,
                                    std::shared_ptr<void> owner = nullptr);

  // The address of the element whose indices are all 0, or null if the array is empty or closed.
  // The pointer does not keep the memory alive: keep the Array while you use it.
  void* data() const;

  const Layout& layout() const { return layout_; }
  const Dims& shape() const { return layout_.shape(); }
  const Dims& strides() const { return layout_.strides(); }  // in bytes
  DType dtype() const { return layout_.dtype(); }
  int64_t nbytes() const { return layout_.nbytes(); }
  Device device() const { return device_; }
  // Whether it wraps a const pointer, or is a read-only Buffer that is no longer its maker's to
  // fill.
  bool readonly() const;

  // OK if the array may be used. InvalidArgument for a closed Buffer, and Unavailable for a Buffer
  // that a forked child has inherited.
  absl::Status CheckUsable() const;

  // Each returns another view of the same memory, and never copies. The rules are those of the
  // Layout method of the same name; InvalidArgument if the arguments break them.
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

// Converts `src`, broadcast if need be, into `dst`, in this process. The arrays may be on any
// devices. Where they overlap, the result is that of reading all of `src` first.
//
// Given a stream and two arrays on one GPU, it only queues the copy on that stream. Otherwise it
// waits for the work that `stream` names, and returns when the copy is done.
//
// InvalidArgument if `src` does not broadcast to `dst`, if `dst` is read-only or its elements
// overlap each other, or if the dtypes or `how` do not allow the conversion.
BUFSRV_EXPORT absl::Status Copy(const Array& src, const Array& dst, const Conversion& how = {},
                                Stream stream = {});

}  // namespace bufsrv

#endif  // BUFSRV_ARRAY_H_
