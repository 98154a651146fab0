// The memory that the simulated driver knows in this process, and who may touch it.
#ifndef BUFSRV_TESTS_CPP_SIMULATED_ADDRESS_SPACE_H_
#define BUFSRV_TESTS_CPP_SIMULATED_ADDRESS_SPACE_H_

#include <sys/types.h>

#include <array>
#include <cstddef>
#include <map>
#include <mutex>

#include "tests/cpp/simulated/world.h"

namespace bufsrv::test::simulated {

// Device memory that is mapped in this process, or host memory that is pinned.
struct Mapping {
  enum Kind : uint8_t { kMalloc, kImported, kPool, kVmm, kPinned };

  // What that GPU's kernels may do with it, as mprotect() takes it.
  int AccessOf(int index) const;

  Kind kind;
  size_t bytes;
  int gpu;
  int fd = -1;                     // of kMalloc memory
  ino_t file = 0;                  // of kImported memory
  std::array<int, 3> access = {};  // what each GPU has been given
  std::array<int, 3> opened = {};  // how often each context has opened kImported memory
};

struct AddressSpace {
  static AddressSpace& Get();

  // The mapping that has all those bytes, or null.
  Mapping* Find(const void* data, size_t bytes = 1);
  // Copies between any memory, whoever may reach it.
  void Copy(void* to, const void* from, size_t bytes);

  std::recursive_mutex mutex;
  std::map<std::byte*, Mapping> mappings;
};

}  // namespace bufsrv::test::simulated

#endif  // BUFSRV_TESTS_CPP_SIMULATED_ADDRESS_SPACE_H_
