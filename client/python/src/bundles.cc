// Bundle.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "client/cpp/access.h"
#include "client/python/src/boundary.h"

namespace bufsrv::python {

void BindBundles(nb::module_& module) {
  using nb::literals::operator""_a;
  nb::class_<Bundle>(module, "Bundle")
      .def_prop_ro("size", &Bundle::size)
      .def_prop_ro("whole", &internal::Access::BytesOf, "Its own bytes, so closing them closes it.")
      .def("keys",
           [](const Bundle& self) {
             nb::typed<nb::list, nb::str> keys = nb::list();
             for (size_t index = 0; index < self.size(); ++index) keys.append(self.key(index));
             return keys;
           })
      .def("contains", &Bundle::contains)
      .def(
          "get", [](const Bundle& self, const std::string& key) { return Unwrap(self.Get(key)); },
          "key"_a);
}

}  // namespace bufsrv::python
