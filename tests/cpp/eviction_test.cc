// Evicting and bringing back, with host memory in place of a GPU.
#include <atomic>
#include <cstring>
#include <future>
#include <random>
#include <thread>

#include "tests/cpp/open_store.h"
#include "tests/cpp/support.h"

namespace bufsrv::test {
namespace {

class EvictionTest : public testing::Test {
 protected:
  using Code = absl::StatusCode;
  using RequestId = server::RequestId;
  static constexpr int64_t kUnit = server::kAllocationUnit;

  // The limits are in units.
  void Start(int gpu_limit, int host_limit = 64) {
    OpenStore::Options options = {.gpus = std::set{0}};
    ASSERT_OK(options.memory.limit.Add(absl::StrCat("cuda=", gpu_limit * kUnit)));
    ASSERT_OK(options.memory.limit.Add(absl::StrCat("cpu=", host_limit * kUnit)));
    options.memory.open_source = [](Device, MemoryKind) { return HostMemory(); };
    options.copy_block = [this](const server::Block& from, const server::Block& to) {
      ++(to.device.is_gpu() ? uploads_ : downloads_);
      std::memcpy(to.data(), from.data(), from.layout.nbytes());
      return during_crossing_();
    };
    options.journal = [this](const std::string& name, const server::Entry* entry) {
      return journal_(name, entry);
    };
    store_ = std::make_unique<OpenStore>(std::move(options));
    session_ = Must(store_->holds().OpenSession(/*pid=*/77));
  }

  RequestId NewRequest() { return {session_, ++last_request_}; }
  static Layout Units(int count) {
    return Must(Layout::Contiguous(DType::kUint8, {count * kUnit}));
  }

  // Each byte is the name's first letter.
  absl::Status Put(const std::string& name, int units = 1,
                   server::Traits traits = {.readonly = true, .evictable = true}) {
    const auto view = store_->MakeBuffer({Device::Cuda(0), Units(units), traits});
    if (!view.ok()) return view.status();
    std::memset(view->block->data(), name.front(), units * kUnit);
    return store_->Publish(ById(view->block->id), name, {}).status();
  }

  // Gets the name, and checks the bytes.
  absl::StatusOr<RequestId> Get(const std::string& name, absl::Duration timeout = {}) {
    const RequestId request = NewRequest();
    auto pending = store_->StartGet(
        {name, 0, request, timeout, /*must_exist=*/true, /*unmaps_at_release=*/true});
    ++joined_;
    const absl::StatusOr<server::Granted> granted = pending.get();
    if (!granted.ok()) return granted.status();
    const server::Block& block = *granted->entry->view.block;
    EXPECT_EQ(block.data()[0], std::byte(name.front()));
    EXPECT_EQ(block.data()[block.layout.nbytes() - 1], std::byte(name.front()));
    return request;
  }
  void Use(const std::string& name) { store_->Release(Must(Get(name))); }

  std::future<absl::StatusOr<RequestId>> GetLater(const std::string& name) {
    const int before = joined_;
    auto result = std::async(std::launch::async, [this, name] { return Get(name, kLong); });
    EXPECT_TRUE(Eventually([&] { return joined_ > before; }));
    return result;
  }

  std::string Resident() {
    std::string names;
    for (const server::EntryPtr& entry : store_->catalog().List("", "", 100)) {
      if (!entry->view.block->is_evicted()) names += entry->name;
    }
    return names;
  }
  int64_t Reserved(Device device) { return store_->allocator().UsageOf(device).reserved_bytes; }

  static constexpr absl::Duration kLong = absl::Seconds(60);
  std::atomic<int> uploads_ = 0;
  std::atomic<int> downloads_ = 0;
  std::atomic<int> joined_ = 0;
  std::function<absl::Status()> during_crossing_ = [] { return absl::OkStatus(); };
  server::Catalog::Journal journal_ = OpenStore::Options().journal;
  std::unique_ptr<OpenStore> store_;
  uint64_t session_ = 0;
  std::atomic<uint64_t> last_request_ = 0;
};

TEST_F(EvictionTest, TheLeastRecentlyUsedGoesFirstAndAHeldOneNever) {
  Start(3);
  for (const char* name : {"a", "b", "c"}) ASSERT_OK(Put(name));
  const RequestId b = Must(Get("b"));
  Use("a");
  ASSERT_OK(Put("d"));
  EXPECT_EQ(Resident(), "abd");
  ASSERT_OK(Put("e", 1, {}));
  EXPECT_EQ(Resident(), "bde");
  store_->Release(b);  // which counts as a use
  Use("c");
  EXPECT_EQ(Resident(), "bce");
}

TEST_F(EvictionTest, OnlyTheFirstEvictionCopiesAndDeletingFreesBothCopies) {
  Start(1);
  ASSERT_OK(Put("a"));
  ASSERT_OK(Put("b"));
  for (const char* name : {"a", "b", "a", "b"}) Use(name);
  EXPECT_EQ(downloads_, 2);
  EXPECT_EQ(uploads_, 4);
  ASSERT_OK(store_->Evict("b"));
  EXPECT_EQ(Reserved(Device::Cuda(0)), 0);
  EXPECT_EQ(Reserved(Device::Cpu()), 2 * kUnit);
  for (const char* name : {"a", "b"}) ASSERT_OK(store_->Delete(name));
  EXPECT_TRUE(Eventually([&] { return Reserved(Device::Cpu()) == 0; }));
}

TEST_F(EvictionTest, NothingIsEvictedInVain) {
  Start(3);
  ASSERT_OK(Put("a"));
  ASSERT_OK(Put("b", 2));
  Must(Get("b"));
  EXPECT_THAT(Put("c", 2), Fails(Code::kResourceExhausted, "'b' is held by pid 77"));
  EXPECT_EQ(Resident(), "ab");
}

TEST_F(EvictionTest, AFullHostLeavesTheNameOnTheGpu) {
  Start(3, /*host_limit=*/1);
  ASSERT_OK(Put("a", 2));
  ASSERT_OK(Put("b"));
  EXPECT_THAT(store_->Evict("a"), Fails(Code::kResourceExhausted, "its copy in host memory"));
  EXPECT_THAT(Put("c", 2), Fails(Code::kResourceExhausted, "host memory has no room for 'a'"));
  ASSERT_OK(Put("c"));
  EXPECT_EQ(Resident(), "ac");
  Use("a");
}

TEST_F(EvictionTest, EvictSaysWhyItCannot) {
  Start(4);
  ASSERT_OK(Put("a"));
  ASSERT_OK(Put("p", 1, {.readonly = true}));
  EXPECT_THAT(Put("q", 1, {.evictable = true}), Fails(Code::kInvalidArgument, "read-only"));
  EXPECT_THAT(store_->Evict("p"), Fails(Code::kInvalidArgument, "not evictable"));
  EXPECT_THAT(store_->Evict("x"), Fails(Code::kNotFound, "'x'"));
  const RequestId held = Must(Get("a"));
  EXPECT_THAT(store_->Evict("a"), Fails(Code::kInvalidArgument, "held by pid 77"));
  store_->Release(held);
  Must(store_->ShareNow(Must(store_->Locate(ByName("a"))).block->id));
  EXPECT_THAT(store_->Evict("a"), Fails(Code::kInvalidArgument, "a reference"));
}

TEST_F(EvictionTest, ABufferKeepsItsIdAndAllItsNames) {
  Start(1);
  ASSERT_OK(Put("a"));
  const uint64_t id = Must(store_->Locate(ByName("a"))).block->id;
  ASSERT_OK(store_->Publish(ById(id), "a2", {}));
  ASSERT_OK(store_->Evict("a2"));
  ASSERT_OK(store_->Publish(ByName("a"), "a3", {}));
  EXPECT_EQ(Resident(), "");
  EXPECT_EQ(Must(store_->Resolve(ById(id))).block->data()[0], std::byte{'a'});
  EXPECT_EQ(Resident(), "aa2a3");
  v1::CopyRequest copy;
  *copy.mutable_source() = ByName("a");
  *copy.mutable_destination() = ById(id);
  EXPECT_THAT(store_->Copy(copy), Fails(Code::kInvalidArgument, "read-only"));
}

TEST_F(EvictionTest, AHolderThatComesDuringTheCopyKeepsTheName) {
  Start(1);
  ASSERT_OK(Put("a"));
  during_crossing_ = [&] { return Get("a").status(); };
  EXPECT_THAT(Put("b"), Fails(Code::kResourceExhausted, "'a' is held"));
  EXPECT_EQ(Resident(), "a");
}

TEST_F(EvictionTest, AFailedCopyOrJournalLosesNothing) {
  Start(1);
  ASSERT_OK(Put("a", 1, {.durable = true, .readonly = true, .evictable = true}));
  absl::Status crossing = absl::InternalError("the bus");
  absl::Status recording = absl::InternalError("the keeper");
  during_crossing_ = [&] { return crossing; };
  journal_ = [&](const std::string& /*name*/, const server::Entry* entry) {
    EXPECT_NE(entry->view.block->residence->host_copy(), nullptr);
    return recording;
  };
  EXPECT_THAT(store_->Evict("a"), Fails(Code::kInternal, "the bus"));
  crossing = absl::OkStatus();
  EXPECT_THAT(store_->Evict("a"), Fails(Code::kInternal, "the keeper"));
  EXPECT_EQ(Resident(), "a");
  recording = absl::OkStatus();
  ASSERT_OK(store_->Evict("a"));
  crossing = absl::InternalError("the bus");
  EXPECT_THAT(Get("a"), Fails(Code::kInternal, "the bus"));
  crossing = absl::OkStatus();
  Use("a");
}

TEST_F(EvictionTest, AHolderThatComesBackAtOnceGoesBehindOneThatWaits) {
  Start(1);
  ASSERT_OK(Put("b"));
  ASSERT_OK(Put("a"));
  const RequestId a = Must(Get("a"));
  auto b = GetLater("b");
  store_->Release(a);
  EXPECT_THAT(Get("a"), Fails(Code::kResourceExhausted, "no room"));
  EXPECT_OK(b.get());
}

TEST_F(EvictionTest, HoldersThatOverlapDoNotKeepAnotherOut) {
  Start(1);
  ASSERT_OK(Put("b"));
  ASSERT_OK(Put("a"));
  const RequestId first = Must(Get("a"));
  auto b = GetLater("b");
  auto second = GetLater("a");
  store_->Release(first);
  store_->Release(Must(b.get()));
  EXPECT_OK(second.get());
}

TEST_F(EvictionTest, OneThatCannotGetRoomDoesNotHoldUpThoseThatCan) {
  Start(2);
  ASSERT_OK(Put("b", 2));
  ASSERT_OK(Put("c"));
  ASSERT_OK(Put("a"));
  Must(Get("a"));
  auto b = GetLater("b");
  EXPECT_OK(GetLater("c").get());
  ASSERT_OK(store_->Delete("b"));
  EXPECT_THAT(b.get(), Fails(Code::kNotFound, "'b'"));
}

TEST_F(EvictionTest, ThreadsThatTakeTurnsAllFinishAndSeeTheirOwnBytes) {
  Start(3);
  const std::array<std::pair<std::string, int>, 4> models = {
      {{"a", 1}, {"b", 2}, {"c", 3}, {"d", 1}}};
  for (const auto& [name, units] : models) ASSERT_OK(Put(name, units));
  std::vector<std::thread> threads;
  threads.reserve(6);
  for (int seed = 0; seed < 6; ++seed) {
    threads.emplace_back([&, seed] {
      std::mt19937 random(seed);
      for (int round = 0; round < Rounds(30); ++round) {
        const auto& [name, units] = models[random() % models.size()];
        if (random() % 8 == 0) store_->Evict(name).IgnoreError();
        if (random() % 8 == 0) Put(name, units).IgnoreError();
        store_->Release(Must(Get(name, kLong)));
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (const auto& [name, units] : models) ASSERT_OK(store_->Delete(name));
  EXPECT_TRUE(Eventually([&] { return Reserved(Device::Cpu()) + Reserved(Device::Cuda(0)) == 0; }));
}

}  // namespace
}  // namespace bufsrv::test
