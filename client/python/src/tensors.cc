#include "client/python/src/tensors.h"

#include "absl/container/flat_hash_set.h"

namespace bufsrv::python {
namespace {

// Takes the attribute once, and keeps it for ever. Unlike a static's initializer, which takes a
// lock, it may let go of the GIL.
nb::handle Imported(PyObject*& known, const char* module, const char* name) {
  if (known == nullptr) known = nb::object(nb::module_::import_(module).attr(name)).release().ptr();
  return known;
}

}  // namespace

nb::object Method::operator()(nb::handle object) const {
  PyObject* const result = PyObject_CallMethodObjArgs(object.ptr(), name_, nullptr);
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

nb::object StorageOf(nb::handle tensor) {
  static const Method untyped_storage("untyped_storage");
  return untyped_storage(tensor);
}

int64_t SizeOfStorage(nb::handle storage) {
  static const Method nbytes("nbytes");
  return nb::cast<int64_t>(nbytes(storage));
}

bool IsPlainTensor(nb::handle object) {
  static PyObject* tensor = nullptr;
  static PyObject* strided = nullptr;
  static PyObject* const kLayout = PyUnicode_InternFromString("layout");
  static PyObject* const kRequiresGrad = PyUnicode_InternFromString("requires_grad");
  return object.type().is(Imported(tensor, "torch", "Tensor")) &&
         nb::getattr(object, kRequiresGrad).is(Py_False) &&
         nb::getattr(object, kLayout).is(Imported(strided, "torch", "strided"));
}

std::optional<Peeked> PeekIfWhole(nb::handle tensor, int64_t nbytes) {
  static const Method is_conj("is_conj");
  static const Method is_neg("is_neg");
  if (nbytes == 0) return std::nullopt;
  absl::StatusOr<Peeked> peeked = PeekTensor(tensor);
  if (!peeked.ok() || peeked->layout.nbytes() != nbytes) return std::nullopt;
  const Layout& layout = peeked->layout;
  // Even an axis of size 1 must have the usual stride.
  const bool is_dense = layout == *Layout::Contiguous(layout.dtype(), layout.shape());
  const bool is_lazy =
      is_neg(tensor).is(Py_True) || (IsComplex(layout.dtype()) && is_conj(tensor).is(Py_True));
  return is_dense && !is_lazy ? std::optional(*std::move(peeked)) : std::nullopt;
}

std::optional<std::vector<Peeked>> PeekIfWholeAndApart(const nb::list& tensors,
                                                       nb::list& storages) {
  absl::flat_hash_set<PyObject*> seen(tensors.size());
  std::vector<Peeked> all;
  all.reserve(tensors.size());
  for (const nb::handle tensor : tensors) {
    const nb::object storage = StorageOf(tensor);
    storages.append(storage);
    if (!seen.insert(storage.ptr()).second) return std::nullopt;
    std::optional<Peeked> peeked = PeekIfWhole(tensor, SizeOfStorage(storage));
    if (!peeked) return std::nullopt;
    all.push_back(*std::move(peeked));
  }
  return all;
}

nb::any ToSharedTensor(const Buffer& buffer) {
  static PyObject* from_dlpack = nullptr;
  static PyObject* to_torch = nullptr;
  nb::object tensor = IsInEveryDlpack(buffer.dtype())
                          ? Imported(from_dlpack, "torch._C", "_from_dlpack")(ToCapsule(buffer))
                          : Imported(to_torch, "bufsrv._exports", "to_torch")(buffer);
  if (!buffer.device().is_gpu()) {
    // PyTorch takes both for granted on a GPU. On the host it calls the storage object.
    static PyObject* const kIsShared = PyUnicode_InternFromString("is_shared");
    static PyObject* const kShare = PyUnicode_InternFromString("share_memory_");
    static PyObject* const kSaysYes = PyObject_GetAttrString(Py_True, "__bool__");
    const nb::object storage = StorageOf(tensor);
    nb::setattr(storage, kIsShared, kSaysYes);
    nb::setattr(storage, kShare, nb::weakref(storage));  // Calling it returns the storage.
  }
  return nb::steal<nb::any>(tensor.release());
}

void BindTensors(nb::module_& module) {
  module.def("are_whole_and_apart", [](const nb::typed<nb::list, nb::any>& tensors) {
    nb::list storages;
    return PeekIfWholeAndApart(tensors, storages).has_value();
  });
  module.def("to_shared_tensor", ToSharedTensor);
}

}  // namespace bufsrv::python
