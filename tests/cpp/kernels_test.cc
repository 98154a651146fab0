// Shapes, strides and alignments.
#include <algorithm>
#include <array>
#include <numeric>
#include <random>

#include "common/memory/cuda_driver.h"
#include "kernels/copy.h"
#include "kernels/gpu/plan.h"
#include "tests/cpp/reference.h"
#include "tests/cpp/routes.h"

namespace bufsrv::test {
namespace {

class Generator {
 public:
  explicit Generator(int seed) : random_(seed) {}

  int64_t Below(int64_t bound) { return static_cast<int64_t>(random_() % bound); }
  bool OneIn(int64_t odds) { return Below(odds) == 0; }

  Bytes Noise(int64_t size) {
    Bytes bytes(size);
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(random_());
    return bytes;
  }

  Dims Shape(int64_t max_elements) {
    Dims shape;
    for (int64_t rank = OneIn(30) ? Below(kMaxRank + 1) : 1 + Below(4); rank > 0; --rank) {
      const int64_t choices[] = {1 + Below(4), 1 + Below(40), 16 << Below(5), 1 + Below(700),
                                 1 + Below(max_elements)};
      const int64_t size = std::min(choices[Below(rank > 4 ? 1 : 5)], max_elements);
      shape.push_back(OneIn(200) ? 0 : size);
      max_elements /= size;
    }
    std::shuffle(shape.begin(), shape.end(), random_);
    return shape;
  }

  // A view of a larger array: permuted, cropped, stepped, flipped and, as a source, broadcast.
  Layout View(DType dtype, const Dims& shape, bool is_source) {
    Dims order(shape.size());
    std::iota(order.begin(), order.end(), 0);
    if (OneIn(is_source ? 2 : 5)) std::shuffle(order.begin(), order.end(), random_);
    const int64_t odds = OneIn(2) ? 1000 : is_source ? 4 : 8;
    const int64_t unit = OneIn(25) ? 1 : ItemSize(dtype);
    Dims strides(shape.size());
    int64_t offset = OneIn(2) ? 64 : unit * Below(40);
    int64_t stride = ItemSize(dtype);
    for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
      if (is_source && OneIn(3 * odds)) continue;
      if (OneIn(odds)) stride = OneIn(2) ? stride * (2 + Below(2)) : stride + unit * Below(20);
      strides[*axis] = OneIn(odds) ? -stride : stride;
      if (strides[*axis] < 0) offset += stride * (shape[*axis] - 1);
      stride *= std::max<int64_t>(shape[*axis], 1);
    }
    return Must(Layout::Strided(dtype, shape, strides, offset));
  }

  Case AnyCase(int64_t max_elements) {
    const auto from = static_cast<DType>(Below(kDTypeCount));
    auto to = OneIn(3) ? from : static_cast<DType>(Below(kDTypeCount));
    if (IsOpaque(from) || IsOpaque(to)) to = from;
    if (IsComplex(from) && !IsComplex(to)) to = OneIn(3) ? DType::kBool : DType::kComplex64;
    const Dims shape = Shape(max_elements);
    Case c = {View(from, shape, true), View(to, shape, false)};
    if (OneIn(4)) c.how.rounding = Rounding::kNearestEven;
    if (!IsComplex(from) && !IsComplex(to) && !IsOpaque(to) && OneIn(2)) {
      if (!shape.empty() && !OneIn(4)) c.how.axis = Below(std::ssize(shape));
      for (std::vector<double>* values : {&c.how.scale, &c.how.offset}) {
        values->resize(c.how.axis && !OneIn(4) ? shape[*c.how.axis] : Below(2));
        for (double& value : *values) value = static_cast<double>(Below(2000) - 1000) / 333;
      }
    }
    c.stacked = c.to.elements() > 0 && c.to.rank() > 0 && shape[0] < 50 && OneIn(3);
    if (c.stacked) c.to = Must(Layout::Contiguous(to, shape));
    return c;
  }

  Case Permutation() {
    Dims shape;
    for (int64_t room = 200000; room > 8 && shape.size() < 4; room /= shape.back()) {
      const int64_t sizes[] = {2 + Below(6), 8 << Below(5), 9 + Below(130)};
      shape.push_back(std::min(sizes[Below(3)], room));
    }
    Dims axes(shape.size());
    std::iota(axes.begin(), axes.end(), 0);
    std::shuffle(axes.begin(), axes.end(), random_);
    const DType types[] = {DType::kUint8, DType::kInt16, DType::kFloat32, DType::kInt64};
    const Layout from = Must(Must(Layout::Contiguous(types[Below(4)], shape)).Permute(axes));
    Case c = {from,
              Must(Layout::Contiguous(OneIn(2) ? from.dtype() : types[Below(4)], from.shape()))};
    if (OneIn(4)) {
      c.how.axis = Below(from.rank());
      c.how.offset.resize(from.shape()[*c.how.axis]);
      std::iota(c.how.offset.begin(), c.how.offset.end(), 0);
    }
    return c;
  }

 private:
  std::mt19937_64 random_;
};

kernels::Plan PlanOf(DType from, DType to, const Dims& shape, const Dims& strides) {
  return kernels::MakePlan(Must(kernels::Problem::Make(Must(Layout::Strided(from, shape, strides)),
                                                       Must(Layout::Contiguous(to, shape)), {})));
}

template <typename Params>
bool Uses(DType from, DType to, const Dims& shape, const Dims& strides) {
  return std::holds_alternative<Params>(PlanOf(from, to, shape, strides).params);
}

class LayoutsTest : public RouteTest {};

TEST_P(LayoutsTest, RandomCasesMatchTheReference) {
  for (int seed = 0; seed < Rounds(GetParam() > Route::kGpu ? 400 : 2000); ++seed) {
    Generator generator(seed);
    const Case c = generator.AnyCase(generator.OneIn(8) ? 100000 : 12000);
    ASSERT_TRUE(Matches(c, generator.Noise(c.from.extent().end))) << "seed " << seed;
  }
}

// Dense permutations are where the planner has the most choices.
TEST_P(LayoutsTest, RandomPermutationsMatchTheReference) {
  for (int seed = 0; seed < Rounds(GetParam() > Route::kGpu ? 20 : 300); ++seed) {
    Generator generator(seed);
    const Case c = generator.Permutation();
    ASSERT_TRUE(Matches(c, generator.Noise(c.from.extent().end))) << "seed " << seed;
  }
}

// Of many tiles each way, with axes that are split, cropped or shared by both sides.
TEST_P(LayoutsTest, RandomTranspositionsMatchTheReference) {
  using enum DType;
  constexpr std::array kTypes = {kUint8, kUint8, kFloat16, kFloat16, kFloat32, kFloat64};
  for (int seed = 0; seed < Rounds(GetParam() > Route::kGpu ? 10 : 80); ++seed) {
    Generator generator(seed);
    const DType from = kTypes[generator.Below(kTypes.size())];
    const DType to = generator.OneIn(2) ? from : kTypes[generator.Below(kTypes.size())];
    const auto few = [&](int64_t most) {
      return generator.OneIn(3) ? 2 + generator.Below(most - 1) : 1;
    };
    Dims shape = {few(2), few(4), 0, few(4), 0, few(5)};
    const int64_t room = 250000 / (shape[0] * shape[1] * shape[3] * shape[5]);
    shape[4] = 65 + generator.Below(generator.OneIn(2) ? 30 : 300);
    shape[2] = std::max<int64_t>(room / shape[4] - generator.Below(9), 3);
    const int64_t crop = generator.OneIn(4) ? 1 : 0;
    const Layout whole = Must(Layout::Contiguous(from, shape));
    const Layout source =
        Must(Must(whole.Index({Range{}, Range{}, Range{crop}, Range{}, Range{crop}}))
                 .Permute({0, 4, 3, 2, 1, 5}));
    Case c = {source, Must(Layout::Contiguous(to, source.shape()))};
    if (generator.OneIn(4)) {
      c.how.axis = generator.Below(source.rank());
      c.how.offset.resize(source.shape()[*c.how.axis]);
      std::iota(c.how.offset.begin(), c.how.offset.end(), 0);
    }
    c.stacked = generator.OneIn(4);
    ASSERT_TRUE(Matches(c, generator.Noise(c.from.extent().end))) << "seed " << seed;
  }
}

TEST_P(LayoutsTest, ArraysOfManyPiecesMatchTheReference) {
  const Dims shape = {3, 1201, 1303};
  const Layout planar = Must(Layout::Contiguous(DType::kFloat16, shape));
  const Layout pixels = Must(Layout::Strided(DType::kUint8, shape, {1, int64_t{1303} * 3, 3}, 1));
  const Conversion how = {.scale = {0.5, 2, 3}, .offset = {1}, .axis = 0};
  Generator generator(1);
  EXPECT_TRUE(Matches({pixels, planar, how}, generator.Noise(pixels.extent().end)));
  EXPECT_TRUE(Matches({planar, pixels, how}, generator.Noise(planar.extent().end)));
}

INSTANTIATE_TEST_SUITE_P(, LayoutsTest, RouteTest::AllRoutes(), RouteTest::Name);

// The planner takes the scatter kernel only for large arrays. These tests ask for it, with small
// tiles of any shape.
class ScatterTest : public RouteTest {
 protected:
  static void Check(Case (*make)(Generator&), int rounds, int least_percent) {
    int scattered = 0;
    for (int seed = 0; seed < rounds; ++seed) {
      Generator generator(seed);
      Case c = make(generator);
      c.tuning = {.scatter_bytes = 864 << generator.Below(7),
                  .scatter_group = 1 << generator.Below(4),
                  .scatter_rank = generator.OneIn(2) ? 0 : generator.Below(100)};
      const Bytes src = generator.Noise(c.from.extent().end);
      ASSERT_TRUE(Matches(c, src)) << "seed " << seed;
      if (c.to.elements() == 0) continue;
      Bytes dst(c.to.extent().end);
      const kernels::Problem problem = MakeProblem(c, src.data(), dst.data());
      const kernels::Plan plan = kernels::MakePlan(problem, {}, *c.tuning);
      scattered += std::holds_alternative<kernels::ScatterParams>(plan.params) ? 1 : 0;
    }
    EXPECT_GE(100 * scattered, least_percent * rounds);
  }
};

TEST_P(ScatterTest, RandomCasesMatchTheReference) {
  Check([](Generator& generator) { return generator.AnyCase(20000); }, Rounds(1500), 15);
}

TEST_P(ScatterTest, RandomPermutationsMatchTheReference) {
  Check([](Generator& generator) { return generator.Permutation(); }, Rounds(250), 60);
}

TEST_P(ScatterTest, OneScaleAndOffsetApplyToEveryElement) {
  const auto scaled = [](Generator& generator) {
    Case c = generator.Permutation();
    c.how = {.scale = {0.37}, .offset = {-2}};
    return c;
  };
  Check(scaled, Rounds(60), 90);
}

// As the planner picks it: a few MB whose near axes are all short.
TEST_P(ScatterTest, ALargeArrayMatchesTheReference) {
  const Layout from =
      Must(Must(Layout::Contiguous(DType::kUint8, {8, 6, 50001, 2})).Permute({2, 0, 3, 1}));
  const Case c = {from, Must(Layout::Contiguous(DType::kUint8, from.shape()))};
  ASSERT_TRUE(
      Uses<kernels::ScatterParams>(from.dtype(), c.to.dtype(), from.shape(), from.strides()));
  EXPECT_TRUE(Matches(c, Generator(1).Noise(from.extent().end)));
}

TEST_P(ScatterTest, TheLargestBlocksMatchTheReference) {
  const Layout from = Must(Must(Layout::Contiguous(DType::kUint8, {1201, 1009})).Permute({1, 0}));
  Case c = {from, Must(Layout::Contiguous(DType::kUint8, from.shape()))};
  const Bytes src = Generator(1).Noise(from.extent().end);
  Bytes dst(c.to.extent().end);
  int tried = 0;
  for (int rank = 0; rank < 40; ++rank) {
    c.tuning = {.scatter_rank = rank};
    const kernels::Launch launch =
        kernels::MakePlan(MakeProblem(c, src.data(), dst.data()), {}, *c.tuning).launch;
    if (launch.threads <= kernels::kMaxThreads ||
        launch.shared_bytes <= kernels::kUnaskedSharedBytes) {
      continue;
    }
    EXPECT_TRUE(Matches(c, src)) << "rank " << rank;
    ++tried;
  }
  EXPECT_GT(tried, 0);
}

INSTANTIATE_TEST_SUITE_P(, ScatterTest, testing::Values(Route::kEmulatedGpu, Route::kGpu),
                         RouteTest::Name);

class OverlapTest : public RouteTest {};

TEST_P(OverlapTest, GivesTheResultOfReadingEverythingFirst) {
  for (int seed = 0; seed < Rounds(300); ++seed) {
    Generator generator(seed);
    Case c = generator.AnyCase(12000);
    if (generator.OneIn(4) && ItemSize(c.from.dtype()) == ItemSize(c.to.dtype())) {
      c.from = Must(c.to.View(c.from.dtype()));
    }
    Bytes actual = generator.Noise(std::max(c.from.extent().end, c.to.extent().end));
    Bytes expected = actual;
    ReferenceCopy(actual.data(), c.from, expected.data(), c.to, c.how);
    const auto run = [&](std::byte* base, Device device) {
      return kernels::Copy({base, c.from, device}, {base, c.to, device}, c.how);
    };
    if (GetParam() == Route::kCpu) {
      ASSERT_OK(run(actual.data(), Device::Cpu()));
    } else {
      const GpuBytes memory(actual);
      ASSERT_OK(run(memory.data(), Device::Cuda(0)));
      actual = memory.Download();
    }
    ForgetNanPayloads(actual.data(), c.to);
    ForgetNanPayloads(expected.data(), c.to);
    ASSERT_TRUE(actual == expected) << "seed " << seed;
  }
}

INSTANTIATE_TEST_SUITE_P(, OverlapTest, testing::Values(Route::kCpu, Route::kGpu), RouteTest::Name);

TEST(RefusalTest, ADestinationIsRefusedExactlyWhenItsElementsOverlap) {
  for (int seed = 0; seed < Rounds(2000); ++seed) {
    Generator generator(seed);
    const Dims shape = {1 + generator.Below(4), 1 + generator.Below(4), 1 + generator.Below(4)};
    const Dims strides = {generator.Below(41) - 20, generator.Below(41) - 20, generator.Below(9)};
    const Layout dst = Must(Layout::Strided(DType::kInt16, shape, strides));
    std::multiset<int64_t> bytes;
    ForEachIndex(shape,
                 [&](const Dims& i) { bytes.insert({OffsetOf(dst, i), OffsetOf(dst, i) + 1}); });
    const bool overlaps = std::adjacent_find(bytes.begin(), bytes.end()) != bytes.end();
    ASSERT_EQ(kernels::CheckCopy(dst, dst, {}).ok(), !overlaps) << "seed " << seed;
  }
}

TEST(RefusalTest, NamesBothShapes) {
  constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;
  const Layout small = Must(Layout::Contiguous(DType::kFloat32, {2, 3}));
  const Layout large = Must(Layout::Contiguous(DType::kFloat32, {4, 3}));
  const Layout complex = Must(Layout::Contiguous(DType::kComplex64, {2, 3}));
  EXPECT_THAT(kernels::CheckCopy(small, large, {}),
              Fails(kInvalid, "(2, 3) does not broadcast to the destination's (4, 3)"));
  EXPECT_THAT(kernels::CheckCopy(small, small, {.scale = {1, 2}, .axis = 1}),
              Fails(kInvalid, "(2,), which does not fit axis 1 of the result's shape (2, 3)"));
  EXPECT_THAT(kernels::CheckCopy(small, small, {.offset = {1, 2}}), Fails(kInvalid, "`axis`"));
  EXPECT_THAT(kernels::CheckCopy(small, small, {.axis = 2}), Fails(kInvalid, "out of range"));
  EXPECT_THAT(kernels::CheckCopy(complex, small, {}), Fails(kInvalid, "imaginary"));
  EXPECT_THAT(kernels::CheckCopy(small, complex, {.scale = {2}}), Fails(kInvalid, "no scale"));
}

TEST(PlannerTest, CommonLayoutsNeverFallBack) {
  using enum DType;
  using kernels::RowParams;
  using kernels::TileParams;
  EXPECT_TRUE(Uses<RowParams>(kFloat32, kFloat16, {1000003}, {4}));
  EXPECT_TRUE(Uses<RowParams>(kUint8, kUint8, {100, 211, 3}, {5760, 3, 1})) << "crop";
  EXPECT_TRUE(Uses<TileParams>(kFloat16, kFloat16, {1009, 1013}, {2, 2018})) << "transpose";
  EXPECT_TRUE(Uses<TileParams>(kUint8, kFloat16, {3, 224, 224}, {1, 672, 3})) << "to planar";
  EXPECT_TRUE(Uses<TileParams>(kUint8, kFloat16, {3, 224, 224}, {-1, 896, 4})) << "from BGRA";
  EXPECT_TRUE(Uses<TileParams>(kFloat32, kUint8, {224, 224, 3}, {896, 4, 200704})) << "from planar";
  EXPECT_TRUE(Uses<TileParams>(kUint8, kUint8, {224, 224, 3}, {672, -3, 1})) << "mirror";
  EXPECT_TRUE(Uses<TileParams>(kUint8, kUint8, {224, 224, 3}, {3, 672, 1})) << "quarter turn";
  EXPECT_TRUE(Uses<TileParams>(kUint8, kUint8, {3, 224, 224}, {1, 3, 672}))
      << "every axis reversed";
  EXPECT_TRUE(Uses<TileParams>(kFloat32, kFloat32, {100000}, {0})) << "fill";
}

TEST(PlannerTest, LargeArraysThatTilesSuitBadlyAreScattered) {
  using enum DType;
  using kernels::ScatterParams;
  const auto reversed = [](DType from, DType to, const Dims& shape) {
    Dims strides = {ItemSize(from)};
    for (size_t i = 1; i < shape.size(); ++i) strides.push_back(strides.back() * shape[i - 1]);
    return Uses<ScatterParams>(from, to, shape, strides);
  };
  EXPECT_TRUE(reversed(kFloat16, kUint8, {4793490, 8, 7})) << "short axes";
  EXPECT_TRUE(reversed(kFloat32, kUint8, {10007, 20011})) << "odd sizes, and a narrowing cast";
  EXPECT_TRUE(reversed(kUint8, kUint8, {150, 3579139})) << "leads that bring bank conflicts";
  EXPECT_TRUE(Uses<ScatterParams>(kUint8, kFloat32, {389, 128, 2695}, {344960, 1, 128}))
      << "the same, in a batch";
  EXPECT_FALSE(reversed(kFloat32, kUint8, {107, 211})) << "too small to be worth planning";
  EXPECT_FALSE(reversed(kUint8, kUint8, {3, 1 << 26})) << "to planar";
  EXPECT_FALSE(reversed(kUint8, kUint8, {30011, 20011})) << "odd sizes, but long lines and runs";
}

TEST(PlannerTest, UnalignedLinesGoThroughL1) {
  const auto load = [](int64_t columns) {
    const kernels::Plan plan = PlanOf(DType::kUint8, DType::kUint8, {columns, 2011}, {1, columns});
    return std::get<kernels::TileParams>(plan.params).load;
  };
  EXPECT_EQ(load(3011), kernels::TileLoad::kThroughL1);
  EXPECT_EQ(load(3072), kernels::TileLoad::kPlain);
}

TEST(PlannerTest, AStackOfFramesIsOneLaunch) {
  const Layout frame = Must(Layout::Strided(DType::kUint8, {3, 224, 224}, {1, 672, 3}));
  const Layout batch = Must(Layout::Contiguous(DType::kFloat16, {64, 3, 224, 224}));
  const kernels::Plan plan =
      kernels::MakePlan(Must(kernels::Problem::Make(frame, batch, {.scale = {1, 2, 3}, .axis = 1})),
                        std::vector<int64_t>(64));
  EXPECT_TRUE(std::holds_alternative<kernels::TileParams>(plan.params));
  EXPECT_EQ(plan.launch.items, 64);
  EXPECT_TRUE(plan.table.empty());
}

TEST(HugeTest, MoreThan2To32ElementsOnGpu) {
  if (!HaveGpu()) return;
  constexpr int64_t kRows = 65539;
  constexpr int64_t kColumns = 65537;
  const Device gpu = Device::Cuda(0);
  // Element (r, c) is line[r + c].
  const Bytes line = Generator(2).Noise(kRows + kColumns);
  const GpuBytes gpu_line(line);
  const GpuBytes wide(kRows * kColumns * 2);
  const GpuBytes turned(kRows * kColumns);
  const Layout diagonals = Must(Layout::Strided(DType::kUint8, {kRows, kColumns}, {1, 1}));
  const Layout matrix = Must(Layout::Contiguous(DType::kInt16, {kRows, kColumns}));
  const Layout transposed = Must(Layout::Strided(DType::kUint8, {kRows, kColumns}, {1, kRows}));
  ASSERT_OK(kernels::Copy({gpu_line.data(), diagonals, gpu}, {wide.data(), matrix, gpu}, {}));
  ASSERT_OK(kernels::Copy({wide.data(), matrix, gpu}, {turned.data(), transposed, gpu}, {}));
  Bytes column(kRows);
  for (int64_t c = kColumns - 1; c >= 0; c -= c > kColumns - 40 ? 1 : 97) {
    ASSERT_EQ(cudaMemcpy(column.data(), turned.data() + c * kRows, kRows, cudaMemcpyDeviceToHost),
              cudaSuccess);
    ASSERT_TRUE(std::equal(column.begin(), column.end(), line.begin() + c)) << "column " << c;
  }
}

}  // namespace
}  // namespace bufsrv::test
