// Makes the twin of the usual batch without pickling it, which saves `share` a third of its time.
//
// Such a batch is a tree of dicts, lists and tuples. Its keys are immutable built-in values, and so
// are its leaves, unless they are whole tensors with no attributes and storages of their own.
#include "absl/container/flat_hash_set.h"
#include "client/cpp/binding.h"
#include "client/python/src/tensors.h"

namespace bufsrv::python {
namespace {

constexpr int kDeepest = 32;

bool IsAtom(nb::handle object) {
  PyObject* const each = object.ptr();
  return PyUnicode_CheckExact(each) || PyLong_CheckExact(each) || PyFloat_CheckExact(each) ||
         PyBytes_CheckExact(each) || PyBool_Check(each) || object.is_none();
}

// Copies a tree, with what `replace` gives for each leaf that is no atom. The result is invalid if
// any of those is, or if the object is no such tree.
class TreeCopier {
 public:
  explicit TreeCopier(absl::FunctionRef<nb::object(nb::handle)> replace) : replace_(replace) {}

  // NOLINTNEXTLINE(misc-no-recursion): at most kDeepest times
  nb::object Copy(nb::handle object, int depth = 0) {
    if (IsAtom(object)) return nb::borrow(object);
    const bool is_dict = PyDict_CheckExact(object.ptr());
    const bool is_tuple = PyTuple_CheckExact(object.ptr());
    if (!is_dict && !is_tuple && !PyList_CheckExact(object.ptr())) return replace_(object);
    if (depth == kDeepest || !seen_.insert(object.ptr()).second) return {};
    if (is_dict) {
      nb::dict copy;
      for (const auto [key, value] : nb::borrow<nb::dict>(object)) {
        const nb::object item = IsAtom(key) ? Copy(value, depth + 1) : nb::object();
        if (!item.is_valid()) return {};
        copy[key] = item;
      }
      return copy;
    }
    nb::list copy;
    for (const nb::handle value : object) {
      const nb::object item = Copy(value, depth + 1);
      if (!item.is_valid()) return {};
      copy.append(item);
    }
    return is_tuple ? nb::object(nb::tuple(copy)) : copy;
  }

 private:
  const absl::FunctionRef<nb::object(nb::handle)> replace_;
  absl::flat_hash_set<PyObject*> seen_;
};

// Returns the twin; or None, having done nothing, if `batch` is no such batch.
nb::any ShareBatch(const Client& client, nb::handle batch, nb::handle device, nb::handle timeout,
                   const Traits& traits) {
  static PyObject* const kAttributes = PyUnicode_InternFromString("__dict__");
  nb::list tensors;
  const auto take = [&](nb::handle leaf) {
    if (!IsPlainTensor(leaf) || nb::len(nb::getattr(leaf, kAttributes)) > 0) return nb::object();
    tensors.append(leaf);
    return nb::borrow(leaf);
  };
  // Another thread may change the batch itself during the call.
  const nb::object copy = TreeCopier(take).Copy(batch);
  nb::list storages;
  auto sources = copy.is_valid() ? PeekIfWholeAndApart(tensors, storages) : std::nullopt;
  if (!sources) return nb::borrow<nb::any>(nb::none());

  const std::optional<Device> target = UnlessNone(device, ToDevice);
  const auto options = With<AllocateOptions>(traits, {std::nullopt, ToTimeout(timeout)});
  std::vector<binding::Wanted> wanted;
  wanted.reserve(sources->size());
  for (auto& [first, layout, own] : *sources) {
    wanted.push_back({WrapMemory(first, std::move(layout), own, nullptr, /*readonly=*/false),
                      target.value_or(own)});
  }
  const binding::Gathered gathered =
      Blocking([&] { return binding::Gather("share", client, wanted, options); });
  auto next = gathered.views.begin();
  const auto give = [&](nb::handle /*leaf*/) -> nb::object { return ToSharedTensor(*next++); };
  return nb::borrow<nb::any>(TreeCopier(give).Copy(copy));
}

}  // namespace

void BindBatches(nb::module_& module) { module.def("share_batch", ShareBatch); }

}  // namespace bufsrv::python
