#include "kernels/gpu/resize/plan.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <optional>

#include "kernels/gpu/resize/area_kernel.h"
#include "kernels/gpu/resize/stager.h"

namespace bufsrv::kernels {
namespace {

// Upper bounds on the sampling of one axis, over all images of the result.
class AxisBounds {
 public:
  explicit AxisBounds(const Scene& scene)
      : filter_taps_(TapsOf(scene.filter)),
        widens_(scene.antialias && scene.filter != Filter::kNearest) {}

  void Include(double scale, int size) {
    scale_ = std::max(scale_, scale);
    size_ = std::max<int64_t>(size_, size);
  }

  double scale() const { return scale_; }
  bool is_wide() const { return widens_ && scale_ > 1; }
  // As Sampling::taps(), with one to spare for rounding.
  int64_t taps() const {
    if (!is_wide()) return filter_taps_;
    return std::min(static_cast<int64_t>(filter_taps_ * scale_) + 2, size_);
  }
  // The pixels from the first to the last of that many windows.
  int64_t Span(int64_t windows) const {
    return std::min(static_cast<int64_t>(static_cast<double>(windows - 1) * scale_) + taps() + 2,
                    size_);
  }
  // As Band::turns().
  int64_t Turns(int64_t windows) const {
    return RoundUp<int64_t>(is_wide() ? Span(windows) : std::min(Span(windows), windows * taps()),
                            kRowsAtOnce);
  }

 private:
  const int filter_taps_;
  const bool widens_;
  double scale_ = 0;
  int64_t size_ = 1;
};

// One way to cut an image of the result into blocks of the strip kernel.
struct Cut {
  int64_t warps;  // in a strip
  int64_t strips;
  int64_t rows;  // in a band
  int64_t bands;
  bool interleaves;
  double time = 0;
};

class ResizePlanner {
 public:
  ResizePlanner(const ResizeJob& job, bool sees_boxes, GpuSize gpu, ResizePlan& plan)
      : job_(job),
        scene_(job.scene),
        canvas_(job.scene.canvas),
        gpu_(gpu),
        guesses_(scene_.boxes != nullptr && !sees_boxes),
        x_(scene_),
        y_(scene_),
        plan_(plan) {
    guesses_ ? AllowForAnyBox() : MeasureResults();
  }

  void Choose() {
    // Past this, a thread for each column leaves most of the GPU idle.
    constexpr int64_t kMostTaps = 2048;
    const ResizeRoute staged = StagedRoute();
    if (staged != ResizeRoute::kDirect && PlanStrips(staged)) return;
    if ((guesses_ || x_.taps() * y_.taps() <= kMostTaps) && PlanStrips(ResizeRoute::kDirect)) {
      return;
    }
    PlanAreas();
  }

 private:
  void MeasureResults() {
    const bool are_alike = scene_.is_batch && scene_.boxes == nullptr;
    for (int64_t index = 0; index < (are_alike ? 1 : scene_.results); ++index) {
      const Placement placed = job_.Place(index);
      x_.Include(placed.x.scale(), placed.picture.width);
      y_.Include(placed.y.scale(), placed.picture.height);
    }
  }

  void AllowForAnyBox() {
    for (const Picture& picture : job_.pictures) {
      double across = static_cast<double>(picture.width) / canvas_.width;
      double down = static_cast<double>(picture.height) / canvas_.height;
      // A side that scales to 1.49 pixels gets one.
      if (scene_.fit == Fit::kContain) across = down = 1.5 * std::max(across, down);
      x_.Include(across, picture.width);
      y_.Include(down, picture.height);
    }
  }

  ResizeRoute RouteOf(const Picture& picture) const {
    using enum ResizeRoute;
    const int64_t longest_row = std::max(std::abs(picture.row), std::abs(picture.chroma_row));
    if (longest_row >= (INT32_MAX - 8 * kMaxImageSide) / picture.height) return kDirect;
    if (scene_.is_nv12) {
      return picture.pixel == 1 && picture.chroma_pixel == 2 && picture.channel == 1 ? kNv12
                                                                                     : kDirect;
    }
    if (picture.pixel == 1) return kPlanes;
    if (picture.channel != 1 || scene_.channels == 1) return kDirect;
    return picture.pixel == 4                           ? kQuads
           : picture.pixel == 3 && scene_.channels == 3 ? kTriples
                                                        : kDirect;
  }

  // The staged route that suits every picture, or kDirect.
  ResizeRoute StagedRoute() const {
    if (scene_.dtype != DType::kUint8 || job_.pictures.empty()) return ResizeRoute::kDirect;
    const ResizeRoute route = RouteOf(job_.pictures.front());
    const auto agrees = [&](const Picture& picture) { return RouteOf(picture) == route; };
    // Staging would bring sectors that no window touches.
    constexpr double kSparseBytes = 48;
    const bool is_sparse =
        !x_.is_wide() && !guesses_ && x_.scale() * PixelBytes(route) > kSparseBytes;
    return !is_sparse && std::ranges::all_of(job_.pictures, agrees) ? route : ResizeRoute::kDirect;
  }

  static int PixelBytes(ResizeRoute route) {
    return route == ResizeRoute::kTriples ? 3 : route == ResizeRoute::kQuads ? 4 : 1;
  }

  // Picks the strips and bands with the lowest estimate. False if none fit in shared memory.
  bool PlanStrips(ResizeRoute route) {
    // A sum of bytes times 16-bit weights must fit in 31 bits.
    constexpr int64_t kMostStagedTaps = 480;
    constexpr int64_t kTallestBand = 256;
    if (route != ResizeRoute::kDirect && x_.taps() > kMostStagedTaps) return false;
    plan_.params.route = route;
    const int64_t all_warps = CeilDiv(canvas_.width, kWarp);
    std::optional<Cut> best;
    for (int64_t warps = std::min<int64_t>(kMaxThreads / kWarp, all_warps); warps > 0; --warps) {
      const int64_t strips = CeilDiv(all_warps, warps);
      if (CeilDiv(all_warps, strips) != warps) continue;  // Fewer warps make as many strips.
      const bool interleaves = ShouldInterleave(warps);
      for (int64_t bands = CeilDiv<int64_t>(canvas_.height, kTallestBand);;) {
        const int64_t rows = CeilDiv<int64_t>(canvas_.height, bands);
        Cut cut = {warps, strips, rows, CeilDiv<int64_t>(canvas_.height, rows), interleaves};
        const int64_t bytes = LayOutMemory(warps * kWarp, rows);
        const double waves = bytes <= kMaxSharedBytes ? Estimate(bytes, cut) : 0;
        if (waves > 0 && (!best || cut.time < best->time)) best = cut;
        constexpr double kEnoughWaves = 6;
        if (rows == 1 || waves > kEnoughWaves) break;
        bands = std::max(CeilDiv<int64_t>(canvas_.height, rows - 1), bands + bands / 8);
      }
    }
    if (!best) return false;
    plan_.params.strips = Divider(best->strips);
    plan_.params.bands = Divider(best->bands);
    plan_.params.band_rows = static_cast<int>(best->rows);
    plan_.params.interleaves = best->interleaves;
    plan_.launch = {static_cast<uint32_t>(best->strips * best->bands * planes()), 0,
                    static_cast<uint32_t>(best->warps * kWarp),
                    static_cast<uint32_t>(LayOutMemory(best->warps * kWarp, best->rows))};
    return true;
  }

  int64_t planes() const {
    return plan_.params.route == ResizeRoute::kPlanes ? scene_.channels : 1;
  }

  // Returns the degree of the bank conflicts of a warp whose columns are `spacing` apart.
  int CountConflicts(int64_t spacing) const {
    const double words =
        x_.scale() * static_cast<double>(spacing * PixelBytes(plan_.params.route)) / 4;
    if (words <= 1) return 1;
    std::array<int, kBanks> turns = {};
    for (int lane = 0; lane < kWarp; ++lane) {
      ++turns[static_cast<int64_t>(lane * words + 0.01) % kBanks];
    }
    return std::ranges::max(turns);
  }

  // Interleaved warps store parts of sectors, which matters little only in a large reduction.
  bool ShouldInterleave(int64_t warps) const {
    return plan_.params.route != ResizeRoute::kDirect && scene_.is_batch &&
           scene_.boxes == nullptr && x_.is_wide() && x_.scale() * y_.scale() >= 16 &&
           CountConflicts(warps) + 1 < CountConflicts(1);
  }

  // Sets the cut's estimated time, in arbitrary units. Returns how many waves of blocks it takes.
  double Estimate(int64_t shared_bytes, Cut& cut) const {
    constexpr double kSetupTurns = 14;
    constexpr double kHidingWarps = 20;  // with that many, waiting costs as much as working
    const int most_threads =
        StripBlocksAtOnce(plan_.params.route != ResizeRoute::kDirect) * kMaxThreads;
    const int64_t at_once = std::max<int64_t>(
        BlocksAtOnce(cut.warps * kWarp, shared_bytes, most_threads, gpu_.shared_bytes), 1);
    const double waves = static_cast<double>(cut.strips * cut.bands * planes() * scene_.results) /
                         static_cast<double>(at_once * gpu_.multiprocessors);
    // The time for a wave that is full to that share.
    const auto wave = [&](double share) {
      const double warps =
          std::ceil(share * static_cast<double>(at_once)) * static_cast<double>(cut.warps);
      return share > 0 ? std::hypot(warps, kHidingWarps) : 0;
    };
    const bool is_even = scene_.is_batch && scene_.boxes == nullptr && scene_.fit != Fit::kContain;
    const double all = is_even || waves < 0.5
                           ? std::floor(waves) * wave(1) + wave(waves - std::floor(waves))
                           : (waves + 0.5) * wave(1);
    // A row of the result takes about half as long as a turn with few taps.
    const double turns = static_cast<double>(2 * y_.Turns(cut.rows) + cut.rows) / 2 + kSetupTurns;
    // Narrow strips fetch more than they need, and conflicts slow a wide filter.
    const int conflicts =
        x_.is_wide() && scene_.is_batch ? CountConflicts(cut.interleaves ? cut.warps : 1) : 1;
    cut.time = all * turns * (1 + 0.1 / static_cast<double>(cut.warps)) *
               (1 + 0.1 * std::max(conflicts - 2, 0));
    return waves;
  }

  // Returns the bytes of shared memory that such a block needs.
  int64_t LayOutMemory(int64_t threads, int64_t band) {
    constexpr int kStageBytes = 72;  // for each thread, unless kRowsAtOnce rows need more
    const ResizeRoute route = plan_.params.route;
    const int64_t turns = y_.Turns(band);
    StripMemory& memory = plan_.params.memory = {};
    int64_t bytes = 0;
    const auto take = [&](int64_t size) {
      return static_cast<uint32_t>(
          std::exchange(bytes, bytes + RoundUp<int64_t>(size, kVectorBytes)));
    };
    const int64_t sides = route == ResizeRoute::kNv12 ? 2 : 1;
    if (route != ResizeRoute::kDirect) {
      const int64_t line = x_.Span(threads) * PixelBytes(route) + 2 * (sides - 1);
      const int64_t group = int64_t{LinePitch(line)} * kRowsAtOnce;
      const int64_t groups = std::clamp<int64_t>(
          (threads * kStageBytes / sides + group / 2) / group, 1, turns / kRowsAtOnce);
      // A window at the image's edge is read as if it were whole.
      const auto overrun = RoundUp<int64_t>((x_.taps() + 1) * PixelBytes(route) + 8, kVectorBytes);
      memory.plane_room = static_cast<uint32_t>(groups * group);
      take(groups * group * sides + overrun);
      memory.stage_bytes = take(bytes);
    }
    const int64_t words =
        route < ResizeRoute::kNv12 ? CeilDiv<int64_t>(x_.taps(), 2) : x_.taps() + 1;
    memory.column_weights = take(4 * RoundUp<int64_t>(words, 2) * threads);
    memory.row_weights = take(4 * std::max(TapsOf(scene_.filter), 2) * std::max(turns, band));
    memory.rows = take(4 * turns * sides);
    memory.lines = take(4 * turns * sides);
    memory.dues = take(4 * (band + 1));
    return bytes;
  }

  void PlanAreas() {
    plan_.params.route = ResizeRoute::kArea;
    plan_.params.strips = Divider(canvas_.width);
    plan_.launch = {static_cast<uint32_t>(canvas_.width * canvas_.height), 0, kMaxThreads,
                    kMaxThreads * sizeof(AreaSums)};
  }

  const ResizeJob& job_;
  const Scene& scene_;
  const Canvas& canvas_;
  const GpuSize gpu_;
  const bool guesses_;  // the boxes are unknown, and most are far smaller than the bounds
  AxisBounds x_;
  AxisBounds y_;
  ResizePlan& plan_;
};

}  // namespace

bool IsCanvas(const Layout& out) {
  using enum DType;
  const DType dtype = out.dtype();
  return (dtype == kFloat16 || dtype == kBFloat16 || dtype == kFloat32 || dtype == kUint8) &&
         std::abs(out.strides()[2]) <= INT32_MAX;
}

ResizePlan PlanResize(const ResizeJob& job, bool sees_boxes, GpuSize gpu) {
  ResizePlan plan = {};
  plan.params.scene = job.scene;
  if (job.pictures.size() <= kInlinePictures) {
    std::ranges::copy(job.pictures, plan.params.inline_pictures);
  }
  ResizePlanner(job, sees_boxes, gpu, plan).Choose();
  return plan;
}

}  // namespace bufsrv::kernels
