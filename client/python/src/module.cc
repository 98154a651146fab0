// bufsrv._core: the private extension behind the typed package.

#include <sys/mman.h>

#include "absl/synchronization/mutex.h"
#include "client/cpp/binding.h"
#include "client/python/src/boundary.h"

NB_MODULE(_core, module) {
  using namespace bufsrv::python;
  // Programs rightly exit with buffers still held.
  nb::set_leak_warnings(false);
  // Debian builds Abseil with this on. It slows every lock, and takes one of its own across a fork.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  module.attr("version") = BUFSRV_VERSION;
  module.attr("max_rank") = bufsrv::kMaxRank;
  module.attr("alignment") = bufsrv::kBufferAlignment;
  // Python builds for an old glibc, such as conda's, have no os.memfd_create().
  module.def("memfd_create", [](const char* name) {
    const int descriptor = memfd_create(name, MFD_CLOEXEC);
    if (descriptor >= 0) return descriptor;
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  });
  const nb::dict item_sizes;
  for (int index = 0; index < bufsrv::kDTypeCount; ++index) {
    const auto dtype = static_cast<bufsrv::DType>(index);
    item_sizes[DTypeName(dtype)] = ItemSize(dtype);
  }
  module.attr("item_sizes") = item_sizes;
  BindHooks();
  BindBufferProtocol(module);
  BindArrays(module);
  BindDlpack(module);
  BindBundles(module);
  BindChannels(module);
  BindClients(module);
  BindImages(module);
  BindJpegs(module);
  BindOutline(module);
  BindSteps(module);
  BindCalls(module);
  BindBatches(module);
  BindTensors(module);
  BindTwins(module);
  BindCluster(module);
}
