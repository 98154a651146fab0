// Python's buffer protocol, for arrays in host memory. Before Python 3.12, only C can offer it.
#include <dlfcn.h>
#include <execinfo.h>

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "client/python/src/boundary.h"
#include "common/util/status.h"

namespace bufsrv::python {
namespace {

// Whether PyTorch is among that many of the calls that have led here.
template <int kDepth>
[[gnu::noinline]] bool IsPyTorchAsking() {
  std::array<void*, kDepth> callers = {};
  const int count = backtrace(callers.data(), callers.size());
  return std::any_of(callers.begin(), callers.begin() + count, [](const void* caller) {
    Dl_info library = {};
    return dladdr(caller, &library) != 0 && absl::StrContains(library.dli_fname, "libtorch_python");
  });
}

void Describe(nb::handle exporter, Py_buffer& view, int flags) {
  // It keeps the memory, and the shape and the strides, even after the Buffer's close().
  auto array = std::make_unique<Array>(nb::cast<const Array&>(exporter.attr("_handle")));
  Unwrap(array->CheckUsable());
  const auto refuse = [](const auto&... why) { Raise(Invalid(why...), "NotExportable"); };
  const auto asks = [flags](int wanted) { return (flags & wanted) == wanted; };
  const char* const format = internal::InfoOf(array->dtype()).struct_format;
  if (array->device().is_gpu()) {
    refuse("the array is on ", array->device().ToString(), "; numpy() copies it to the host");
  }
  if (*format == '\0') {
    refuse("a memoryview has no ", DTypeName(array->dtype()), "; convert it, or view() its bits");
  }
  // torch.asarray() takes whatever has this protocol for raw bytes of float32, and like
  // torch.frombuffer() goes on using the memory after it has released the view. Its request is the
  // same as that of a file's write(), so only the caller tells them apart.
  if (!asks(PyBUF_FORMAT) && IsPyTorchAsking<6>()) {
    refuse("PyTorch would take it for raw bytes; use its torch(), or torch.from_dlpack()");
  }
  if (array->readonly() && asks(PyBUF_WRITABLE)) refuse("the array is read-only");

  static char nothing = 0;
  view = {.buf = array->nbytes() > 0 ? array->data() : &nothing,
          .obj = nullptr,
          .len = array->nbytes(),
          .itemsize = ItemSize(array->dtype()),
          .readonly = array->readonly() ? 1 : 0,
          .ndim = array->layout().rank(),
          .format = asks(PyBUF_FORMAT) ? const_cast<char*>(format) : nullptr,
          .shape = const_cast<Py_ssize_t*>(array->shape().data()),
          .strides = const_cast<Py_ssize_t*>(array->strides().data()),
          .suboffsets = nullptr,
          .internal = nullptr};
  const auto lacks = [&](bool is_needed, char order) {
    return is_needed && PyBuffer_IsContiguous(&view, order) == 0;
  };
  if (lacks(asks(PyBUF_C_CONTIGUOUS) || !asks(PyBUF_STRIDES), 'C') ||
      lacks(asks(PyBUF_F_CONTIGUOUS), 'F') || lacks(asks(PyBUF_ANY_CONTIGUOUS), 'A')) {
    refuse("the array is not contiguous; make a copy in C order with convert or put");
  }
  if (!asks(PyBUF_STRIDES)) view.strides = nullptr;
  if (!asks(PyBUF_ND)) {
    view.shape = nullptr;
    view.ndim = 1;
  }
  view.obj = exporter.inc_ref().ptr();
  view.internal = array.release();
}

int GetBuffer(PyObject* exporter, Py_buffer* view, int flags) {
  try {
    Describe(exporter, *view, flags);
    return 0;
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_BufferError, error.what());
  }
  view->obj = nullptr;
  return -1;
}

void ReleaseBuffer(PyObject* /*exporter*/, Py_buffer* view) {
  delete static_cast<Array*>(view->internal);
}

}  // namespace

void BindBufferProtocol(nb::module_& module) {
  static std::array<PyType_Slot, 3> slots = {
      {{Py_bf_getbuffer, reinterpret_cast<void*>(GetBuffer)},
       {Py_bf_releasebuffer, reinterpret_cast<void*>(ReleaseBuffer)},
       {0, nullptr}}};
  // A base class, for one that has an Array as its `_handle`.
  static PyType_Spec spec = {"bufsrv._core.BufferProtocol", sizeof(PyObject), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots.data()};
  const nb::object type = nb::steal(PyType_FromSpec(&spec));
  if (!type.is_valid()) throw nb::python_error();
  type.attr("__module__") = module.attr("__name__");  // which the stubs go by
  module.attr("BufferProtocol") = type;
  // For a property that is written in Python, so the interpreter's own calls lie in between.
  module.def("is_pytorch_asking", IsPyTorchAsking<32>);

  const nb::dict typestrs;
  for (const internal::DTypeInfo& info : internal::kDTypes) {
    if (*info.typestr != '\0') typestrs[info.name] = info.typestr;
  }
  module.attr("typestrs") = typestrs;
}

}  // namespace bufsrv::python
