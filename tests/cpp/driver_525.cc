// With $LD_AUDIT naming this, bufsrv's program and extension find only the driver calls that CUDA
// 12.0 has, as on driver 525. That goes for their CUDA runtime too. The rest of the process finds
// them all, so a PyTorch for a later CUDA still works.
#pragma GCC visibility push(default)
#include <link.h>
#pragma GCC visibility pop

#include <cuda.h>
#include <sys/auxv.h>

#include <cstdint>
#include <cstring>

namespace {

constexpr int kVersion = 12000;

decltype(&cuGetProcAddress) get_address = nullptr;

CUresult GetOldAddress(const char* name, void** out, int version, cuuint64_t flags,
                       CUdriverProcAddressQueryResult* found) {
  const CUresult result =
      get_address(name, out, version < kVersion ? version : kVersion, flags, found);
  if (*out == reinterpret_cast<void*>(get_address)) *out = reinterpret_cast<void*>(GetOldAddress);
  return result;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
#pragma GCC visibility push(default)
extern "C" {

unsigned int la_version(unsigned int version) { return version; }

unsigned int la_objopen(link_map* object, Lmid_t /*space*/, uintptr_t* /*cookie*/) {
  const char* path = object->l_name;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  if (*path == '\0') path = reinterpret_cast<const char*>(getauxval(AT_EXECFN));
  const char* const slash = std::strrchr(path, '/');
  const bool is_ours = std::strstr(path, "/bufsrv/_core.") != nullptr ||
                       (slash != nullptr && std::strcmp(slash, "/bufsrv") == 0);
  return is_ours ? LA_FLG_BINDFROM : 0;
}

uintptr_t la_symbind64(Elf64_Sym* symbol, unsigned int /*index*/, uintptr_t* /*user*/,
                       uintptr_t* /*definer*/, unsigned int* flags, const char* name) {
  if ((*flags & LA_SYMB_DLSYM) == 0) return symbol->st_value;
  // The only such call that bufsrv looks up by name. The runtime asks cuGetProcAddress for its own.
  if (std::strcmp(name, "cuCtxRecordEvent") == 0) return 0;
  if (std::strcmp(name, "cuGetProcAddress_v2") != 0) return symbol->st_value;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  get_address = reinterpret_cast<decltype(get_address)>(symbol->st_value);
  return reinterpret_cast<uintptr_t>(GetOldAddress);
}

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
