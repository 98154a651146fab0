// Bundle.
#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_map.h"
#include "client/python/src/sharing.h"

namespace bufsrv::python {
namespace {

// Entries that are the same array share one result, so that a framework sees one tensor.
nb::typed<nb::dict, nb::str, nb::any> Export(
    const Bundle& bundle, const nb::typed<nb::callable, nb::any(nb::any)>& convert,
    bool as_capsules) {
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization)
  const Bundle kept = bundle;  // `convert` may let another thread close it
  Unwrap(kept.bytes().CheckUsable());
  // Otherwise the results so far would be searched for cycles again and again.
  const absl::Cleanup resume = [was_on = PyGC_Disable()] {
    if (was_on != 0) PyGC_Enable();
  };
  nb::dict results;
  // The last entry that was converted at each offset, and its result.
  absl::flat_hash_map<int64_t, std::pair<const std::string*, nb::handle>> by_offset;
  by_offset.reserve(kept.size());
  for (size_t index = 0; index < kept.size(); ++index) {
    const std::string& key = kept.key(index);
    Buffer entry = Unwrap(kept.Get(key));
    auto& [known, result] = by_offset[entry.layout().offset()];
    nb::object made = nb::borrow(result);
    if (known == nullptr || Unwrap(kept.Get(*known)).layout() != entry.layout()) {
      made = convert(as_capsules ? ToCapsule(entry) : nb::cast(std::move(entry)));
      known = &key;
      result = made;
    }
    results[nb::cast(key)] = made;
  }
  return results;
}

}  // namespace

void BindBundles(nb::module_& module) {
  using nb::literals::operator""_a;
  module.attr("pickle_key") = kPickleKey;
  nb::class_<Bundle> bundle(module, "Bundle");
  BindSharing(bundle);
  bundle.def_prop_ro("size", &Bundle::size)
      .def_prop_ro("device", [](const Bundle& self) { return self.device().ToString(); })
      .def_prop_ro("nbytes", [](const Bundle& self) { return self.bytes().nbytes(); })
      .def_prop_ro("readonly", &Bundle::readonly)
      .def_prop_ro("is_follower",
                   [](const Bundle& self) { return binding::SnapshotOf(self.bytes()).is_follower; })
      .def("keys",
           [](const Bundle& self) {
             nb::typed<nb::list, nb::str> keys = nb::list();
             for (size_t index = 0; index < self.size(); ++index) keys.append(self.key(index));
             return keys;
           })
      .def("contains", &Bundle::contains)
      .def("get", [](const Bundle& self, const std::string& key) { return Unwrap(self.Get(key)); })
      .def_prop_ro("is_untrusted",
                   [](const Bundle& self) {
                     Unwrap(self.bytes().CheckUsable());
                     return binding::IsUntrusted(self.bytes());
                   })
      .def("read",
           [](const Bundle& self, const std::string& key) {
             return ToBytes(Blocking(
                 [array = Unwrap(self.Get(key))] { return binding::ReadFinished(array); }));
           })
      .def("carve",
           [](const Bundle& self, nb::handle fields) {
             return Unwrap(binding::Carve(self, ToFields(fields)));
           })
      .def("export", Export, "convert"_a, "as_capsules"_a = false);
}

}  // namespace bufsrv::python
