// Seeded random operations on the store, with faults at the device seam and in the journal, checked
// after each step against a model that is only maps.
#include <algorithm>
#include <random>
#include <set>

#include "absl/strings/match.h"
#include "tests/cpp/flaky_memory.h"
#include "tests/cpp/open_store.h"
#include "tests/cpp/support.h"

namespace bufsrv::test {
namespace {

using server::RequestId;

constexpr int64_t kLimit = 24 << 20;
constexpr int64_t kClientLimit = 8 << 20;
constexpr size_t kMaxNames = 6;

class World {
 public:
  explicit World(int seed) : random_(seed) {}

  void Step() {
    if (sessions_.size() < 3) sessions_.insert(Must(store_.holds().OpenSession(1)));
    const std::string name(1, static_cast<char>('a' + random_() % 8));
    switch (random_() % 12) {
      case 0:
      case 1:
      case 2:
        return Allocate();
      case 3:
      case 4:
        return Publish(name);
      case 5:
        return Get(name);
      case 6:
        return Delete(name);
      case 7:
        return random_() % 2 == 0 ? Share() : Redeem();
      case 8:
        return random_() % 4 == 0 ? Kill(Pick(sessions_)) : void();
      default:
        return Release();
    }
  }

  void Check() {
    std::set<uint64_t> live;
    for (const auto& [holder, id] : holds_) live.insert(id);
    for (const auto& [name, named] : names_) live.insert(named.id);
    for (const auto& [ticket, id] : tickets_) live.insert(id);
    int64_t used = 0;
    std::erase_if(blocks_, [&](const auto& entry) {
      const auto& [id, block] = entry;
      const auto found = store_.allocator().Find(id);
      EXPECT_EQ(found != nullptr, live.contains(id));
      if (found == nullptr) return true;
      used += block.size;
      EXPECT_EQ(found->data()[0], block.mark);
      EXPECT_EQ(found->data()[block.size - 1], block.mark);
      return false;
    });
    const server::Usage usage = store_.allocator().UsageOf(Device::Cpu());
    EXPECT_EQ(usage.used_bytes, used);
    EXPECT_EQ(usage.buffers, std::ssize(live));
    EXPECT_LE(used + usage.retired_bytes, usage.reserved_bytes);
    EXPECT_LE(usage.reserved_bytes, kLimit);

    std::map<std::string, Named> listed;
    std::map<std::string, Named> durable;
    for (const auto& entry : store_.catalog().List("", "", SIZE_MAX)) {
      listed[entry->name] = {entry->view.block->id, entry->version};
      if (entry->view.block->traits.durable) durable[entry->name] = listed[entry->name];
    }
    EXPECT_TRUE(listed == names_);
    EXPECT_TRUE(durable == journal_);
  }

  void End() {
    flaky_ = false;
    while (!tickets_.empty()) Redeem();
    while (!sessions_.empty()) Kill(*sessions_.begin());
    while (!names_.empty()) Delete(std::string(names_.begin()->first));
    Check();
    EXPECT_TRUE(
        Eventually([&] { return store_.allocator().UsageOf(Device::Cpu()).reserved_bytes == 0; }));
  }

 private:
  struct Block {
    int64_t size;
    uint64_t maker;
    std::byte mark;
  };
  struct Named {
    uint64_t id;
    uint64_t version;
    bool operator==(const Named&) const = default;
  };

  template <typename Items>
  typename Items::value_type Pick(const Items& items) {
    return *std::next(items.begin(), random_() % items.size());
  }

  absl::Status Fault() {
    if (!flaky_ || random_() % 6 != 0) return absl::OkStatus();
    ++faults_;
    return absl::ResourceExhaustedError("injected");
  }

  OpenStore::Options Options() {
    const auto journal = [this](const std::string& name, const server::Entry* entry) {
      absl::Status status = Fault();
      if (status.ok()) journal_.erase(name);
      if (status.ok() && entry != nullptr) journal_[name] = {entry->view.block->id, entry->version};
      return status;
    };
    const auto open = [this](Device, MemoryKind) {
      return std::make_unique<FlakyMemory>([this] { return Fault(); });
    };
    return {.memory = {.limit = server::Quota(kLimit),
                       .client_limit = server::Quota(kClientLimit),
                       .pool_ttl = absl::Milliseconds(2),
                       .unmap_wait = absl::Milliseconds(2),
                       .open_source = open},
            .max_names = kMaxNames,
            .journal = journal};
  }

  void Hold(uint64_t session, const std::shared_ptr<server::Block>& block) {
    ASSERT_OK(store_.holds().Grant({session, ++last_hold_}, block));
    holds_[{session, last_hold_}] = block->id;
  }

  void Allocate() {
    const uint64_t session = Pick(sessions_);
    const int64_t size = 256 * (1 + static_cast<int64_t>(random_() % (1 << random_() % 15)));
    const bool durable = random_() % 4 == 0;
    int64_t made = size;
    for (const auto& [id, block] : blocks_) made += block.maker == session ? block.size : 0;
    const auto view = store_.MakeBuffer({Device::Cpu(),
                                         Must(Layout::Contiguous(DType::kUint8, {size})),
                                         {.durable = durable, .maker = session}});
    if (!view.ok() || made > kClientLimit) {
      EXPECT_THAT(view, Fails(absl::StatusCode::kResourceExhausted, "no room"));
      EXPECT_EQ(absl::StrContains(view.status().message(), "--client-limit"), made > kClientLimit);
      return;
    }
    const server::Block& block = *view->block;
    const uint64_t allocation = block.extent.allocation->id;
    EXPECT_FALSE(closed_.contains(allocation));
    EXPECT_TRUE(used_allocations_.insert(allocation).second || !durable);
    if (durable) closed_.insert(allocation);
    blocks_[block.id] = {size, session, static_cast<std::byte>(random_())};
    std::fill_n(block.data(), size, blocks_[block.id].mark);
    Hold(session, view->block);
  }

  void Publish(const std::string& name) {
    if (holds_.empty()) return;
    const uint64_t id = Pick(holds_).second;
    const int faults = faults_;
    const auto entry = store_.catalog().Publish({Must(store_.Resolve(ById(id))), name, 0, {}});
    ASSERT_EQ(entry.ok(),
              faults == faults_ && (names_.contains(name) || names_.size() < kMaxNames));
    if (!entry.ok()) return;
    EXPECT_LT(std::exchange(last_version_, (*entry)->version), (*entry)->version);
    names_[name] = {id, last_version_};
  }

  void Get(const std::string& name) {
    const auto entry = store_.catalog().Find(name);
    ASSERT_EQ(entry.ok(), names_.contains(name));
    if (entry.ok()) Hold(Pick(sessions_), (*entry)->view.block);
  }

  void Delete(const std::string& name) {
    const int faults = faults_;
    const bool deleted = store_.catalog().Delete(name).ok();
    EXPECT_EQ(deleted, faults == faults_ && names_.erase(name) > 0);
  }

  void Share() {
    if (holds_.empty()) return;
    const uint64_t id = Pick(holds_).second;
    tickets_[Must(store_.tickets().Issue(store_.allocator().Find(id), 1, 0, 0))] = id;
  }

  void Redeem() {
    if (tickets_.empty()) return;
    const auto [ticket, id] = Pick(tickets_);
    const auto block = store_.allocator().Find(id);
    if (!sessions_.empty()) Hold(Pick(sessions_), block);
    store_.tickets().Redeem(ticket, *block);
    tickets_.erase(ticket);
  }

  void Release() {
    if (holds_.empty()) return;
    const auto holder = Pick(holds_).first;
    store_.holds().Release(RequestId{holder.first, holder.second});
    holds_.erase(holder);
  }

  void Kill(uint64_t session) {
    store_.holds().EndSession(session);
    sessions_.erase(session);
    std::erase_if(holds_, [&](const auto& entry) { return entry.first.first == session; });
  }

  std::mt19937 random_;
  bool flaky_ = true;
  int faults_ = 0;
  uint64_t last_hold_ = 0;
  uint64_t last_version_ = 0;
  std::set<uint64_t> sessions_;
  std::map<uint64_t, Block> blocks_;
  std::map<std::pair<uint64_t, uint64_t>, uint64_t> holds_;  // session and hold, to block
  std::map<uint64_t, uint64_t> tickets_;
  std::map<std::string, Named> names_;
  std::map<std::string, Named> journal_;
  std::set<uint64_t> used_allocations_;
  std::set<uint64_t> closed_;  // allocations that may take no new tenant
  OpenStore store_{Options()};
};

TEST(ModelTest, TheStoreAgreesWithItAtEachStep) {
  for (int seed = 0; seed < Rounds(8); ++seed) {
    World world(seed);
    for (int step = 0; step < 2000; ++step) {
      world.Step();
      world.Check();
      ASSERT_FALSE(HasFailure()) << "seed " << seed << ", step " << step;
    }
    world.End();
  }
}

}  // namespace
}  // namespace bufsrv::test
