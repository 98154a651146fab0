// Array and Buffer, and the calls that need no daemon.

#include "absl/cleanup/cleanup.h"
#include "client/cpp/binding.h"
#include "client/python/src/sharing.h"
#include "common/util/status.h"

namespace bufsrv::python {
namespace {

Subscript ToSubscript(nb::handle part) {
  if (part.is_none()) return NewAxis{};
  if (part.is(Py_Ellipsis)) return Ellipsis{};
  if (PySlice_Check(part.ptr())) {
    Py_ssize_t start = 0;
    Py_ssize_t stop = 0;
    Py_ssize_t step = 0;
    if (PySlice_Unpack(part.ptr(), &start, &stop, &step) == 0) return Range{start, stop, step};
  } else if (PyIndex_Check(part.ptr()) != 0 && !PyBool_Check(part.ptr())) {
    const int64_t index = PyNumber_AsSsize_t(part.ptr(), nullptr);
    if (PyErr_Occurred() == nullptr) return index;
  }
  PyErr_Clear();
  Raise(Invalid("an index is an integer, a slice of integers with a step other than 0, None or "
                "'...', not ",
                Show(part)),
        "BadIndex");
}

// Array and Buffer have the same view methods, each returning its own kind.
template <typename T, typename... Bases>
void BindViews(nb::class_<T, Bases...>& type) {
  type.def("index",
           [](const T& self, nb::handle parts) {
             Unwrap(self.CheckUsable());
             absl::InlinedVector<Subscript, 4> subscripts;
             for (const nb::handle part : parts) subscripts.push_back(ToSubscript(part));
             absl::StatusOr<T> view = self.Index(subscripts);
             if (!view.ok()) Raise(view.status(), "BadIndex");
             return *std::move(view);
           })
      .def("permute", [](const T& self,
                         nb::handle axes) { return Unwrap(self.Permute(ToDims(axes, "an axis"))); })
      .def("reshape",
           [](const T& self, nb::handle shape) {
             return Unwrap(self.Reshape(ToDims(shape, "a size")));
           })
      .def("view",
           [](const T& self, nb::handle dtype) { return Unwrap(self.View(ToDType(dtype))); });
}

Array Wrap(nb::handle pointer, nb::handle dtype, nb::handle shape, nb::handle strides, bool on_gpu,
           bool readonly, nb::object owner) {
  const Dims sizes = ToDims(shape, "a size");
  Layout layout = Unwrap(strides.is_none()
                             ? Layout::Contiguous(ToDType(dtype), sizes)
                             : Layout::Strided(ToDType(dtype), sizes, ToDims(strides, "a stride")));
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  void* const data = reinterpret_cast<void*>(ToInteger(pointer, "an array's pointer"));
  const Device device = on_gpu ? Unwrap(Device::Parse("cuda")) : Device::Cpu();
  return WrapMemory(data, std::move(layout), device, KeepAlive(std::move(owner)), readonly);
}

Array WrapBuffer(nb::handle exporter, nb::handle dtype, nb::handle strides, bool readonly) {
  return ReadExporter(exporter, dtype, strides, readonly, nullptr);
}

// A copy in C order, in memory of this process's own.
absl::StatusOr<Array> Clone(const Array& array, Device device) {
  ASSIGN_OR_RETURN(Array clone, binding::AllocatePrivate(array.shape(), array.dtype(), device));
  RETURN_IF_ERROR(Copy(array, clone));
  return clone;
}

void CopyArrays(nb::handle src, nb::handle dst, nb::handle how, Stream stream) {
  const Array from = ToArray(src);
  const Array to = ToArray(dst);
  const Conversion conversion = ToConversion(how);
  Blocking([&] { return Copy(from, to, conversion, stream); });
}

void BindBuffer(nb::module_& module) {
  nb::class_<Buffer, Array> buffer(module, "Buffer");
  BindViews(buffer);
  BindSharing(buffer);
  buffer
      .def("counted_view",
           [](const Buffer& self, bool for_program) {
             return Unwrap(binding::MakeCountedView(self, for_program));
           })
      .def("pin", [](const Buffer& self, nb::handle gpu) {
        Blocking([kept = self, device = ToDevice(gpu)] {
          RETURN_IF_ERROR(kept.CheckUsable());
          binding::Pin(kept, device);
          return absl::OkStatus();
        });
      });
  buffer.def("ipc_handle", [](const Buffer& self) {
    const IpcHandle ipc = Unwrap(self.GetIpcHandle());
    return std::tuple(nb::bytes(ipc.handle.data(), ipc.handle.size()), ipc.offset,
                      ipc.allocation_size, ipc.device_uuid);
  });
}

}  // namespace

Array WrapMemory(void* data, Layout layout, Device device, std::shared_ptr<void> owner,
                 bool readonly) {
  return Unwrap(readonly ? Array::Wrap(static_cast<const void*>(data), std::move(layout), device,
                                       std::move(owner))
                         : Array::Wrap(data, std::move(layout), device, std::move(owner)));
}

Array ReadExporter(nb::handle exporter, nb::handle dtype, nb::handle strides, bool readonly,
                   const std::shared_ptr<void>& owner) {
  const DType type = ToDType(dtype);
  Py_buffer view;
  if (PyObject_GetBuffer(exporter.ptr(), &view, PyBUF_STRIDES) != 0) throw nb::python_error();
  const absl::Cleanup release = [&] { PyBuffer_Release(&view); };
  const Dims sizes(view.shape, view.shape + view.ndim);
  const Dims steps = strides.is_none() ? Dims(view.strides, view.strides + view.ndim)
                                       : ToDims(strides, "a stride");
  return WrapMemory(view.buf, Unwrap(Layout::Strided(type, sizes, steps)), Device::Cpu(),
                    owner != nullptr ? owner : KeepAlive(nb::borrow(exporter)),
                    readonly || view.readonly != 0);
}

void BindArrays(nb::module_& module) {
  using nb::literals::operator""_a;
  nb::class_<Array> array(module, "Array");
  BindViews(array);
  array.def_prop_ro("shape", [](const Array& self) { return ToTuple(self.shape()); })
      .def_prop_ro("strides", [](const Array& self) { return ToTuple(self.strides()); })
      .def_prop_ro("dtype", [](const Array& self) { return DTypeName(self.dtype()); })
      .def_prop_ro("device", [](const Array& self) { return self.device().ToString(); })
      .def_prop_ro(
          "gpu", [](const Array& self) { return self.device().index(); }, "-1 for the cpu")
      .def_prop_ro("nbytes", &Array::nbytes)
      .def_prop_ro("readonly", &Array::readonly)
      .def_prop_ro("contiguous", [](const Array& self) { return self.layout().IsContiguous(); })
      .def_prop_ro("usable", [](const Array& self) { return self.CheckUsable().ok(); })
      .def_prop_ro("is_follower",
                   [](const Array& self) { return binding::AttachmentOf(self) != nullptr; })
      .def("attachment", Attachment)
      .def_prop_ro("ptr",
                   [](const Array& self) {
                     Unwrap(self.CheckUsable());
                     return reinterpret_cast<uintptr_t>(self.data());
                   })
      .def(
          "alias",
          [](const Array& self) {
            Unwrap(self.CheckUsable());
            return self;
          },
          "The same view, which closing this one does not close.")
      .def(
          "read",
          [](Array self) {
            return ToBytes(
                Blocking([kept = std::move(self)] { return binding::ReadFinished(kept); }));
          },
          "Its bytes in C order. It waits for no GPU work.")
      .def("clone",
           [](Array self, nb::handle device) {
             return Blocking(
                 [kept = std::move(self), to = ToDevice(device)] { return Clone(kept, to); });
           })
      .def("follow", [](const Array& self, Stream producer, Stream consumer) {
        Blocking([=, device = self.device()] {
          return binding::FollowWork(device, producer, consumer);
        });
      });
  BindBuffer(module);

  module.def("wrap", Wrap);
  module.def("wrap_buffer", WrapBuffer, "exporter"_a, "dtype"_a, "strides"_a = nb::none(),
             "readonly"_a = false);
  module.def("empty_on_host", [](nb::handle shape, nb::handle dtype) {
    return Unwrap(binding::AllocatePrivate(ToDims(shape, "a size"), ToDType(dtype), Device::Cpu()));
  });
  module.def("copy", CopyArrays);
}

}  // namespace bufsrv::python
