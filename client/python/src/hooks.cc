// What the library asks of Python in the middle of a call or of a destructor.
#include <sys/syscall.h>
#include <unistd.h>

#include "client/cpp/binding.h"
#include "client/python/src/boundary.h"
#include "common/util/warn.h"

namespace bufsrv::python {
namespace {

// glibc 2.28 has no gettid().
bool OnMainThread() { return syscall(SYS_gettid) == getpid(); }

// Whether the thread may run Python code. One that Python has never seen has nothing to tell.
bool KnowsPython() { return Py_IsInitialized() != 0 && PyGILState_GetThisThreadState() != nullptr; }

// A signal handler may raise in any Python code that a hook runs, and a destructor cannot pass that
// on. So the main thread raises it at its next chance.
void RaiseLater(const nb::python_error& error) {
  const auto raise = [](void* argument) {
    const nb::object exception = nb::steal(static_cast<PyObject*>(argument));
    PyErr_SetObject(exception.type().ptr(), exception.ptr());
    return -1;
  };
  if (OnMainThread()) Py_AddPendingCall(raise, error.value().inc_ref().ptr());
}

bool IsInterrupted() {
  // Only the main thread runs signal handlers. The exception stays set until Raise() finds it.
  bool interrupted = false;
  if (OnMainThread()) {
    WithGil([&] { interrupted = PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0; });
  }
  return interrupted;
}

void WarnInPython(const std::string& message) {
  WithGil([&] {
    const nb::error_scope keep_any_exception;
    // It fails if the program has made warnings errors.
    if (PyErr_WarnEx(PyExc_RuntimeWarning, message.c_str(), 2) != 0) RaiseLater(nb::python_error());
  });
}

bool IsCapturing() {
  bool capturing = false;
  if (!KnowsPython()) return capturing;
  WithGil([&] {
    const nb::error_scope keep_any_exception;
    static PyObject* ask = nullptr;
    try {
      if (ask == nullptr) {
        ask = nb::object(nb::module_::import_("bufsrv._streams").attr("is_capturing"))
                  .release()
                  .ptr();
      }
      capturing = nb::handle(ask)().is(Py_True);
    } catch (const nb::python_error& error) {
      // With no answer, only a capture is safe to assume.
      capturing = true;
      RaiseLater(error);
    }
  });
  return capturing;
}

bool IsUnwinding() {
  bool unwinding = false;
  if (KnowsPython()) WithGil([&] { unwinding = PyErr_Occurred() != nullptr; });
  return unwinding;
}

}  // namespace

void BindHooks() {
  binding::SetHooks({IsInterrupted, IsCapturing, IsUnwinding});
  SetWarner(WarnInPython);
}

}  // namespace bufsrv::python
