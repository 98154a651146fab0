#include "tests/cpp/simulated/address_space.h"

#include <sys/mman.h>

#include <cstring>

#include "tests/cpp/simulated/gpu.h"

namespace bufsrv::test::simulated {
namespace {

void RunWith(const std::function<int(const Mapping&)>& access, const std::function<void()>& work) {
  AddressSpace& space = AddressSpace::Get();
  const std::scoped_lock lock(space.mutex);
  const auto protect = [&](bool opens) {
    for (const auto& [data, mapping] : space.mappings) {
      if (const int allowed = access(mapping); allowed != 0 && mapping.kind != Mapping::kPinned) {
        mprotect(data, mapping.bytes, opens ? allowed : PROT_NONE);
      }
    }
  };
  protect(true);
  work();
  protect(false);
}

}  // namespace

int Mapping::AccessOf(int index) const {
  // Peer access covers cudaMalloc memory alone.
  const bool is_shared = kind == kMalloc && ContextAt(index).has_peer_access;
  const bool is_own = index == gpu && (kind == kMalloc || kind == kPool);
  return is_shared || is_own || opened.at(index) > 0 ? PROT_READ | PROT_WRITE : access.at(index);
}

AddressSpace& AddressSpace::Get() {
  static auto* const instance = new AddressSpace;
  return *instance;
}

Mapping* AddressSpace::Find(const void* data, size_t bytes) {
  auto* const first = static_cast<std::byte*>(const_cast<void*>(data));
  auto found = mappings.upper_bound(first);
  if (found == mappings.begin()) return nullptr;
  --found;
  return first + bytes <= found->first + found->second.bytes ? &found->second : nullptr;
}

void AddressSpace::Copy(void* to, const void* from, size_t bytes) {
  const std::scoped_lock lock(mutex);
  const auto access = [target = Find(to), source = Find(from)](const Mapping& mapping) {
    return &mapping == target || &mapping == source ? PROT_READ | PROT_WRITE : PROT_NONE;
  };
  RunWith(access, [&] { std::memmove(to, from, bytes); });
}

void RunOnGpu(int index, const std::function<void()>& work) {
  RunWith([index](const Mapping& mapping) { return mapping.AccessOf(index); }, work);
}

bool simulated_read(int index, const void* from, void* to, size_t bytes) {
  cuInit(0);
  cuDevicePrimaryCtxRetain(nullptr, index);
  if (HostIs("peers")) ContextAt(index).has_peer_access = true;
  AddressSpace& space = AddressSpace::Get();
  const std::scoped_lock lock(space.mutex);
  const Mapping* const mapping = space.Find(from, bytes);
  if (mapping == nullptr || mapping->AccessOf(index) == PROT_NONE) return false;
  space.Copy(to, from, bytes);
  return true;
}

}  // namespace bufsrv::test::simulated
