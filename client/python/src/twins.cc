// What `share` and a tensor's reducer need: gathering arrays, and the memory behind an address.
#include "absl/container/flat_hash_map.h"
#include "client/python/src/sharing.h"

namespace bufsrv::python {
namespace {

using binding::FoundMemory;

// One buffer has one such object at a time. So a pickler, which keeps what it has met, makes one
// reference for all of a message's tensors in that buffer.
class Memory {
 public:
  explicit Memory(FoundMemory found) : found_(std::move(found)) {
    Live()[found_.identity()] = this;
  }
  Memory(Memory&&) = delete;
  ~Memory() { Live().erase(found_.identity()); }

  static nb::object Of(const FoundMemory& found) {
    const auto known = Live().find(found.identity());
    if (known != Live().end()) return nb::find(known->second);
    return nb::cast(std::make_unique<Memory>(found));
  }

  const FoundMemory& found() const { return found_; }

 private:
  // By identity. The GIL guards it.
  static absl::flat_hash_map<const void*, const Memory*>& Live() {
    static auto* const live = new absl::flat_hash_map<const void*, const Memory*>;
    return *live;
  }

  const FoundMemory found_;
};

std::optional<std::tuple<nb::typed<nb::object, Memory>, int64_t>> FindMemory(uintptr_t address,
                                                                             int64_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const void* const data = reinterpret_cast<const void*>(address);
  const std::optional<FoundMemory> found = FoundMemory::At(data, bytes);
  if (!found) return std::nullopt;
  return {{Memory::Of(*found), found->OffsetOf(data)}};
}

// `daemon` is a Client, or some Memory of the daemon's. `arrays` has what ToArray() takes. Those
// with an index in `staying` keep their device, as all do if `device` is None.
auto Gather(nb::handle daemon, const nb::typed<nb::list, nb::any>& arrays,
            const std::vector<size_t>& staying, int64_t least_alignment, nb::handle device,
            nb::handle timeout, const Traits& traits) {
  const std::optional<Device> target = UnlessNone(device, ToDevice);
  const auto options = With<AllocateOptions>(traits, {std::nullopt, ToTimeout(timeout)});
  const std::shared_ptr<void> owner = KeepAlive(arrays);
  std::vector<binding::Wanted> wanted;
  wanted.reserve(arrays.size());
  for (const nb::handle each : arrays) {
    Array array = Unwrap(Annotate("share", ReadOperand(each, owner)));
    const Device place = target.value_or(array.device());
    wanted.push_back({std::move(array), place, least_alignment});
  }
  for (const size_t index : staying) wanted.at(index).device = wanted.at(index).array.device();
  const auto gather = [&](const auto& where) {
    return Blocking([&] { return binding::Gather(where, wanted, options); });
  };
  binding::Gathered gathered = nb::isinstance<Client>(daemon)
                                   ? gather(nb::cast<const Client&>(daemon))
                                   : gather(nb::cast<const Memory&>(daemon).found());
  return std::tuple(std::move(gathered.buffers), std::move(gathered.views),
                    std::move(gathered.indices));
}

// The array at `offset` in a buffer's bytes. Without strides it is in C order.
Buffer ViewAt(const Buffer& bytes, int64_t offset, nb::handle dtype, nb::handle shape,
              nb::handle strides) {
  const Layout dense = Unwrap(Layout::Contiguous(ToDType(dtype), ToDims(shape, "a size")));
  const Dims steps = strides.is_none() ? dense.strides() : ToDims(strides, "a stride");
  return Unwrap(binding::ViewWithin(
      bytes, Unwrap(Layout::Strided(dense.dtype(), dense.shape(), steps, offset))));
}

}  // namespace

void BindTwins(nb::module_& module) {
  using nb::literals::operator""_a;
  nb::class_<Memory>(module, "Memory")
      .def_prop_ro("is_slot", [](const Memory& self) { return self.found().is_slot(); })
      .def("share", [](const Memory& self) {
        return ToBytes(Blocking([&]() -> absl::StatusOr<std::string> {
          ASSIGN_OR_RETURN(const Buffer bytes, Annotate("sending a tensor", self.found().Bytes()));
          return bytes.Share();
        }));
      });
  module.def("find_memory", FindMemory);
  module.def("gather", Gather);
  module.def("view_at", ViewAt, "bytes"_a, "offset"_a, "dtype"_a, "shape"_a,
             "strides"_a = nb::none());
  module.def("offset_of", [](const Buffer& view) { return view.layout().offset(); });
}

}  // namespace bufsrv::python
