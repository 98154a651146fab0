#include "common/memory/driver_library.h"

#include <dlfcn.h>

#include <atomic>

#include "absl/strings/str_cat.h"
#include "common/util/status.h"

// cuda.h renames a function to its current version with a macro; this spells the new name.
#define BUFSRV_QUOTED(name) #name
#define BUFSRV_SYMBOL(name) BUFSRV_QUOTED(name)

namespace bufsrv::gpu {
namespace {

// A build runs on every driver of its major version of CUDA, and on all later ones.
constexpr int kMajor = CUDA_VERSION / 1000;
static_assert(kMajor == 12 || kMajor == 13, "name the first driver of this version of CUDA");
constexpr int kFirstDriver = kMajor == 12 ? 525 : 580;

DriverLibrary Load() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return {.usable = Unavailable("no NVIDIA driver is installed")};
  const auto look_up = [&]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    return function != nullptr;
  };
  const char* missing = nullptr;
  DriverLibrary loaded;
  Driver& d = loaded.calls;
  decltype(&cuDriverGetVersion) get_version = nullptr;
  if (look_up(get_version, BUFSRV_SYMBOL(cuDriverGetVersion))) get_version(&loaded.version);
  look_up(d.ctx_record_event, BUFSRV_SYMBOL(cuCtxRecordEvent));
#define BUFSRV_FIND(member, function) \
  if (!look_up(d.member, BUFSRV_SYMBOL(function))) missing = BUFSRV_SYMBOL(function);
  BUFSRV_DRIVER_CALLS(BUFSRV_FIND)
#undef BUFSRV_FIND
  loaded.is_installed = d.exchange_capture_mode != nullptr;  // the newest of those calls: CUDA 10.1
  if (loaded.version / 1000 < kMajor) {
    loaded.usable = Unavailable("the NVIDIA driver is too old: ", loaded.DescribeVersions());
  } else if (missing != nullptr) {
    loaded.usable =
        Unavailable("the NVIDIA driver lacks ", missing, ": ", loaded.DescribeVersions());
  }
  return loaded;
}

}  // namespace

std::string DriverLibrary::VersionText() const {
  return absl::StrCat(version / 1000, ".", version % 1000 / 10);
}

std::string DriverLibrary::DescribeVersions() const {
  return absl::StrCat("it is for CUDA ", VersionText(), ", and this build of bufsrv needs CUDA ",
                      kMajor, ".0 or later, which is driver ", kFirstDriver);
}

// It takes no lock, which a fork could leave locked. Threads that race load the same.
const DriverLibrary& LoadedDriver() {
  static constinit std::atomic<const DriverLibrary*> loaded = nullptr;
  const DriverLibrary* known = loaded.load(std::memory_order_acquire);
  if (known != nullptr) return *known;
  const auto* const fresh = new DriverLibrary(Load());
  if (loaded.compare_exchange_strong(known, fresh)) return *fresh;
  delete fresh;
  return *known;
}

}  // namespace bufsrv::gpu
