#ifndef BUFSRV_CLIENT_PYTHON_SRC_SHARING_H_
#define BUFSRV_CLIENT_PYTHON_SRC_SHARING_H_

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "client/python/src/boundary.h"

namespace bufsrv::python {

inline bool IsUsable(const Buffer& buffer) { return buffer.CheckUsable().ok(); }
inline bool IsUsable(const Bundle& bundle) { return IsUsable(bundle.bytes()); }

// Binds the properties and methods that a Buffer and a Bundle have in common.
template <typename T, typename... Bases>
void BindSharing(nb::class_<T, Bases...>& type) {
  using nb::literals::operator""_a;
  type.def_prop_ro("name", &T::name)
      .def_prop_ro("version", &T::version)
      .def_prop_ro("metadata", &T::metadata)
      .def_prop_ro("durable", &T::durable)
      .def_prop_ro("usable", [](const T& self) { return IsUsable(self); })
      .def_static("open",
                  [](const nb::bytes& reference) {
                    const std::string bytes(reference.c_str(), reference.size());
                    return Blocking([&] { return T::Open(bytes); });
                  })
      .def(
          "publish",
          [](T& self, nb::handle name, nb::handle metadata, Stream stream) {
            const std::string text = ToText(name, "a name");
            const Metadata pairs = ToMetadata(metadata);
            T published = self;
            const uint64_t version =
                Blocking([&] { return published.Publish(text, pairs, stream); });
            if (IsUsable(self)) self = std::move(published);
            return version;
          },
          "name"_a.none(), "metadata"_a.none(), "stream"_a.none())
      .def(
          "share",
          [](T self, Stream stream) {
            const std::string reference =
                Blocking([stream, kept = std::move(self)] { return kept.Share(stream); });
            return nb::bytes(reference.data(), reference.size());
          },
          "stream"_a = nb::none())
      .def("close", &T::Close, "stream"_a.none());
}

}  // namespace bufsrv::python

#endif  // BUFSRV_CLIENT_PYTHON_SRC_SHARING_H_
