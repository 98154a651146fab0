// What the library asks of Python in the middle of a call or of a destructor, and what
// bufsrv._endings tells it.
#include <sys/syscall.h>
#include <unistd.h>

#include "client/cpp/binding.h"
#include "client/python/src/boundary.h"
#include "common/util/warn.h"

namespace bufsrv::python {
namespace {

using binding::Outcome;

// Whether an uncaught exception is ending this thread.
thread_local bool thread_has_failed = false;
// The code that runs a multiprocessing child's target. Null in other processes.
PyObject* child_runner = nullptr;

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

// Calls a function of bufsrv._endings with the exception that is being raised, or None, and then
// the other arguments. It gives true, false or None. An interruption counts as a failure.
template <typename... Arguments>
Outcome AskEndings(const char* function, Arguments... arguments) {
  std::optional<nb::python_error> raised;
  if (PyErr_Occurred() != nullptr) raised.emplace();
  Outcome outcome = Outcome::kFailed;
  try {
    const nb::object failed = nb::module_::import_("bufsrv._endings")
                                  .attr(function)(raised ? raised->value() : Py_None, arguments...);
    if (!failed.is(Py_True)) outcome = failed.is_none() ? Outcome::kUnknown : Outcome::kFinished;
  } catch (const nb::python_error& error) {
    RaiseLater(error);
  }
  if (raised) raised->restore();
  return outcome;
}

Outcome OutcomeOfDrop(binding::Dropped what) {
  if (Py_IsInitialized() == 0) return Outcome::kUnknown;
  if (thread_has_failed) return Outcome::kFailed;
  Outcome outcome = Outcome::kFinished;
  if (!KnowsPython()) return outcome;
  // It runs for each frame of a queue, so it asks Python only if something is out of the ordinary.
  WithGil([&] {
    const bool is_raising = PyErr_Occurred() != nullptr;
    nb::handle caller;
    {
      const nb::error_scope keep_any_exception;
      caller = reinterpret_cast<PyObject*>(PyEval_GetFrame());
    }
    const auto code = [&] {
      return nb::steal(reinterpret_cast<PyObject*>(
          PyFrame_GetCode(reinterpret_cast<PyFrameObject*>(caller.ptr()))));
    };
    const bool is_after_the_program = caller.is_valid() ? code().is(child_runner) : OnMainThread();
    if (!is_raising && !is_after_the_program) return;
    outcome = AskEndings("drop_is_failure", caller.is_valid() ? caller : Py_None,
                         what == binding::Dropped::kFrame);
  });
  return outcome;
}

}  // namespace

bool IsFailingNow() {
  return PyErr_Occurred() != nullptr && Py_IsInitialized() != 0 &&
         AskEndings("fails_frame") == Outcome::kFailed;
}

void BindHooks(nb::module_& module) {
  using nb::literals::operator""_a;
  binding::SetHooks({IsInterrupted, IsCapturing, OutcomeOfDrop});
  SetWarner(WarnInPython);
  module.def("note_thread_failure", [] { thread_has_failed = true; });
  module.def("note_child_runner", [](nb::object code) { child_runner = code.release().ptr(); });
  module.def("set_exit_is_signalled", binding::SetExitIsSignalled);
  module.def(
      "guess_exit_later",
      [](bool failed, bool closes_all) {
        // Python is initialized until its threads have ended and its exit handlers have run.
        binding::GuessExitLater(failed, closes_all, [] { return Py_IsInitialized() != 0; });
      },
      "failed"_a, "closes_all"_a);
  module.def("finish_before_exit", binding::FinishBeforeExit);
}

}  // namespace bufsrv::python
