#include "server/names/forked_children.h"

#include <fcntl.h>
#include <sys/stat.h>

namespace bufsrv::server {
namespace {

// Returns the first `count` words of the file, or none if it has fewer.
std::vector<uint64_t> ReadWords(const Fd& file, size_t count) {
  std::vector<uint64_t> words(count);
  const auto bytes = static_cast<ssize_t>(count * sizeof(uint64_t));
  if (pread(file.get(), words.data(), bytes, 0) != bytes) words.clear();
  return words;
}

}  // namespace

void ForkedChildren::Add(uint64_t session, Fd list) {
  constexpr off_t kMostBytes = 64 << 20;
  struct stat facts = {};
  const bool is_valid = fcntl(list.get(), F_GET_SEALS) == 0 && fstat(list.get(), &facts) == 0 &&
                        facts.st_size <= kMostBytes;
  const std::vector<uint64_t> words =
      ReadWords(list, is_valid ? facts.st_size / sizeof(uint64_t) : 0);
  if (words.empty()) return holds_.RetireHostBuffers(session);
  Child child = {std::move(list), std::vector<std::shared_ptr<void>>(words.size())};
  for (size_t index = 1; index < words.size(); ++index) {
    const std::shared_ptr<Block> block =
        words[index] != 0 ? holds_.BlockOf({session, words[index]}) : nullptr;
    if (block != nullptr && !block->device.is_gpu()) {
      child.memory[index] = allocator_.KeepMemory(*block);
    }
  }
  mutex_.Lock();
  children_.push_back(std::move(child));
  const bool had_timer = std::exchange(has_timer_, true);
  mutex_.Unlock();
  had_timer ? void(Collect()) : CollectPeriodically();
}

bool ForkedChildren::Collect() {
  MutexLock lock(&mutex_);
  // Linux refuses this seal for as long as any process has the list mapped.
  bool has_changed = children_.remove_if([](const Child& child) {
    return fcntl(child.list.get(), F_ADD_SEALS, F_SEAL_WRITE) == 0;
  }) > 0;
  for (Child& child : children_) {
    const std::vector<uint64_t> first = ReadWords(child.list, 1);
    if (first.empty() || std::exchange(child.dropped, first[0]) == first[0]) continue;
    const std::vector<uint64_t> words = ReadWords(child.list, child.memory.size());
    for (size_t index = 1; index < words.size(); ++index) {
      if (words[index] == 0) has_changed |= std::exchange(child.memory[index], nullptr) != nullptr;
    }
  }
  return has_changed;
}

void ForkedChildren::CollectPeriodically() {
  Collect();
  MutexLock lock(&mutex_);
  has_timer_ = !children_.empty();
  if (has_timer_) timer_.After(absl::Milliseconds(100), [this] { CollectPeriodically(); });
}

}  // namespace bufsrv::server
