// bufsrv._core: the private extension behind the typed package.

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
  module.def("is_dtype", [](const std::string& name) { return bufsrv::ParseDType(name).ok(); });
  BindHooks();
  BindBufferProtocol(module);
  BindArrays(module);
  BindDlpack(module);
  BindBundles(module);
  BindChannels(module);
  BindClients(module);
  BindImages(module);
  BindSteps(module);
  BindCluster(module);
}
