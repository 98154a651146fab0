// Many copies at once: the batch kernel, and Ingest().
#include <random>

#include "common/memory/memory.h"
#include "kernels/gpu/batch_kernel.h"
#include "kernels/ingest.h"
#include "tests/cpp/emulator.h"
#include "tests/cpp/support.h"

namespace bufsrv::test {
namespace {

using Bytes = std::vector<std::byte>;
constexpr int64_t kArenaBytes = 8 << 20;

Layout Stretch(int64_t offset, int64_t bytes, DType dtype = DType::kUint8) {
  return Must(Layout::Strided(dtype, {bytes / ItemSize(dtype)}, {ItemSize(dtype)}, offset));
}

// Runs of all sizes and alignments, with gaps that must stay as they are.
struct Batch {
  explicit Batch(int seed) : source(kArenaBytes), expected(kArenaBytes) {
    std::mt19937 random(seed);
    for (std::byte& byte : source) byte = static_cast<std::byte>(random());
    int64_t end = 0;
    for (int count = 1 + seed * 7 % 30; count > 0; --count) {
      const int64_t bytes = count % 5 == 0 ? 64 << 10 : 1 + random() % (4 << random() % 17);
      const int64_t start = random() % (kArenaBytes / 2) & (random() % 3 == 0 ? ~0 : ~15);
      end = (end + 16) / 16 * 16;
      from.push_back(Stretch(start, bytes));
      to.push_back(Stretch(end, bytes));
      std::copy_n(&source[start], bytes, &expected[end]);
      end += bytes;
    }
  }

  Bytes source;
  Bytes expected;
  std::vector<Layout> from;
  std::vector<Layout> to;
};

TEST(BatchKernelTest, CopiesRandomRunsWhenEmulated) {
  for (int seed = 0; seed < Rounds(20); ++seed) {
    const Batch batch(seed);
    Bytes result(kArenaBytes);
    std::vector<kernels::BatchRun> runs(batch.from.size());
    for (size_t i = 0; i < runs.size(); ++i) {
      runs[i] = {&batch.source[batch.from[i].offset()], &result[batch.to[i].offset()],
                 batch.from[i].nbytes(), 0};
    }
    const kernels::Launch launch = kernels::BatchKernel::Plan(runs);
    Emulate(kernels::BatchParams{runs.data(), static_cast<uint32_t>(runs.size())}, launch);
    ASSERT_TRUE(result == batch.expected) << "seed " << seed;
  }
}

class BatchTest : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (GetParam() && !HaveGpu()) return;
    const auto memory = GetParam() ? IpcMemory(0) : HostMemory();
    source_ = Must(memory->Allocate(kArenaBytes));
    result_ = Must(memory->Allocate(kArenaBytes));
  }

  Bytes Result() const {
    Bytes bytes(kArenaBytes);
    EXPECT_OK(
        kernels::Copy({result_->data(), all_, device_}, {bytes.data(), all_, Device::Cpu()}, {}));
    return bytes;
  }

  const Device device_ = GetParam() ? Device::Cuda(0) : Device::Cpu();
  const Layout all_ = Stretch(0, kArenaBytes);
  std::unique_ptr<Region> source_;
  std::unique_ptr<Region> result_;
};

TEST_P(BatchTest, CopyEachCopiesRandomRuns) {
  for (int seed = 0; seed < Rounds(6); ++seed) {
    Batch batch(seed);
    ASSERT_OK(kernels::Copy({batch.source.data(), all_, Device::Cpu()},
                            {source_->data(), all_, device_}, {}));
    ASSERT_OK(kernels::Zero(result_->data(), kArenaBytes, device_));
    std::vector<kernels::Pair> pairs;
    pairs.reserve(batch.from.size());
    for (size_t i = 0; i < batch.from.size(); ++i) {
      pairs.push_back(
          {{source_->data(), batch.from[i], device_}, {result_->data(), batch.to[i], device_}});
    }
    // A failure of the other work is reported, and the copy still ends first.
    absl::Status other = seed % 2 == 0 ? absl::OkStatus() : absl::CancelledError();
    ASSERT_EQ(kernels::CopyEach(pairs, [&] { return other; }), other);
    ASSERT_TRUE(Result() == batch.expected) << "seed " << seed;
  }
}

TEST_P(BatchTest, IngestCastsEachPieceAndStopsAtAFailure) {
  constexpr int64_t kPiece = kernels::kMaxIntakeBytes / ItemSize(DType::kUint64);
  std::vector<kernels::Intake> pieces;
  Bytes expected;
  for (int index = 0; index < kArenaBytes / kPiece; ++index) {
    pieces.push_back(
        {index % 2 == 0 ? DType::kUint8 : DType::kUint64, Stretch(index * kPiece, kPiece)});
    expected.resize(expected.size() + kPiece, static_cast<std::byte>(index));
  }
  int64_t failing = -1;
  const auto read = [&](int64_t index, std::byte* into) {
    std::fill_n(into, kPiece * ItemSize(pieces[index].dtype), static_cast<std::byte>(index));
    return index == failing ? absl::DataLossError("injected") : absl::OkStatus();
  };
  ASSERT_OK(kernels::Ingest(pieces, result_->data(), device_, read));
  EXPECT_TRUE(Result() == expected);
  failing = 9;
  EXPECT_THAT(kernels::Ingest(pieces, result_->data(), device_, read),
              Fails(absl::StatusCode::kDataLoss, "injected"));
}

INSTANTIATE_TEST_SUITE_P(, BatchTest, testing::Bool(),
                         [](const auto& info) { return info.param ? "OnGpu" : "Cpu"; });

}  // namespace
}  // namespace bufsrv::test
