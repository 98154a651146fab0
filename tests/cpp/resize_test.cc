// Every way that a resize can run, against the rules written the slow and obvious way.
#include "kernels/resize.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <limits>
#include <map>
#include <random>

#include "kernels/gpu/resize/plan.h"
#include "tests/cpp/emulator.h"
#include "tests/cpp/reference.h"
#include "tests/cpp/routes.h"

namespace bufsrv::test {
namespace {

using kernels::ResizeRoute;

// An array in memory of exactly its size, so that the sanitizers see any read outside it.
struct Plane {
  Layout layout;
  Bytes bytes;

  // As doubles, in C order.
  std::vector<double> Values() const {
    std::vector<double> values(layout.elements());
    ReferenceCopy(bytes.data(), layout, reinterpret_cast<std::byte*>(values.data()),
                  Must(Layout::Contiguous(DType::kFloat64, layout.shape())), {});
    return values;
  }
};

struct Shoot {
  std::vector<Plane> images;  // H x W x C; for NV12, each is followed by its chroma
  std::vector<float> boxes;
  std::vector<int64_t> sources;
  Resizing how;
  Plane out;

  bool is_nv12() const { return how.format == PixelFormat::kNv12; }
};

using Taps = std::map<int64_t, double>;  // from a source pixel to its weight; empty for padding

double Keys(double x, double a) {
  x = std::abs(x);
  return x < 1   ? (a + 2) * x * x * x - (a + 3) * x * x + 1
         : x < 2 ? a * (x * x * x - 5 * x * x + 8 * x - 4)
                 : 0;
}

Taps FindTaps(const Resizing& how, int64_t size, float start, float length, double scaled,
              int64_t result_size, int64_t index) {
  const double at =
      static_cast<double>(index) + std::trunc((scaled - static_cast<double>(result_size)) / 2);
  if (at < 0 || at >= scaled) return {};
  const float scale = length / static_cast<float>(scaled);
  const double centre = std::fma(static_cast<float>(at + 0.5), scale, start);
  if (how.filter == Filter::kNearest) return {{std::min<int64_t>(std::floor(centre), size - 1), 1}};
  const double widening = how.antialias ? std::max(scale, 1.0F) : 1;
  Taps taps;
  double sum = 0;
  for (int64_t pixel = std::floor(centre - 2 * widening - 1); pixel <= centre + 2 * widening;
       ++pixel) {
    if (how.antialias && (pixel < 0 || pixel >= size)) continue;
    const double x = (static_cast<double>(pixel) + 0.5 - centre) / widening;
    const double weight = how.filter == Filter::kBilinear ? std::max(1 - std::abs(x), 0.0)
                                                          : Keys(x, how.antialias ? -0.5 : -0.75);
    if (weight != 0) taps[std::clamp<int64_t>(pixel, 0, size - 1)] += weight;
    sum += weight;
  }
  for (auto& [pixel, weight] : taps) weight /= sum;
  return taps;
}

// H x W x C, with the result's channels.
std::vector<double> Decode(const Shoot& shoot, int64_t image) {
  const Plane& plane = shoot.images[image * (shoot.is_nv12() ? 2 : 1)];
  std::vector<double> values = plane.Values();
  if (shoot.how.format == PixelFormat::kBgr) {
    for (size_t i = 0; i < values.size(); i += plane.layout.shape()[2]) {
      std::swap(values[i], values[i + 2]);
    }
  }
  if (!shoot.is_nv12()) return values;
  const std::vector<double> chroma = shoot.images[2 * image + 1].Values();
  const bool is_601 = shoot.how.matrix == ColorMatrix::kBt601;
  const int64_t width = plane.layout.shape()[1];
  std::vector<double> rgb;
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const int64_t sample = i / width / 2 * width + i % width / 2 * 2;
    const double y = shoot.how.full_range ? values[i] : (values[i] - 16) * 255 / 219;
    const double u = (chroma[sample] - 128) * (shoot.how.full_range ? 1 : 255.0 / 224);
    const double v = (chroma[sample + 1] - 128) * (shoot.how.full_range ? 1 : 255.0 / 224);
    for (const double value :
         {y + (is_601 ? 1.402 : 1.5748) * v,
          y - (is_601 ? 0.344136 : 0.187324) * u - (is_601 ? 0.714136 : 0.468124) * v,
          y + (is_601 ? 1.772 : 1.8556) * u}) {
      rgb.push_back(std::clamp(value, 0.0, 255.0));
    }
  }
  return rgb;
}

// Appends the result's image `index`, before the scale and the offset.
void AppendExpected(const Shoot& shoot, int64_t index, std::vector<double>& expected) {
  const Dims& shape = shoot.out.layout.shape();
  const int64_t planes = shoot.is_nv12() ? 2 : 1;
  const int64_t image = shoot.sources.empty() ? index : shoot.sources[index];
  std::vector<Taps> taps[2] = {std::vector<Taps>(shape[3]), std::vector<Taps>(shape[2])};
  std::vector<double> pixels;
  int64_t width = 0;
  if (image >= 0 && image < std::ssize(shoot.images) / planes) {
    const Dims& source = shoot.images[image * planes].layout.shape();
    pixels = Decode(shoot, image);
    width = source[1];
    float start[2] = {};
    float length[2] = {};
    for (const int axis : {0, 1}) {
      const auto size = static_cast<float>(source[1 - axis]);
      const float low = shoot.boxes.empty() ? 0 : shoot.boxes[4 * index + axis];
      const float high = shoot.boxes.empty() ? size : shoot.boxes[4 * index + 2 + axis];
      start[axis] = std::max(low, 0.0F);
      if (std::isfinite(low) && std::isfinite(high)) {
        length[axis] = std::min(high, size) - start[axis];
      }
    }
    for (int axis = 0; axis < 2 && length[0] > 0 && length[1] > 0; ++axis) {
      const auto own = static_cast<double>(shape[3 - axis]);
      const double by_other =
          static_cast<double>(shape[2 + axis]) * length[axis] / length[1 - axis];
      const double scaled = shoot.how.fit == Fit::kStretch   ? own
                            : shoot.how.fit == Fit::kContain ? std::min(own, by_other)
                                                             : std::max(own, by_other);
      for (int64_t i = 0; i < shape[3 - axis]; ++i) {
        taps[axis][i] =
            FindTaps(shoot.how, source[1 - axis], start[axis], length[axis],
                     std::clamp(std::floor(scaled + 0.5), 1.0, 0x1p30), shape[3 - axis], i);
      }
    }
  }
  ForEachIndex({shape[1], shape[2], shape[3]}, [&](const Dims& at) {
    const Taps& down = taps[1][at[1]];
    const Taps& across = taps[0][at[2]];
    double sum = down.empty() || across.empty() ? shoot.how.fill[at[0]] : 0;
    for (const auto& [y, y_weight] : down) {
      for (const auto& [x, x_weight] : across) {
        sum += y_weight * x_weight * pixels[(y * width + x) * shape[1] + at[0]];
      }
    }
    expected.push_back(sum);
  });
}

class Studio {
 public:
  explicit Studio(int seed) : random_(seed) {}

  int64_t Between(int64_t low, int64_t high) { return low + random_() % (high - low + 1); }
  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  // Sets everything but the sizes at random. `sides` has each image's height and width.
  Shoot Make(const std::vector<Dims>& sides, int64_t height, int64_t width, bool has_boxes) {
    using enum DType;
    Resizing how = {
        Pick({PixelFormat::kRgb, PixelFormat::kRgb, PixelFormat::kBgr, PixelFormat::kNv12}),
        Pick({Filter::kNearest, Filter::kBilinear, Filter::kBilinear, Filter::kBicubic,
              Filter::kBicubic}),
        Pick({true, true, false}),
        Pick({Fit::kStretch, Fit::kContain, Fit::kCover}),
        Pick({ColorMatrix::kBt601, ColorMatrix::kBt709}),
        Pick({true, false})};
    const bool is_nv12 = how.format == PixelFormat::kNv12;
    const int64_t channels = is_nv12 ? 3 : Pick({how.format == PixelFormat::kRgb ? 1 : 3, 3, 4});
    for (int c = 0; c < channels; ++c) {
      how.fill.push_back(static_cast<double>(Between(0, 255)));
      how.scale.push_back(Pick({1.0, 0.5, 0.75}));
      how.offset.push_back(Pick({0.0, -8.0, 3.0}));
    }
    const DType dtype = Pick({kUint8, kUint8, kUint8, kUint8, kUint16, kFloat16, kFloat32});
    const int64_t style = Between(0, 7);
    std::vector<Plane> images;
    for (const Dims& side : sides) {
      if (!is_nv12) {
        images.push_back(MakePlane(dtype, {side[0], side[1], channels}, style));
        continue;
      }
      const Dims halves = {(side[0] + 1) / 2, (side[1] + 1) / 2, 2};
      images.push_back(MakePlane(kUint8, {2 * halves[0], 2 * halves[1], 1}, style));
      images.push_back(MakePlane(kUint8, halves, style));
    }
    const int64_t results = has_boxes ? Between(1, 5) : std::ssize(sides);
    const DType to = Pick({kFloat32, kFloat32, kFloat32, kFloat16, kBFloat16, kUint8, kInt8});
    Plane out = MakePlane(to, {results * height, width, channels}, Pick({0, 3, 3, 3, 5, 6}));
    out.layout =
        Must(Must(out.layout.Reshape({results, height, width, channels})).Permute({0, 3, 1, 2}));
    Shoot shoot = {std::move(images), {}, {}, how, std::move(out)};
    for (int64_t i = 0; has_boxes && i < results; ++i) AddBox(sides, shoot);
    return shoot;
  }

 private:
  // Of values from 0 to 255. `style` 3 is planar, 4 has a spare channel, 5 has its channels
  // backwards, 6 every second pixel, and 7 is mirrored. Rows may be padded, and go backwards.
  Plane MakePlane(DType dtype, const Dims& shape, int64_t style) {
    const int64_t size = ItemSize(dtype);
    const int64_t pixel = size * (style == 3   ? 1
                                  : style == 4 ? shape[2] + 1
                                  : style == 6 ? 2 * shape[2]
                                               : shape[2]);
    const int64_t row = pixel * shape[1] + size * Pick({0, 0, 1, 13});
    const Dims strides = {row * Pick({1, 1, 1, -1}), style == 7 ? -pixel : pixel,
                          style == 3   ? row * shape[0]
                          : style == 5 ? -size
                                       : size};
    const int64_t offset =
        size * Pick({0, 0, 1, 7}) - Must(Layout::Strided(dtype, shape, strides)).extent().begin;
    Plane plane = {Must(Layout::Strided(dtype, shape, strides, offset)), {}};
    plane.bytes.resize(plane.layout.extent().end, std::byte{0x7F});
    Bytes noise(plane.layout.elements());
    std::ranges::generate(noise, [&] { return static_cast<std::byte>(random_()); });
    const Device cpu = Device::Cpu();
    EXPECT_OK(kernels::Copy({noise.data(), Must(Layout::Contiguous(DType::kUint8, shape)), cpu},
                            {plane.bytes.data(), plane.layout, cpu}, {}));
    return plane;
  }

  void AddBox(const std::vector<Dims>& sides, Shoot& shoot) {
    using Limits = std::numeric_limits<float>;
    const int64_t count = std::ssize(sides);
    const int64_t image = Between(0, count - 1);
    shoot.sources.push_back(Between(0, 9) > 0 ? image
                                              : Pick<int64_t>({-1, count, 1L << 32, INT64_MIN}));
    for (const int edge : {0, 1, 2, 3}) {
      const int64_t eighths = 8 * sides[image][1 - edge % 2];
      const int64_t middle = edge < 2 ? 0 : eighths / 2;
      const int64_t place = middle + Between(-eighths / 8, eighths * 5 / 8);
      const float usual = static_cast<float>(place) / 8;
      shoot.boxes.push_back(Between(0, 19) > 0
                                ? usual
                                : Pick({Limits::quiet_NaN(), Limits::infinity(), Limits::max(),
                                        -Limits::max(), Limits::denorm_min()}));
    }
  }

  std::mt19937 random_;
};

class ResizeTest : public RouteTest {
 protected:
  // Resizes, and checks every value of the result and every byte around them.
  void Check(Shoot shoot, Studio& studio) {
    const Bytes before = shoot.out.bytes;
    ASSERT_OK(Run(shoot, studio));
    const Layout& layout = shoot.out.layout;
    std::vector<double> expected;
    for (int64_t i = 0; i < layout.shape()[0]; ++i) AppendExpected(shoot, i, expected);
    const std::vector<double> actual = shoot.out.Values();
    const DType dtype = layout.dtype();
    const double rounding = dtype == DType::kFloat32    ? 0
                            : dtype == DType::kFloat16  ? 0.125
                            : dtype == DType::kBFloat16 ? 1
                                                        : 0.5;
    size_t next = 0;
    int wrong = 0;
    ForEachIndex(layout.shape(), [&](const Dims& at) {
      double value = expected[next] * shoot.how.scale[at[1]] + shoot.how.offset[at[1]];
      if (dtype == DType::kUint8) value = std::clamp(value, 0.0, 255.0);
      if (dtype == DType::kInt8) value = std::clamp(value, -128.0, 127.0);
      if (!(std::abs(actual[next++] - value) <= rounding + 0.05) && wrong++ == 0) {
        ADD_FAILURE() << FormatDims(at) << " is " << actual[next - 1] << ", not " << value;
      }
      std::copy_n(&before[OffsetOf(layout, at)], ItemSize(dtype),
                  &shoot.out.bytes[OffsetOf(layout, at)]);
    });
    EXPECT_TRUE(shoot.out.bytes == before) << "a byte outside the result has changed";
  }

  std::map<ResizeRoute, int> emulated_;

 private:
  absl::Status Run(Shoot& shoot, Studio& studio) {
    const Route route = GetParam();
    std::deque<GpuBytes> on_gpu;
    const auto place = [&](Bytes& bytes, const Layout& layout, bool is_on_gpu) {
      return is_on_gpu
                 ? kernels::Operand{on_gpu.emplace_back(bytes).data(), layout, Device::Cuda(0)}
                 : kernels::Operand{bytes.data(), layout, Device::Cpu()};
    };
    kernels::ResizeInput input;
    for (size_t i = 0; i < shoot.images.size(); ++i) {
      const kernels::Operand plane = place(shoot.images[i].bytes, shoot.images[i].layout,
                                           route == Route::kGpu || route == Route::kGpuToHost);
      if (shoot.is_nv12() && i % 2 == 1) {
        input.images.back().chroma.emplace(plane);
      } else {
        input.images.push_back({plane});
      }
    }
    const auto bytes_of = [](const auto& values) {
      const auto* const first = reinterpret_cast<const std::byte*>(values.data());
      return Bytes(first, first + values.size() * sizeof values[0]);
    };
    const int64_t count = std::ssize(shoot.sources);
    Plane boxes = {Must(Layout::Contiguous(DType::kFloat32, {count, 4})), bytes_of(shoot.boxes)};
    Plane sources = {Must(Layout::Contiguous(DType::kInt64, {count})), bytes_of(shoot.sources)};
    if (count > 0) {
      const auto somewhere = [&] { return route >= Route::kGpu && studio.Pick({true, false}); };
      input.boxes.emplace(place(boxes.bytes, boxes.layout, somewhere()));
      input.sources.emplace(place(sources.bytes, sources.layout, somewhere()));
    }
    const kernels::Operand out = place(shoot.out.bytes, shoot.out.layout,
                                       route == Route::kGpu || route == Route::kHostToGpu);
    if (route == Route::kEmulatedGpu && kernels::IsCanvas(out.layout)) {
      RunEmulated(Must(kernels::ResizeJob::Make(input, out, shoot.how)), shoot, studio);
      return absl::OkStatus();
    }
    const absl::Status status = kernels::Resize(input, out, shoot.how);
    if (out.device.is_gpu()) shoot.out.bytes = on_gpu.back().Download();
    return status;
  }

  void RunEmulated(kernels::ResizeJob job, const Shoot& shoot, Studio& studio) {
    if (!shoot.sources.empty()) {
      job.scene.boxes = shoot.boxes.data();
      job.scene.sources = shoot.sources.data();
    }
    // With few multiprocessors, small images get the long bands that large ones do on a real GPU.
    auto [params, launch] = kernels::PlanResize(job, studio.Pick({true, false}),
                                                {studio.Pick({1, 1, 4, 132}), 100 << 10});
    params.pictures = job.pictures.data();
    launch.items = job.scene.results;
    ++emulated_[params.route];
    Emulate(params, launch);
  }
};

TEST_P(ResizeTest, RandomSizesStridesBoxesAndOptions) {
  const int rounds = Rounds(300);
  for (int seed = 0; seed < rounds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Studio studio(seed);
    const auto side = [&](int64_t longest) {
      return studio.Between(1, studio.Pick<int64_t>({3, 40, longest, longest}));
    };
    std::vector<Dims> sides(seed % 30 == 0 ? 20 : studio.Between(1, 3));
    for (Dims& each : sides) each = {side(sides.size() > 3 ? 9 : 90), side(330)};
    Check(studio.Make(sides, side(40), side(sides.size() > 3 ? 9 : 170), seed % 3 == 1), studio);
  }
  if (GetParam() == Route::kEmulatedGpu && rounds >= 300) {
    EXPECT_EQ(emulated_.size(), static_cast<int>(ResizeRoute::kArea) + 1);
  }
}

TEST_P(ResizeTest, ExtremeSizes) {
  // The source's height and width, and the result's.
  const std::vector<Dims> sizes = {{1, 1, 1, 1},     {1, 1, 70, 300},  {3, 4000, 3, 4},
                                   {5000, 3, 5, 3},  {300, 300, 1, 1}, {2, 9000, 2, 200},
                                   {1500, 5, 700, 2}};
  for (int seed = 0; seed < Rounds(56) && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Studio studio(seed);
    const Dims& size = sizes[seed % sizes.size()];
    Check(studio.Make({{size[0], size[1]}}, size[2], size[3], seed % 4 == 0), studio);
  }
}

INSTANTIATE_TEST_SUITE_P(Routes, ResizeTest,
                         testing::Values(Route::kCpu, Route::kEmulatedGpu, Route::kGpu,
                                         Route::kHostToGpu, Route::kGpuToHost),
                         RouteTest::Name);

}  // namespace
}  // namespace bufsrv::test
