#include "client/python/src/boundary.h"

#include <pthread.h>
#include <unistd.h>

#include <cmath>

namespace bufsrv::python {
namespace {

const char* ErrorClassFor(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kNotFound:
      return "NotFound";
    case absl::StatusCode::kInvalidArgument:
      return "InvalidArgument";
    case absl::StatusCode::kResourceExhausted:
      return "OutOfMemory";
    case absl::StatusCode::kDeadlineExceeded:
      return "Timeout";
    case absl::StatusCode::kUnavailable:
      return "Unavailable";
    case absl::StatusCode::kPermissionDenied:
      return "PermissionDenied";
    case absl::StatusCode::kOutOfRange:
      return "EndOfStream";
    case absl::StatusCode::kAborted:
      return "WriterLost";
    case absl::StatusCode::kUnknown:
      return "RemoteError";
    default:
      return "Error";
  }
}

// While Python finalizes, it ends any other thread that wants the GIL with pthread_exit().
// Unwinding through C++ would abort the process, so such a thread sleeps here for ever.
template <typename Body>
auto RunOrPark(Body body) {
  try {
    return body();
  } catch (const std::exception&) {
    throw;
  } catch (...) {
    for (;;) pause();
  }
}

[[noreturn]] void Refuse(const char* what, const char* wanted, nb::handle got) {
  PyErr_Clear();
  Raise(Invalid(what, " must be ", wanted, ", not ", Show(got)));
}

}  // namespace

nb::handle ErrorType(const char* name) {
  static PyObject* errors = nullptr;
  if (errors == nullptr) errors = nb::module_::import_("bufsrv._errors").release().ptr();
  return PyDict_GetItemString(PyModule_GetDict(errors), name);
}

void Raise(const absl::Status& status, const char* error_class) {
  if (PyErr_Occurred() == nullptr) {
    const nb::handle type =
        ErrorType(error_class != nullptr ? error_class : ErrorClassFor(status.code()));
    // A remote failure's lines are printable already.
    const std::string text =
        absl::IsUnknown(status) ? std::string(status.message()) : Printable(status.message());
    PyErr_SetString(type.ptr(), text.c_str());
  }
  throw nb::python_error();
}

nb::object ToException(const absl::Status& status) {
  return ErrorType(ErrorClassFor(status.code()))(Printable(status.message()).c_str());
}

void RetakeGil(PyThreadState* state) {
  RunOrPark([state] { PyEval_RestoreThread(state); });
  // A call can succeed in the moment that it is interrupted.
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
}

std::shared_ptr<void> KeepAlive(nb::object object) {
  return {object.release().ptr(), [](PyObject* kept) { WithGil([kept] { Py_DECREF(kept); }); }};
}

void WithGil(absl::FunctionRef<void()> body) {
  if (Py_IsInitialized() == 0) return;
  const PyGILState_STATE state = RunOrPark(PyGILState_Ensure);
  RunOrPark(body);
  PyGILState_Release(state);
}

std::string Show(nb::handle object) {
  if (object.is_none()) return "None";
  // Quote() shortens it and makes it safe, but a repr has its own quotes where it needs any.
  const std::string quoted = Quote(nb::repr(object).c_str());
  return absl::StrCat("the ", nb::str(object.type().attr("__name__")).c_str(), " ",
                      quoted.substr(1, quoted.size() - 2));
}

std::string ToText(nb::handle text, const char* what) {
  Py_ssize_t size = 0;
  const char* bytes =
      PyUnicode_Check(text.ptr()) ? PyUnicode_AsUTF8AndSize(text.ptr(), &size) : nullptr;
  if (bytes == nullptr) {
    Refuse(what, PyUnicode_Check(text.ptr()) ? "a str that UTF-8 can encode" : "a str", text);
  }
  return {bytes, static_cast<size_t>(size)};
}

int64_t ToInteger(nb::handle number, const char* what) {
  const int64_t value = PyLong_AsLongLong(number.ptr());
  if (value == -1 && PyErr_Occurred() != nullptr) {
    const bool is_too_large = PyErr_ExceptionMatches(PyExc_OverflowError) != 0;
    Refuse(what, is_too_large ? "an integer of at most 64 bits" : "an integer", number);
  }
  return value;
}

double ToNumber(nb::handle number, const char* what) {
  const double value = PyFloat_AsDouble(number.ptr());
  if (value == -1 && PyErr_Occurred() != nullptr) Refuse(what, "a number", number);
  return value;
}

std::vector<double> ToNumbers(nb::handle numbers, const char* what) {
  if (numbers.is_none()) return {};
  if (PySequence_Check(numbers.ptr()) == 0 || nb::isinstance<nb::str>(numbers)) {
    return {ToNumber(numbers, what)};
  }
  std::vector<double> values;
  for (const nb::handle number : numbers) values.push_back(ToNumber(number, what));
  if (values.empty()) Refuse(what, "at least one number", numbers);
  return values;
}

Dims ToDims(nb::handle sizes, const char* what) {
  const nb::object items =
      nb::steal(PySequence_Check(sizes.ptr()) != 0 ? PySequence_Tuple(sizes.ptr()) : nullptr);
  PyErr_Clear();
  if (!items.is_valid()) return {ToInteger(sizes, what)};
  Dims dims;
  for (const nb::handle size : items) dims.push_back(ToInteger(size, what));
  return dims;
}

Metadata ToMetadata(nb::handle metadata) {
  Metadata result;
  if (metadata.is_none()) return result;
  if (!nb::hasattr(metadata, "items")) Refuse("metadata", "a dict of str to str", metadata);
  for (const nb::handle item : metadata.attr("items")()) {
    const std::string key = ToText(item[0], "a metadata key");
    if (!PyUnicode_Check(item[1].ptr())) {
      Raise(Invalid("a metadata value must be a str, but that of ", Quote(key), " is ",
                    Show(item[1])));
    }
    result[key] = ToText(item[1], "a metadata value");
  }
  return result;
}

absl::Duration ToTimeout(nb::handle seconds) {
  if (seconds.is_none()) return absl::InfiniteDuration();
  const double value = ToNumber(seconds, "timeout");
  if (std::isnan(value)) Refuse("timeout", "a number", seconds);
  return absl::Seconds(value);
}

std::string ToName(nb::handle name) { return ToText(name, "a name"); }

DType ToDType(nb::handle name) { return Unwrap(ParseDType(ToText(name, "dtype"))); }

Device ToDevice(nb::handle name) { return Unwrap(Device::Parse(ToText(nb::str(name), "device"))); }

std::vector<Field> ToFields(nb::handle fields) {
  std::vector<Field> result;
  for (const nb::handle field : fields) {
    result.push_back({ToText(field[0], "a key"), ToDims(field[1], "a size"), ToDType(field[2])});
  }
  return result;
}

Source ToSource(nb::handle source) {
  if (nb::isinstance<Buffer>(source)) return nb::cast<const Buffer&>(source);
  return ToName(source);
}

GetOptions ToGetOptions(nb::handle timeout, nb::handle newer_than) {
  const int64_t version = newer_than.is_none() ? 0 : ToInteger(newer_than, "newer_than");
  return {ToTimeout(timeout), static_cast<uint64_t>(std::max<int64_t>(version, 0))};
}

Conversion ToConversion(nb::handle how) {
  if (how.is_none()) return {};
  const std::string rounding = ToText(how[3], "rounding");
  if (rounding != "trunc" && rounding != "nearest") {
    Refuse("rounding", "'trunc' or 'nearest'", how[3]);
  }
  const auto to_axis = [](nb::handle axis) {
    return static_cast<int>(std::clamp<int64_t>(ToInteger(axis, "axis"), INT32_MIN, INT32_MAX));
  };
  return {.scale = ToNumbers(how[0], "scale"),
          .offset = ToNumbers(how[1], "offset"),
          .axis = UnlessNone(how[2], to_axis),
          .rounding = rounding == "trunc" ? Rounding::kTruncate : Rounding::kNearestEven};
}

IntTuple ToTuple(absl::Span<const int64_t> dims) {
  auto tuple = nb::steal<IntTuple>(PyTuple_New(std::ssize(dims)));
  if (!tuple.is_valid()) throw nb::python_error();
  Py_ssize_t index = 0;
  for (const int64_t size : dims) {
    PyTuple_SetItem(tuple.ptr(), index++, nb::cast(size).release().ptr());
  }
  return tuple;
}

}  // namespace bufsrv::python
