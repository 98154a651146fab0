// PyTorch's tensors, for calls that handle hundreds of them. Python would take several times as
// long.
#ifndef BUFSRV_CLIENT_PYTHON_SRC_TENSORS_H_
#define BUFSRV_CLIENT_PYTHON_SRC_TENSORS_H_

#include <optional>

#include "client/python/src/boundary.h"

namespace bufsrv::python {

// A tensor's or a storage's method of that name, which takes no arguments.
class Method {
 public:
  explicit Method(const char* name) : name_(PyUnicode_InternFromString(name)) {}
  nb::object operator()(nb::handle object) const;

 private:
  PyObject* const name_;
};

// Whether it is a torch.Tensor of no subclass, is strided, and does not require grad. PyTorch must
// have been imported.
bool IsPlainTensor(nb::handle object);

// The layout of a torch.Tensor that is *whole*: it is in C order, has no lazy bit, and has
// all the `nbytes` of its storage. Nothing for any other, or if PyTorch has no quick way to tell.
std::optional<Layout> LayoutIfWhole(nb::handle tensor, int64_t nbytes);

// Whether each of these strided tensors is whole, and has a storage to itself.
using TensorList = nb::typed<nb::list, nb::any>;
bool AreWholeAndApart(const TensorList& tensors);

// A tensor that is_shared(), and that share_memory_() leaves where it is.
nb::any ToSharedTensor(const Buffer& buffer);

}  // namespace bufsrv::python

#endif  // BUFSRV_CLIENT_PYTHON_SRC_TENSORS_H_
