#ifndef BUFSRV_CLIENT_PYTHON_SRC_SHARING_H_
#define BUFSRV_CLIENT_PYTHON_SRC_SHARING_H_

#include "client/cpp/binding.h"
#include "client/python/src/boundary.h"

namespace bufsrv::python {

// NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): Python owns the argument.
inline const Buffer& MemoryOf(const Buffer& buffer) { return buffer; }
inline const Buffer& MemoryOf(const Bundle& bundle) { return bundle.bytes(); }
// Closing or labelling the result does the same to `stored`.
template <typename T>
Buffer& MutableMemoryOf(T& stored) {
  return const_cast<Buffer&>(MemoryOf(stored));
}

// Returns the object that the array's follower keeps, which `make` gives the first time. None
// unless the array is a follower or a view of one, and is open.
nb::any Attachment(const Array& array, nb::handle make);
// Both move only if `check(read)` returns, where `read(key)` gives the bytes of an entry of the new
// version. An InvalidArgument that it raises is given the version's name and number.
bool Refresh(Buffer follower, nb::handle timeout, nb::handle check);
void Wake(Buffer follower, nb::handle timeout, nb::handle check);

// Binds the properties and methods that a Buffer and a Bundle have in common.
template <typename T, typename... Bases>
void BindSharing(nb::class_<T, Bases...>& type) {
  using nb::literals::operator""_a;
  type.def_prop_ro("name", &T::name)
      .def_prop_ro("version", &T::version)
      .def_prop_ro("metadata",
                   [](const T& self) { return *binding::SnapshotOf(MemoryOf(self)).metadata; })
      .def_prop_ro("durable", &T::durable)
      .def_prop_ro("usable", [](const T& self) { return MemoryOf(self).CheckUsable().ok(); })
      .def_prop_ro("is_asleep",
                   [](const T& self) { return binding::SnapshotOf(MemoryOf(self)).is_asleep; })
      .def("refresh", [](const T& self, nb::handle timeout,
                         nb::handle check) { return Refresh(MemoryOf(self), timeout, check); })
      .def("sleep", [](T self) { Blocking([&] { return self.Sleep(); }); })
      .def("wake", [](const T& self, nb::handle timeout,
                      nb::handle check) { Wake(MemoryOf(self), timeout, check); })
      .def_static("open",
                  [](const nb::bytes& reference) {
                    const std::string bytes(reference.c_str(), reference.size());
                    return Blocking([&] { return T::Open(bytes); });
                  })
      .def("publish",
           [](T& self, nb::handle name, nb::handle metadata, Stream stream) {
             const std::string text = ToName(name);
             const Metadata pairs = ToMetadata(metadata);
             T published = self;
             const uint64_t version =
                 Blocking([&] { return published.Publish(text, pairs, stream); });
             if (MemoryOf(self).CheckUsable().ok()) self = std::move(published);
             return version;
           })
      .def(
          "share",
          [](T self, Stream stream, int64_t opens) {
            return ToBytes(Blocking(
                [stream, opens, kept = std::move(self)] { return kept.Share(stream, opens); }));
          },
          "stream"_a = nb::none(), "opens"_a = 1)
      .def("duplicate",
           [](T self) {
             return Blocking([kept = Stored(std::move(self))] { return binding::Duplicate(kept); });
           })
      .def("give_back_unseen",
           [](T& self) { binding::CloseFrame(MutableMemoryOf(self), {}, FrameOutcome::kUnseen); })
      .def("close_frame",
           [](T& self, Stream stream, bool failed) {
             binding::CloseFrame(MutableMemoryOf(self), stream,
                                 failed ? FrameOutcome::kFailed : FrameOutcome::kDone);
           })
      .def("expect_close", [](const T& self) { binding::ExpectClose(MemoryOf(self)); })
      .def("forget_stream",
           [](const T& self) { binding::SetReleaseStream(MemoryOf(self), {}, {}); })
      .def("close", &T::Close);
}

}  // namespace bufsrv::python

#endif  // BUFSRV_CLIENT_PYTHON_SRC_SHARING_H_
