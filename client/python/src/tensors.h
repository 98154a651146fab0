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

// A tensor's UntypedStorage, and how many bytes such a one has.
nb::object StorageOf(nb::handle tensor);
int64_t SizeOfStorage(nb::handle storage);

// Whether it is a torch.Tensor of no subclass, is strided, and does not require grad. PyTorch must
// have been imported.
bool IsPlainTensor(nb::handle object);

// Describes a strided torch.Tensor that is *whole*: it is in C order, has no lazy bit, and has all
// the `nbytes` of its storage. Nothing for any other, or if PyTorch has no quick way to tell.
std::optional<Peeked> PeekIfWhole(nb::handle tensor, int64_t nbytes);

// Describes each of these strided tensors, if all are whole and each has a storage to itself.
// `storages` gets those.
std::optional<std::vector<Peeked>> PeekIfWholeAndApart(const nb::list& tensors, nb::list& storages);

// A tensor that is_shared(), and that share_memory_() leaves where it is.
nb::any ToSharedTensor(const Buffer& buffer);

}  // namespace bufsrv::python

#endif  // BUFSRV_CLIENT_PYTHON_SRC_TENSORS_H_
