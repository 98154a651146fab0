// What `share` and a tensor's reducer need: gathering arrays, and the memory behind an address.
#include <array>

#include "absl/container/flat_hash_map.h"
#include "client/python/src/sharing.h"
#include "client/python/src/tensors.h"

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

// Where an UntypedStorage lies.
struct Spot {
  nb::typed<nb::object, Memory> memory;
  int64_t offset;
  int64_t nbytes;
};

std::optional<Spot> Locate(nb::handle storage) {
  static const Method address_of("data_ptr");
  const void* const data = PyLong_AsVoidPtr(address_of(storage).ptr());
  const auto nbytes = SizeOfStorage(storage);
  const std::optional<FoundMemory> found = FoundMemory::At(data, nbytes);
  if (!found) return std::nullopt;
  return Spot{Memory::Of(*found), found->OffsetOf(data), nbytes};
}

// (memory, offset, nbytes) for a storage in a buffer or a slot.
auto LocateStorage(nb::handle storage) {
  const std::optional<Spot> spot = Locate(storage);
  return spot ? std::optional(std::tuple(spot->memory, spot->offset, spot->nbytes)) : std::nullopt;
}

// (memory, offset, dtype, shape) for a plain, whole tensor in a buffer.
nb::any LocateWhole(nb::handle tensor) {
  const std::optional<Spot> spot = IsPlainTensor(tensor) ? Locate(StorageOf(tensor)) : std::nullopt;
  const bool is_in_buffer = spot && !nb::inst_ptr<Memory>(spot->memory)->found().is_slot();
  const std::optional<Peeked> whole =
      is_in_buffer ? PeekIfWhole(tensor, spot->nbytes) : std::nullopt;
  if (!whole) return nb::borrow<nb::any>(nb::none());
  const Layout& layout = whole->layout;
  // A pickle has each object once.
  static std::array<PyObject*, kDTypeCount> names = {};
  PyObject*& name = names[static_cast<int>(layout.dtype())];
  if (name == nullptr) name = PyUnicode_InternFromString(DTypeName(layout.dtype()));
  return nb::borrow<nb::any>(
      nb::make_tuple(spot->memory, spot->offset, nb::handle(name), ToTuple(layout.shape())));
}

// `daemon` is a Client, or some Memory of the daemon's. `arrays` has what ToArray() takes. Those
// with an index in `staying` keep their device, as all do if `device` is None.
auto Gather(const char* operation, nb::handle daemon, const nb::typed<nb::list, nb::any>& arrays,
            const std::vector<size_t>& staying, int64_t least_alignment, nb::handle device,
            nb::handle timeout, const Traits& traits) {
  const std::optional<Device> target = UnlessNone(device, ToDevice);
  const auto options = With<AllocateOptions>(traits, {std::nullopt, ToTimeout(timeout)});
  const std::shared_ptr<void> owner = KeepAlive(arrays);
  std::vector<binding::Wanted> wanted;
  wanted.reserve(arrays.size());
  for (const nb::handle each : arrays) {
    Array array = Unwrap(Annotate(operation, ReadOperand(each, owner)));
    const Device place = target.value_or(array.device());
    wanted.push_back({std::move(array), place, least_alignment});
  }
  for (const size_t index : staying) wanted.at(index).device = wanted.at(index).array.device();
  const auto gather = [&](const auto& where) {
    return Blocking([&] { return binding::Gather(operation, where, wanted, options); });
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
  nb::class_<Memory>(module, "Memory")
      .def_prop_ro("is_slot", [](const Memory& self) { return self.found().is_slot(); })
      .def("share", [](const Memory& self) {
        return ToBytes(Blocking([&]() -> absl::StatusOr<std::string> {
          ASSIGN_OR_RETURN(const Buffer bytes, Annotate("sending a tensor", self.found().Bytes()));
          return bytes.Share();
        }));
      });
  module.def("locate_storage", LocateStorage);
  module.def("locate_whole", LocateWhole);
  module.def("gather", Gather);
  module.def("view_at", ViewAt);
  module.def("tensor_at",
             [](const Buffer& bytes, int64_t offset, nb::handle dtype, nb::handle shape) {
               return ToSharedTensor(ViewAt(bytes, offset, dtype, shape, nb::none()));
             });
  module.def("offset_of", [](const Buffer& view) { return view.layout().offset(); });
}

}  // namespace bufsrv::python
