// The daemon's rules, without a socket.
#include <sys/mman.h>

#include <cstring>
#include <future>
#include <random>
#include <set>

#include "absl/time/clock.h"
#include "tests/cpp/flaky_memory.h"
#include "tests/cpp/open_store.h"
#include "tests/cpp/support.h"

namespace bufsrv::test {
namespace {

using absl::StatusCode;
using server::Usage;
using server::View;

constexpr int64_t kMib = 1 << 20;
constexpr Device kCpu = Device::Cpu();

absl::StatusOr<View> Allocate(OpenStore& store, int64_t bytes, absl::Duration timeout = {}) {
  return store.MakeBuffer({kCpu, Must(Layout::Contiguous(DType::kUint8, {bytes}))}, timeout);
}

Usage UsageOf(OpenStore& store) { return store.allocator().UsageOf(kCpu); }

TEST(AllocatorTest, RandomUseNeverOverlapsAndEndsWhereItBegan) {
  for (int seed = 0; seed < Rounds(10); ++seed) {
    std::mt19937 random(seed);
    const auto open = [&](Device, MemoryKind) {
      return std::make_unique<FlakyMemory>([&] {
        return random() % 8 == 0 ? absl::ResourceExhaustedError("injected") : absl::OkStatus();
      });
    };
    OpenStore store({.memory = {.limit = server::Quota(64 * kMib),
                                .pool_ttl = absl::Milliseconds(1),
                                .open_source = open}});
    std::map<const std::byte*, View> live;
    int64_t used = 0;
    for (int step = 0; step < 3000; ++step) {
      if (!live.empty() && random() % 2 == 0) {
        const auto victim = std::next(live.begin(), static_cast<int>(random() % live.size()));
        victim->second.block->retire = random() % 20 == 0;
        used -= victim->second.block->extent.size;
        live.erase(victim);
      } else if (const auto view =
                     Allocate(store, 1 + static_cast<int64_t>(random() % (64 << random() % 18)));
                 view.ok()) {
        const std::byte* data = view->block->data();
        ASSERT_EQ(reinterpret_cast<uintptr_t>(data) % 256, 0);
        const auto after = live.lower_bound(data);
        ASSERT_TRUE(after == live.end() || data + view->layout.nbytes() <= after->first);
        ASSERT_TRUE(after == live.begin() ||
                    std::prev(after)->first + std::prev(after)->second.layout.nbytes() <= data);
        used += (view->layout.nbytes() + 255) / 256 * 256;
        live.emplace(data, *view);
      } else {
        ASSERT_THAT(view, Fails(StatusCode::kResourceExhausted, "no room"));
      }
      const Usage usage = UsageOf(store);
      ASSERT_EQ(usage.buffers, live.size());
      ASSERT_EQ(usage.used_bytes, used);
      ASSERT_LE(usage.used_bytes + usage.retired_bytes, usage.reserved_bytes);
      ASSERT_LE(usage.reserved_bytes, usage.limit_bytes);
    }
    live.clear();
    ASSERT_TRUE(Eventually([&] { return UsageOf(store).reserved_bytes == 0; }));
    ASSERT_EQ(UsageOf(store).retired_bytes, 0);
  }
}

TEST(AllocatorTest, SmallBuffersFillASlabAndTheirGapsMerge) {
  OpenStore store({});
  std::vector<View> views;
  views.reserve(2048);
  for (int i = 0; i < 2048; ++i) views.push_back(Must(Allocate(store, 1024)));
  const std::byte* second = views[1].block->data();
  std::shuffle(views.begin() + 1, views.end() - 1, std::mt19937(views.size()));
  views.erase(views.begin() + 1, views.end() - 1);
  EXPECT_EQ(Must(Allocate(store, kMib)).block->data(), second);
  EXPECT_EQ(UsageOf(store).reserved_bytes, 2 * kMib);
}

TEST(AllocatorTest, ManyBuffersOfAnySizeTakeFewAllocationsAndLittleMoreThanTheirSize) {
  for (const int64_t most : {20'000, 700'000, 1'100'000, 2'200'000, 9'000'000}) {
    OpenStore store({.memory = {.limit = server::Quota((64 << 10) * kMib)}});
    std::mt19937 random(most);
    const auto make = [&] {
      return Must(Allocate(store, most - static_cast<int64_t>(random() % (most / 20))));
    };
    std::vector<View> views;
    std::generate_n(std::back_inserter(views), most < 100'000 ? 100'000 : 3000, make);
    for (int step = 0; step < 10'000; ++step) views[random() % views.size()] = make();

    std::map<std::pair<uint64_t, int64_t>, int64_t> ends;  // by allocation and offset
    std::set<uint64_t> allocations;
    for (const View& view : views) {
      const auto& [allocation, offset, size] = view.block->extent;
      ASSERT_LE(offset + size, allocation->size);
      ends[{allocation->id, offset}] = offset + size;
      allocations.insert(allocation->id);
    }
    ASSERT_EQ(ends.size(), views.size());
    for (auto next = std::next(ends.begin()); next != ends.end(); ++next) {
      const auto& [place, end] = *std::prev(next);
      ASSERT_TRUE(place.first != next->first.first || end <= next->first.second);
    }
    EXPECT_LT(allocations.size(), 300) << most;
    EXPECT_LT(UsageOf(store).reserved_bytes, UsageOf(store).used_bytes * 5 / 4) << most;
  }
}

TEST(AllocatorTest, LargeSlabsLeaveRoomForOthersNearTheLimit) {
  OpenStore store({.memory = {.limit = server::Quota(1000 * kMib)}});
  std::vector<View> views;
  for (absl::StatusOr<View> view; (view = Allocate(store, kMib)).ok();) {
    views.push_back(*view);
    const Usage usage = UsageOf(store);
    ASSERT_LE(usage.reserved_bytes - usage.used_bytes, (1000 * kMib - usage.used_bytes + kMib) / 2);
  }
  EXPECT_EQ(views.size(), 1000);
}

TEST(AllocatorTest, ABlockWhoseMemoryIsKeptComesBack) {
  OpenStore store({});
  std::shared_ptr<server::Block> block = Must(Allocate(store, 1024)).block;
  const uint64_t id = block->id;
  const std::byte* const data = block->data();
  std::shared_ptr<void> kept = store.allocator().KeepMemory(*block);
  const auto find_and_drop = [&] {
    for (int step = 0; step < 10'000; ++step) ASSERT_NE(store.allocator().Find(id), nullptr);
  };
  block = nullptr;
  auto other = std::async(std::launch::async, find_and_drop);
  find_and_drop();
  other.get();
  EXPECT_EQ(UsageOf(store).retired_bytes, 1024);

  block = store.allocator().Find(id);
  kept = nullptr;
  EXPECT_EQ(block->data(), data);
  EXPECT_EQ(UsageOf(store).retired_bytes, 0);
  EXPECT_EQ(UsageOf(store).used_bytes, 1024);
  block = nullptr;
  EXPECT_EQ(store.allocator().Find(id), nullptr);
}

TEST(AllocatorTest, MemoryIsFreedOnlyWhenEveryMapperHasAnsweredOrDied) {
  OpenStore store({.memory = {.limit = server::Quota(4 * kMib),
                              .pool_ttl = absl::Milliseconds(1),
                              .unmap_wait = absl::Milliseconds(100)}});
  std::atomic<int> calm = 0;
  std::atomic<int> urgent = 0;
  store.allocator().SetNotify(
      [&](uint64_t, uint64_t, bool is_urgent) { ++(is_urgent ? urgent : calm); });
  const uint64_t answering = Must(store.holds().OpenSession(1));
  const uint64_t dying = Must(store.holds().OpenSession(2));
  uint64_t allocation = 0;
  {
    const View view = Must(Allocate(store, 4 * kMib));
    allocation = view.block->extent.allocation->id;
    for (const uint64_t session : {answering, dying}) {
      ASSERT_OK(store.holds().Grant({session, 1}, view.block));
      store.holds().Release({session, 1});
    }
  }
  ASSERT_TRUE(Eventually([&] { return calm == 2; }));
  store.allocator().NoteUnmapped(allocation, answering);
  EXPECT_THAT(Allocate(store, 1), Fails(StatusCode::kResourceExhausted, "yet to unmap"));
  EXPECT_TRUE(Eventually([&] { return urgent == 1; }));
  EXPECT_EQ(UsageOf(store).reserved_bytes, 4 * kMib);

  auto waiting =
      std::async(std::launch::async, [&] { return Allocate(store, 4 * kMib, absl::Seconds(30)); });
  store.holds().EndSession(dying);
  EXPECT_NE(Must(waiting.get()).block->extent.allocation->id, allocation);
  store.allocator().SetNotify(nullptr);
}

TEST(AllocatorTest, ARetiredPlaceIsNeverReusedAndCostsOnlyItself) {
  for (const int64_t limit : {2 * kMib, 64 * kMib}) {
    OpenStore store({.memory = {.limit = server::Quota(limit)}});
    std::vector<View> results;
    std::set<const std::byte*> places;
    for (int64_t deaths = 1; deaths <= 500; ++deaths) {
      {
        const View scratch = Must(Allocate(store, 16));
        results.push_back(Must(Allocate(store, 8)));
        ASSERT_TRUE(places.insert(scratch.block->data()).second);
        ASSERT_TRUE(places.insert(results.back().block->data()).second);
        scratch.block->retire = true;
      }
      ASSERT_EQ(UsageOf(store).retired_bytes, 256 * deaths);
    }
    EXPECT_LE(UsageOf(store).reserved_bytes, 4 * kMib);
  }
}

TEST(AllocatorTest, ARetiredAllocationCountsWholeUntilItIsFreed) {
  OpenStore store({});
  const uint64_t paused = Must(store.holds().OpenSession(1));
  {
    const View view = Must(Allocate(store, 3 * kMib));
    store.allocator().NoteMapped(*view.block, paused);
    view.block->retire = true;
  }
  EXPECT_EQ(UsageOf(store).retired_bytes, 4 * kMib);
  store.holds().EndSession(paused);
  EXPECT_TRUE(Eventually([&] { return UsageOf(store).retired_bytes == 0; }));
}

TEST(AllocatorTest, IdleMemoryIsGivenUpOnlyIfThatMakesRoom) {
  OpenStore store({.memory = {.limit = server::Quota(32 * kMib),
                              .pool_ttl = absl::Hours(1),
                              .unmap_wait = absl::Milliseconds(300)}});
  const auto idle_id = [&] { return Must(Allocate(store, 4 * kMib)).block->extent.allocation->id; };
  std::optional<View> large = Must(Allocate(store, 20 * kMib));
  uint64_t id = idle_id();
  EXPECT_THAT(Allocate(store, 14 * kMib, absl::Milliseconds(50)),
              Fails(StatusCode::kResourceExhausted, "no room"));
  EXPECT_EQ(idle_id(), id);

  // Nor for the sake of memory that a paused client has not unmapped.
  store.allocator().NoteMapped(*large->block, Must(store.holds().OpenSession(1)));
  large.reset();
  EXPECT_THAT(Allocate(store, 30 * kMib), Fails(StatusCode::kResourceExhausted, "yet to unmap"));
  id = idle_id();
  EXPECT_THAT(Allocate(store, 30 * kMib), Fails(StatusCode::kResourceExhausted, "yet to unmap"));
  EXPECT_EQ(idle_id(), id);
  EXPECT_OK(Allocate(store, 12 * kMib));
}

TEST(AllocatorTest, WhatAClientKeepsMappedReturnsToThePoolUntilMemoryIsShort) {
  OpenStore store(
      {.memory = {.limit = server::Quota(8 * kMib), .pool_ttl = absl::Milliseconds(1)}});
  std::atomic<int> calm = 0;
  store.allocator().SetNotify([&](uint64_t session, uint64_t allocation, bool urgent) {
    urgent ? store.allocator().NoteUnmapped(allocation, session)
           : store.allocator().NoteKept(allocation, session);
    calm += urgent ? 0 : 1;
  });
  uint64_t id = 0;
  {
    const View view = Must(Allocate(store, 4 * kMib));
    id = view.block->extent.allocation->id;
    store.allocator().NoteMapped(*view.block, Must(store.holds().OpenSession(1)));
  }
  ASSERT_TRUE(Eventually([&] { return calm >= 2; }));
  absl::SleepFor(absl::Milliseconds(200));
  EXPECT_EQ(Must(Allocate(store, 4 * kMib)).block->extent.allocation->id, id);
  EXPECT_OK(Allocate(store, 8 * kMib));
  store.allocator().SetNotify(nullptr);
}

TEST(AllocatorTest, KeptMemoryCountsAsRetiredAndIsReusedAfterwards) {
  OpenStore store({});
  const View neighbour = Must(Allocate(store, 256));
  std::optional<View> view = Must(Allocate(store, 256));
  const std::byte* const place = view->block->data();
  auto first = store.allocator().KeepMemory(*view->block);
  auto second = store.allocator().KeepMemory(*view->block);
  view.reset();
  first.reset();
  EXPECT_EQ(UsageOf(store).retired_bytes, 256);
  EXPECT_NE(Must(Allocate(store, 256)).block->data(), place);
  second.reset();
  EXPECT_EQ(UsageOf(store).retired_bytes, 0);
  EXPECT_EQ(Must(Allocate(store, 256)).block->data(), place);
}

TEST(HoldsTest, ADeadSessionIsRefused) {
  OpenStore store({});
  const uint64_t session = Must(store.holds().OpenSession(1));
  ASSERT_OK(store.holds().Grant({session, 1}, Must(Allocate(store, 1)).block));
  EXPECT_EQ(store.holds().EndSession(session), 1);
  EXPECT_THAT(store.holds().Grant({session, 2}, Must(Allocate(store, 1)).block),
              Fails(StatusCode::kUnavailable, "has ended"));
  EXPECT_EQ(UsageOf(store).buffers, 0);
}

TEST(CatalogTest, AWatcherSeesTheFirstNewerVersionOnce) {
  OpenStore store({});
  server::Catalog& catalog = store.catalog();
  const auto publish = [&](const char* name) {
    return Must(catalog.Publish({Must(Allocate(store, 1)), name, 0, {}}))->version;
  };
  const uint64_t first = publish("x");
  std::vector<uint64_t> seen;
  const auto note = [&](const server::EntryPtr& entry) { seen.push_back(entry->version); };
  catalog.Watch("x", 0, absl::InfiniteDuration(), note);
  catalog.Watch("x", first, absl::InfiniteDuration(), note);
  catalog.Unwatch(catalog.Watch("x", first, absl::InfiniteDuration(), note));
  publish("xy");
  const uint64_t second = publish("x");
  publish("x");
  EXPECT_THAT(seen, testing::ElementsAre(first, second));
}

TEST(CounterTest, NumbersGrowAcrossARestartWithTheClockSetBack) {
  const Fd file(memfd_create("counter", 0));
  const std::string next_year =
      std::to_string(absl::ToUnixMicros(absl::Now() + absl::Hours(24 * 365)));
  ASSERT_EQ(write(file.get(), next_year.data(), next_year.size()), next_year.size());
  const uint64_t before = server::Counter(file.get()).Next();
  EXPECT_GT(before, std::stoull(next_year));
  EXPECT_GT(server::Counter(file.get()).Next(), before);
}

}  // namespace
}  // namespace bufsrv::test
