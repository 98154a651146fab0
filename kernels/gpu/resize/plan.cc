#include "kernels/gpu/resize/plan.h"

#include <algorithm>
#include <cstdlib>

#include "kernels/gpu/resize/area_kernel.h"
#include "kernels/gpu/resize/stager.h"

namespace bufsrv::kernels {
namespace {

// The most that any image of the result asks of one axis.
class Demand {
 public:
  explicit Demand(const Scene& scene)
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

class ResizePlanner {
 public:
  ResizePlanner(const ResizeJob& job, bool sees_boxes, int multiprocessors,
                const ResizeTuning& tuning, ResizePlan& plan)
      : job_(job),
        scene_(job.scene),
        canvas_(job.scene.canvas),
        tuning_(tuning),
        wanted_warps_(int64_t{multiprocessors} * tuning.warps),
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
    if (staged != ResizeRoute::kDirect && staged >= tuning_.first_route && PlanStrips(staged))
      return;
    if ((guesses_ || x_.taps() * y_.taps() <= kMostTaps) &&
        tuning_.first_route <= ResizeRoute::kDirect && PlanStrips(ResizeRoute::kDirect)) {
      return;
    }
    PlanAreas();
  }

 private:
  static constexpr int64_t kWarp = 32;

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

  // Takes the widest strips that fit in shared memory. False if none does.
  bool PlanStrips(ResizeRoute route) {
    // A sum of bytes times 16-bit weights must fit in 31 bits.
    constexpr int64_t kMostStagedTaps = 480;
    if (route != ResizeRoute::kDirect && x_.taps() > kMostStagedTaps) return false;
    plan_.params.route = route;
    const int64_t warps = CeilDiv<int64_t>(canvas_.width, kWarp);
    const int64_t planes = route == ResizeRoute::kPlanes ? scene_.channels : 1;
    int64_t band =
        std::clamp<int64_t>(canvas_.height * warps * planes * scene_.results / wanted_warps_, 1,
                            std::min(tuning_.band_turns, canvas_.height));
    while (band > 1 && y_.Turns(band) > tuning_.band_turns) band -= CeilDiv<int64_t>(band, 8);
    const int64_t bands = CeilDiv<int64_t>(canvas_.height, band);
    band = CeilDiv<int64_t>(canvas_.height, bands);

    for (int64_t each = std::min(tuning_.most_threads / kWarp, warps); each > 0; --each) {
      const int64_t strips = CeilDiv(warps, each);
      if (CeilDiv(warps, strips) != each) continue;  // Fewer warps make as many strips.
      const int64_t bytes = LayOutMemory(each * kWarp, band);
      if (bytes > kMaxSharedBytes) continue;
      plan_.params.strips = Divider(strips);
      plan_.params.bands = Divider(bands);
      plan_.params.band_rows = static_cast<int>(band);
      plan_.launch = {static_cast<uint32_t>(strips * bands * planes), 0,
                      static_cast<uint32_t>(each * kWarp), static_cast<uint32_t>(bytes)};
      return true;
    }
    return false;
  }

  // Returns the bytes of shared memory that such a block needs.
  int64_t LayOutMemory(int64_t threads, int64_t band) {
    const ResizeRoute route = plan_.params.route;
    const int64_t turns = y_.Turns(band);
    StripMemory& memory = plan_.params.memory = {};
    int64_t bytes = 0;
    const auto take = [&](int64_t size) {
      return static_cast<uint32_t>(
          std::exchange(bytes, bytes + RoundUp<int64_t>(size, kVectorBytes)));
    };
    memory.stages = tuning_.stages;
    if (route != ResizeRoute::kDirect) {
      const bool is_nv12 = route == ResizeRoute::kNv12;
      const int64_t line = x_.Span(threads) * PixelBytes(route) + (is_nv12 ? 2 : 0);
      const int64_t group = int64_t{LinePitch(line)} * kRowsAtOnce * (is_nv12 ? 2 : 1);
      const int64_t groups = std::clamp<int64_t>(
          (threads * tuning_.stage_bytes + group / 2) / group, 1, turns / kRowsAtOnce);
      memory.stage_room = static_cast<uint32_t>(groups * group);
      // A window at the image's edge is read as if it were whole.
      const int64_t overrun =
          RoundUp<int64_t>((x_.taps() + 1) * PixelBytes(route) + 8, kVectorBytes);
      memory.stage_bytes = static_cast<uint32_t>(memory.stage_room + overrun);
      take((groups * group + overrun) * memory.stages);
    }
    const int64_t words =
        route < ResizeRoute::kNv12 ? CeilDiv<int64_t>(x_.taps(), 2) : x_.taps() + 2;
    memory.column_weights = take(4 * words * threads);
    memory.row_weights = take(4 * std::max(TapsOf(scene_.filter), 2) * std::max(turns, band));
    const int64_t lines = turns * (route == ResizeRoute::kNv12 ? 2 : 1);
    memory.rows = take(4 * lines);
    memory.lines = take(4 * lines);
    memory.dues = take(4 * (band + 1));
    return bytes;
  }

  void PlanAreas() {
    plan_.params.route = ResizeRoute::kArea;
    plan_.params.strips = Divider(canvas_.width);
    plan_.launch = {static_cast<uint32_t>(canvas_.width * canvas_.height), 0, kMaxThreads,
                    kMaxThreads * sizeof(AreaKernel::Sums)};
  }

  const ResizeJob& job_;
  const Scene& scene_;
  const Canvas& canvas_;
  const ResizeTuning& tuning_;
  const int64_t wanted_warps_;
  const bool guesses_;  // The boxes are unknown, and most are far smaller than the demands allow.
  Demand x_;
  Demand y_;
  ResizePlan& plan_;
};

}  // namespace

bool IsCanvas(const Layout& out) {
  using enum DType;
  const DType dtype = out.dtype();
  return (dtype == kFloat16 || dtype == kBFloat16 || dtype == kFloat32 || dtype == kUint8) &&
         std::abs(out.strides()[2]) <= INT32_MAX;
}

ResizePlan PlanResize(const ResizeJob& job, bool sees_boxes, int multiprocessors,
                      const ResizeTuning& tuning) {
  ResizePlan plan = {};
  plan.params.scene = job.scene;
  if (job.pictures.size() <= kInlinePictures) {
    std::ranges::copy(job.pictures, plan.params.inline_pictures);
  }
  ResizePlanner(job, sees_boxes, multiprocessors, tuning, plan).Choose();
  return plan;
}

}  // namespace bufsrv::kernels
