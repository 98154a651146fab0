// Crossing between Python and the library: errors, the GIL, and arguments.
#ifndef BUFSRV_CLIENT_PYTHON_SRC_BOUNDARY_H_
#define BUFSRV_CLIENT_PYTHON_SRC_BOUNDARY_H_

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <exception>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "bufsrv/client.h"
#include "common/util/status.h"
#include "common/util/text.h"

// An nb::handle argument may be None, as a std::optional one may. The converters below then take
// it, or refuse it in their own words.
template <>
struct nanobind::detail::has_arg_defaults<nanobind::handle> : std::true_type {};

namespace bufsrv::python {

namespace nb = nanobind;

// The class of bufsrv._errors with that name. After its first call it runs no Python code, in which
// a signal's handler could raise.
nb::handle ErrorType(const char* name);

// Raises the class of bufsrv._errors for the status's code, or the one that is named.
[[noreturn]] void Raise(const absl::Status& status, const char* error_class = nullptr);

// The exception that Raise() would raise.
nb::object ToException(const absl::Status& status);

inline void Unwrap(const absl::Status& status) {
  if (!status.ok()) Raise(status);
}

template <typename T>
T Unwrap(absl::StatusOr<T> result) {
  Unwrap(result.status());
  return *std::move(result);
}

// Takes the GIL back after PyEval_SaveThread(), and throws any Python exception that is pending, as
// after Ctrl-C. If another thread is finalizing the interpreter, this never returns.
void RetakeGil(PyThreadState* state);

// Runs `body` without the GIL, and raises its failure. Another thread may close a Buffer meanwhile,
// so `body` works on copies.
template <typename Body>
auto Blocking(const Body& body) {
  PyThreadState* const state = PyEval_SaveThread();
  auto result = body();
  RetakeGil(state);
  return Unwrap(std::move(result));
}

// Keeps `object` alive. The result may be dropped on any thread, at any time.
std::shared_ptr<void> KeepAlive(nb::object object);

// Runs `body` with the GIL, from any thread. Does nothing once the interpreter is going.
void WithGil(absl::FunctionRef<void()> body);

// A call of the library that calls back into Python. It carries the callback's exception across.
class CallWithCallback {
 public:
  // As Blocking(), but the callback's exception takes the place of the result.
  template <typename Body>
  auto Run(const Body& body) {
    decltype(body()) result;
    Blocking([&] {
      result = body();
      return absl::OkStatus();
    });
    if (raised_) std::rethrow_exception(raised_);
    return Unwrap(std::move(result));
  }

  // As WithGil(), from within Run().
  void CallBack(absl::FunctionRef<void()> body) {
    WithGil([&] {
      try {
        body();
      } catch (const std::exception&) {
        raised_ = std::current_exception();
      }
    });
  }

 private:
  std::exception_ptr raised_;
};

// An object as a message names it: "the int 1".
std::string Show(nb::handle object);

// These raise InvalidArgument, naming `what`, for an object of the wrong kind.
std::string ToText(nb::handle text, const char* what);
int64_t ToInteger(nb::handle number, const char* what);
double ToNumber(nb::handle number, const char* what);
Dims ToDims(nb::handle sizes, const char* what);                      // one integer, or several
std::vector<double> ToNumbers(nb::handle numbers, const char* what);  // None, one, or several
std::string ToName(nb::handle name);
Metadata ToMetadata(nb::handle metadata);
absl::Duration ToTimeout(nb::handle seconds);
DType ToDType(nb::handle name);
Device ToDevice(nb::handle name);
std::vector<Field> ToFields(nb::handle fields);  // (key, shape, dtype) for each
Source ToSource(nb::handle source);              // a _core.Buffer, or a name
GetOptions ToGetOptions(nb::handle timeout, nb::handle newer_than);
Conversion ToConversion(nb::handle how);  // None, or (scale, offset, axis, rounding)

// `names` are in the order of the enum's values.
template <typename Enum>
Enum ToChoice(nb::handle name, const char* what, std::initializer_list<const char*> names) {
  const std::string text = ToText(name, what);
  const auto* const found = std::find(names.begin(), names.end(), text);
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  std::string choices;
  for (const char* const& known : names) {
    const char* const separator = &known + 1 == names.end() ? " or " : ", ";
    absl::StrAppend(&choices, choices.empty() ? "" : separator, Quote(known));
  }
  Raise(Invalid("the ", what, " ", Quote(text), " is unknown; use ", choices));
}

template <typename Convert>
auto UnlessNone(nb::handle object, Convert convert) -> std::optional<decltype(convert(object))> {
  if (object.is_none()) return std::nullopt;
  return convert(object);
}

// Whether a new buffer is durable, read-only and evictable.
using Traits = std::tuple<bool, bool, bool>;

template <typename Options>
Options With(const Traits& traits, Options options) {
  std::tie(options.durable, options.readonly, options.evictable) = traits;
  return options;
}

using IntTuple = nb::typed<nb::tuple, int, nb::ellipsis>;
IntTuple ToTuple(absl::Span<const int64_t> dims);
inline nb::bytes ToBytes(std::string_view data) { return nb::bytes(data.data(), data.size()); }

// Connects the library's hooks to Ctrl-C, to graph captures, and to exceptions.
void BindHooks();
void BindBufferProtocol(nb::module_& module);
void BindArrays(nb::module_& module);
void BindDlpack(nb::module_& module);
void BindBundles(nb::module_& module);
void BindCalls(nb::module_& module);
void BindChannels(nb::module_& module);
void BindClients(nb::module_& module);
void BindImages(nb::module_& module);
void BindJpegs(nb::module_& module);
void BindOutline(nb::module_& module);
void BindSteps(nb::module_& module);
void BindBatches(nb::module_& module);
void BindTensors(nb::module_& module);
void BindTwins(nb::module_& module);
void BindCluster(nb::module_& module);

// Returns a DLPack capsule of the array. Every framework takes an unversioned one (before 1.0).
nb::object ToCapsule(const Array& array, bool versioned = false, bool is_copied = false);
// Whether every supported PyTorch takes a capsule of that type.
inline bool IsInEveryDlpack(DType dtype) {
  return !IsOpaque(dtype) && (!IsFloat(dtype) || ItemSize(dtype) > 1);
}
// What a torch.Tensor says of its memory, unchecked. It fails unless _core.can_exchange() is true
// for that type, and an Array can have such a layout and device.
struct Peeked {
  void* first;
  Layout layout;
  Device device;
};
absl::StatusOr<Peeked> PeekTensor(nb::handle tensor);
// Array::Wrap(), for memory that is read-only or not.
Array WrapMemory(void* data, Layout layout, Device device, std::shared_ptr<void> owner,
                 bool readonly);

// Views a NumPy array or a memoryview, whose memory stays in place for as long as the object lives.
// It does not ask for the format, since NumPy has none for ml_dtypes. `strides`, unless None,
// replace those of the protocol, in which NumPy changes the stride of an axis of size 1. `owner`
// keeps the object alive; if that is null, the array does.
Array ReadExporter(nb::handle exporter, nb::handle dtype, nb::handle strides, bool readonly,
                   const std::shared_ptr<void>& owner);

// Returns the Array behind a _core.Array, a DLPack capsule, a pair (exporter, dtype), or a plain
// torch.Tensor if _core.can_exchange() is true for that type. Making a Python object is much of a
// small copy's time.
Array ToArray(nb::handle array);
// As ToArray(), but it returns a failure. `owner` keeps a tensor alive, which is quicker for many
// tensors; if that is null, the array keeps the tensor's storage.
absl::StatusOr<Array> ReadOperand(nb::handle array, const std::shared_ptr<void>& owner);

// Converts a flat list [key, array, key, array, ...] of what ToArray() takes.
KeyedArrays ToKeyedArrays(nb::handle arrays);

// Converts the source of a put or a send: a list as ToKeyedArrays() does, and else as ToArray().
inline Arrays ToArrayOrArrays(nb::handle source) {
  if (nb::isinstance<nb::list>(source)) return ToKeyedArrays(source);
  return ToArray(source);
}

}  // namespace bufsrv::python

#endif  // BUFSRV_CLIENT_PYTHON_SRC_BOUNDARY_H_
