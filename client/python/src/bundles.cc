// Bundle.
#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_map.h"
#include "client/python/src/sharing.h"

namespace bufsrv::python {
namespace {

// Entries that are the same array share one result, so that a framework sees one tensor. Unless it
// is None, `from_capsule` is a quicker way than `convert` for the dtypes that every DLPack has.
nb::typed<nb::dict, nb::str, nb::any> Export(
    const Bundle& bundle, const nb::typed<nb::callable, nb::any(nb::any)>& convert,
    nb::handle from_capsule) {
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
      made = IsInEveryDlpack(entry.dtype()) && !from_capsule.is_none()
                 ? from_capsule(ToCapsule(entry))
                 : convert(nb::cast(std::move(entry)));
      known = &key;
      result = made;
    }
    results[nb::cast(key)] = made;
  }
  return results;
}

// Returns each of those entries' offset and dtype.
auto ListOffsets(const Bundle& bundle, const std::vector<std::string>& keys) {
  std::vector<std::tuple<int64_t, const char*>> described;
  described.reserve(keys.size());
  for (const std::string& key : keys) {
    const Buffer entry = Unwrap(bundle.Get(key));
    described.emplace_back(entry.layout().offset(), DTypeName(entry.dtype()));
  }
  return described;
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
      .def_prop_ro("memory", [](const Bundle& self) { return self.bytes(); })
      .def("attachment",
           [](const Bundle& self, nb::handle make) { return Attachment(self.bytes(), make); })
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
      .def("list_offsets", ListOffsets)
      .def("export", Export, "convert"_a, "from_capsule"_a = nb::none());
}

}  // namespace bufsrv::python
