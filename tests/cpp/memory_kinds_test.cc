// Which kind of memory a buffer gets, and the pool with more than one kind in it.
#include <array>

#include "tests/cpp/open_store.h"
#include "tests/cpp/support.h"

namespace bufsrv::test {
namespace {

// The parameter is whether the GPU is real. If not, host memory stands in for both of its kinds.
class MemoryKindsTest : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (GetParam()) HaveGpu();
  }

  static OpenStore::Options Options(MemoryKind kind, absl::Duration pool_ttl = absl::Hours(1)) {
    const auto open = [](Device device, MemoryKind wanted) {
      return GetParam() ? server::OpenMemory(device, wanted) : HostMemory();
    };
    return {.memory = {.pool_ttl = pool_ttl, .gpu_memory = kind, .open_source = open}};
  }

  static absl::StatusOr<server::View> Make(OpenStore& store, int64_t bytes,
                                           server::Traits traits = {}) {
    const Layout layout = Must(Layout::Contiguous(DType::kUint8, {bytes}));
    return store.MakeBuffer({Device::Cuda(0), layout, traits});
  }
  static const server::Allocation& AllocationOf(const server::View& view) {
    return *view.block->extent.allocation;
  }
};

TEST_P(MemoryKindsTest, ThePoolReusesEachKindForItsOwn) {
  for (const int64_t bytes : {1 << 10, 8 << 20}) {
    OpenStore store(Options(MemoryKind::kIpc));
    std::map<MemoryKind, uint64_t> first;
    for (int round = 0; round < 3; ++round) {
      for (const MemoryKind kind : {MemoryKind::kIpc, MemoryKind::kVmm}) {
        const server::View view = Must(Make(store, bytes, {.kind = kind}));
        const server::Allocation& allocation = AllocationOf(view);
        EXPECT_EQ(allocation.kind, kind);
        EXPECT_EQ(first.emplace(kind, allocation.id).first->second, allocation.id);
      }
    }
    EXPECT_NE(first[MemoryKind::kIpc], first[MemoryKind::kVmm]);
  }
}

TEST_P(MemoryKindsTest, SmallBuffersShareASlabOnlyWithTheirOwnKind) {
  OpenStore store(Options(MemoryKind::kVmm));
  const server::View first = Must(Make(store, 100));
  const server::View other = Must(Make(store, 100, {.kind = MemoryKind::kIpc}));
  const server::View second = Must(Make(store, 100));
  EXPECT_EQ(AllocationOf(first).kind, MemoryKind::kVmm);
  EXPECT_EQ(AllocationOf(second).id, AllocationOf(first).id);
  EXPECT_NE(AllocationOf(other).id, AllocationOf(first).id);
}

TEST_P(MemoryKindsTest, ADurableBufferIsVmmThatNoOtherBufferEverUses) {
  for (const MemoryKind kind : {MemoryKind::kIpc, MemoryKind::kVmm}) {
    OpenStore store(Options(kind));
    std::set<uint64_t> used = {AllocationOf(Must(Make(store, 100))).id};
    for (int round = 0; round < 2; ++round) {
      const server::View durable = Must(Make(store, 100, {.durable = true}));
      EXPECT_EQ(AllocationOf(durable).kind, MemoryKind::kVmm);
      EXPECT_TRUE(used.insert(AllocationOf(durable).id).second);
      EXPECT_EQ(AllocationOf(Must(Make(store, 100))).id, *used.begin());
    }
    EXPECT_THAT(Make(store, 100, {.durable = true, .kind = MemoryKind::kIpc}),
                Fails(absl::StatusCode::kInvalidArgument, "needs VMM"));
  }
}

TEST_P(MemoryKindsTest, PooledVmmMapsByItsDescriptorAndExpires) {
  OpenStore store(Options(MemoryKind::kVmm, absl::Milliseconds(1)));
  const Device device = GetParam() ? Device::Cuda(0) : Device::Cpu();
  const server::RequestId request = {Must(store.holds().OpenSession(1)), 1};
  {
    const server::View neighbour = Must(Make(store, 4));
    const server::View view = Must(Make(store, 4));
    ASSERT_OK(store.OpenNow(request, ById(view.block->id), /*ticket=*/0));
    EXPECT_EQ(AllocationOf(view).region->ipc_handle(), "");
    const int64_t size = AllocationOf(view).size;
    const auto mapped = Must(GetParam() ? MapVmmMemory(0, store.holds().DescriptorOf(request), size)
                                        : MapHostMemory(store.holds().DescriptorOf(request), size));
    std::array<std::byte, 4> sent = {std::byte{1}, std::byte{2}, std::byte{3}, std::byte{4}};
    std::array<std::byte, 4> seen = {};
    ASSERT_OK(store.CopyBytes({sent.data(), view.layout, Device::Cpu()},
                              {view.block->data(), view.layout, device}));
    ASSERT_OK(store.CopyBytes({mapped->data() + view.block->extent.offset, view.layout, device},
                              {seen.data(), view.layout, Device::Cpu()}));
    EXPECT_EQ(seen, sent);
  }
  store.EndSession(request.session);
  EXPECT_TRUE(
      Eventually([&] { return store.allocator().UsageOf(Device::Cuda(0)).reserved_bytes == 0; }));
}

INSTANTIATE_TEST_SUITE_P(, MemoryKindsTest, testing::Bool(),
                         [](const auto& info) { return info.param ? "OnGpu" : "OnHost"; });

}  // namespace
}  // namespace bufsrv::test
