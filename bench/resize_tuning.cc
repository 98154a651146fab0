// Sweeps the resize planner's ResizeTuning over several kinds of work. Times are multiples of the
// floor: the source and the result moved once at a plain copy's speed.
//
//   resize_tuning          every kind, with every setting, the fastest first
//   resize_tuning NAME...  those kinds once with the defaults, for a profiler
#include <deque>
#include <map>

#include "bench/workbench.h"
#include "kernels/gpu/resize/run.h"

namespace bufsrv::kernels {
namespace {

struct Kind {
  std::string name;
  Dims shape;  // of the batch
  int64_t side;
  Resizing how = {};
  DType dtype = DType::kUint8;
  bool is_planar = false;
  int64_t spread = 0;  // each image's sides differ from the batch's by up to this
};

std::vector<Kind> Kinds() {
  using enum Filter;
  const Resizing plain = {.antialias = false};
  const Resizing letterbox = {
      .format = PixelFormat::kNv12, .antialias = false, .fit = Fit::kContain};
  return {
      {"nv12", {32, 1620, 1920}, 640, letterbox},
      {"1080p", {32, 1080, 1920, 3}, 224},
      {"bicubic", {256, 375, 500, 3}, 224, {.filter = kBicubic}},
      {"720p", {64, 720, 1280, 3}, 640, plain},
      {"mixed", {256, 450, 550, 3}, 224, {}, DType::kUint8, false, 60},
      {"lone", {1, 1080, 1920, 3}, 224},
      {"nv12-wide", {32, 1620, 1920}, 640, {.format = PixelFormat::kNv12, .fit = Fit::kContain}},
      {"planar", {64, 3, 721, 1283}, 384, {}, DType::kUint8, true},
      {"rgba", {16, 2160, 3840, 4}, 512},
      {"enlarge", {512, 100, 75, 3}, 224},
      {"nearest", {64, 1080, 1920, 3}, 416, {.filter = kNearest}},
      {"float16", {32, 720, 1280, 3}, 320, {}, DType::kFloat16},
      {"thumbnails", {16, 2160, 3840, 3}, 32},
  };
}

// Returns the job, and adds the bytes of its floor to `bytes`.
absl::StatusOr<ResizeJob> MakeJob(const Kind& kind, const Workbench& bench, int64_t& bytes) {
  const Device gpu = Device::Cuda(0);
  std::mt19937 random(kind.spread);
  std::deque<Layout> layouts;
  ResizeInput input;
  for (int64_t i = 0; i < (kind.spread > 0 ? kind.shape[0] : 1); ++i) {
    Dims shape = kind.shape;
    if (kind.spread > 0) shape[0] = 1;
    for (const int axis : {1, 2}) {
      shape[axis] += std::uniform_int_distribution(-kind.spread, kind.spread)(random);
    }
    ASSIGN_OR_RETURN(Layout layout, Layout::Contiguous(kind.dtype, shape));
    ASSIGN_OR_RETURN(layout, kind.is_planar ? layout.Permute({0, 2, 3, 1}) : layout);
    input.images.push_back({{bench.src.data() + bytes, layouts.emplace_back(layout), gpu}});
    bytes += layout.nbytes();
  }
  ASSIGN_OR_RETURN(const Layout out,
                   ResizedLayout(input, kind.side, kind.side, DType::kFloat16, kind.how));
  bytes += out.nbytes();
  return ResizeJob::Make(input, {bench.dst.data(), out, gpu}, kind.how);
}

absl::Status Sweep(const ResizeJob& job, int64_t bytes, double copy) {
  ASSIGN_OR_RETURN(const GpuSize size, SizeOf(0));
  std::multimap<double, std::string> times;
  const auto time = [&](const ResizeTuning& tuning) -> absl::Status {
    const auto [params, launch] = PlanResize(job, false, size, tuning);
    if (tuning.warps && params.route != PlanResize(job, false, size).params.route) {
      return absl::OkStatus();
    }
    const auto run = [&] { return EnqueueResize({0, nullptr}, job, {}, tuning); };
    ASSIGN_OR_RETURN(const double speed, Bandwidth(bytes, run, absl::Milliseconds(1)));
    times.emplace(
        copy / speed,
        absl::StrFormat("%.2fx (%.1f us) warps %d%s, bands %d, stage %d, %d KiB", copy / speed,
                        1e6 * static_cast<double>(bytes) / speed, launch.threads / kWarp,
                        params.interleaves ? " interleaved" : "", params.bands.divisor(),
                        tuning.stage_bytes, launch.shared_bytes >> 10));
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(time({}));
  std::cout << "  defaults: " << times.begin()->second << "\n";
  for (int warps = 1; warps <= kMaxThreads / kWarp; ++warps) {
    for (int bands = 1; bands <= job.scene.canvas.height; bands += 1 + bands / 4) {
      for (const int stage_bytes : {48, 72, 120}) {
        RETURN_IF_ERROR(time({stage_bytes, warps, bands, false}));
      }
      RETURN_IF_ERROR(time({.warps = warps, .bands = bands, .interleaves = true}));
    }
  }
  for (const auto& [ratio, line] : times) std::cout << "  " << line << "\n";
  return absl::OkStatus();
}

absl::Status Run(const Workbench& bench, const std::vector<std::string>& names) {
  for (const Kind& kind : Kinds()) {
    int64_t bytes = 0;
    ASSIGN_OR_RETURN(const ResizeJob job, MakeJob(kind, bench, bytes));
    if (names.empty()) {
      std::cout << kind.name << ":\n";
      RETURN_IF_ERROR(Sweep(job, bytes, bench.copy));
    } else if (std::ranges::count(names, kind.name) > 0) {
      RETURN_IF_ERROR(EnqueueResize({0, nullptr}, job, {}));
    }
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace bufsrv::kernels

// NOLINTNEXTLINE(bugprone-exception-escape)
int main(int argc, char** argv) {
  return bufsrv::kernels::RunOnWorkbench(bufsrv::kernels::Run, argc, argv);
}
