// Runs a resize on the CPU.
#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <optional>
#include <vector>

#include "kernels/cpu/nearest.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/resample.h"
#include "kernels/cpu/run.h"

namespace bufsrv::kernels {
namespace {

struct Rectangle {
  int top;
  int bottom;
  int left;
  int right;
};

// Pixels in memory, with their channels side by side in the source's order.
struct Tile {
  const void* data;
  DType dtype;
  int64_t row;
  int64_t pixel;
  bool is_scaled;
};

// Casts a tile into a rectangle of the result's image `index`.
void StoreTile(const Scene& scene, int64_t index, const Rectangle& area, const Tile& tile) {
  if (area.top >= area.bottom || area.left >= area.right) return;
  const Canvas& canvas = scene.canvas;
  bool is_even = true;  // whether one stride leads from each channel to the next
  bool scales = false;
  for (int c = 0; c < scene.channels; ++c) {
    is_even &= canvas.channels[c] == c * canvas.channels[1];
    scales |= !tile.is_scaled && (canvas.scale[c] != 1 || canvas.offset[c] != 0);
  }
  const int together = is_even ? scene.channels : 1;
  const int size = ItemSize(tile.dtype);
  for (int first = 0; first < scene.channels; first += together) {
    Problem problem = {.src = static_cast<const std::byte*>(tile.data) + first * size,
                       .dst = canvas.data + index * canvas.item + area.top * canvas.row +
                              area.left * canvas.pixel + canvas.channels[first],
                       .from = tile.dtype,
                       .to = canvas.dtype,
                       .dims = {{together, size, canvas.channels[1]},
                                {area.bottom - area.top, tile.row, canvas.row},
                                {area.right - area.left, tile.pixel, canvas.pixel}},
                       .rounding = Rounding::kNearestEven};
    // Between integers, a cast with no scale would wrap round.
    if (scales ||
        (IsInteger(tile.dtype) && IsInteger(canvas.dtype) && tile.dtype != canvas.dtype)) {
      for (int c = first; c < first + together; ++c) {
        problem.table.push_back({canvas.scale[c], canvas.offset[c]});
      }
      problem.axis = together > 1 ? 0 : -1;
    }
    RunOnThisThread(problem);
  }
}

// Stores the rectangle `whole` a few rows at a time. make_row(row, out) produces one row.
void StoreInTiles(const Scene& scene, int64_t index, const Rectangle& whole, DType dtype,
                  bool is_scaled, absl::FunctionRef<void(int, std::byte*)> make_row) {
  constexpr int64_t kTileBytes = 32 << 10;
  const int64_t pixel = ItemSize(dtype) * scene.channels;
  const int64_t row_bytes = pixel * (whole.right - whole.left);
  const auto rows = static_cast<int>(CeilDiv(kTileBytes, row_bytes));
  const auto memory =
      std::make_unique_for_overwrite<std::byte[]>(rows * row_bytes + Resampler::kSpareBytes);
  for (Rectangle area = whole; area.top < whole.bottom; area.top = area.bottom) {
    area.bottom = std::min(area.top + rows, whole.bottom);
    for (int row = area.top; row < area.bottom; ++row) {
      make_row(row, &memory[(row - area.top) * row_bytes]);
    }
    StoreTile(scene, index, area, {memory.get(), dtype, row_bytes, pixel, is_scaled});
  }
}

// The filter "nearest" without a tile in between: one pass from the source into the result.
class Gatherer {
 public:
  // Returns nothing if the scene needs tiles. `scene` must outlive the result.
  static std::optional<Gatherer> For(const Scene& scene) {
    if (!NearestPicker::Suits(scene)) return std::nullopt;
    const Canvas& canvas = scene.canvas;
    const int size = ItemSize(canvas.dtype);
    bool is_verbatim = canvas.dtype == scene.dtype && canvas.pixel == size * scene.channels;
    for (int c = 0; c < scene.channels; ++c) {
      is_verbatim &=
          canvas.channels[c] == c * size && canvas.scale[c] == 1 && canvas.offset[c] == 0;
    }
    if (is_verbatim) return Gatherer(scene, {});
    if (scene.dtype == DType::kUint8) return Gatherer(scene, MakeTable(scene));
    return std::nullopt;
  }

  // Fills `area` of the result's image `index`. It must be as wide as the picker's rows.
  void Run(const NearestPicker& picker, int64_t index, const Rectangle& area) const {
    const Canvas& canvas = scene_.canvas;
    for (int row = area.top, previous = -1; row < area.bottom; ++row) {
      std::byte* const out =
          canvas.data + index * canvas.item + row * canvas.row + area.left * canvas.pixel;
      const int source = picker.SourceRow(row);
      if (source == previous && !runs_.empty()) {
        for (const int64_t run : runs_) {
          std::memcpy(out + run, out + run - canvas.row, (area.right - area.left) * canvas.pixel);
        }
      } else if (table_.elements.empty()) {
        picker.CopyRow(row, out);
      } else {
        picker.LookUpRow(row, table_, out);
      }
      previous = source;
    }
  }

 private:
  Gatherer(const Scene& scene, ByteTable table) : scene_(scene), table_(std::move(table)) {
    const int size = ItemSize(scene.canvas.dtype);
    const int64_t* const channels = scene.canvas.channels;
    const auto [low, high] = std::minmax_element(channels, channels + scene.channels);
    if (scene.canvas.pixel == size) {
      runs_.assign(channels, channels + scene.channels);
    } else if (scene.canvas.pixel == size * scene.channels &&
               *high - *low + size == scene.canvas.pixel) {
      runs_ = {*low};
    }
  }

  // Converts all 256 values through StoreTile(), so that the table agrees with the other casts.
  static ByteTable MakeTable(Scene scene) {
    constexpr int kValues = ByteTable::kValues;
    std::array<uint8_t, kValues * kMaxImageChannels> ramp;
    for (int i = 0; i < std::ssize(ramp); ++i) ramp[i] = i / kMaxImageChannels;
    Canvas& canvas = scene.canvas;
    canvas.pixel = ItemSize(canvas.dtype);
    std::vector<std::byte> elements(scene.channels * kValues * canvas.pixel);
    canvas.data = elements.data();
    for (int c = 0; c < scene.channels; ++c) canvas.channels[c] = c * kValues * canvas.pixel;
    StoreTile(scene, 0, {0, 1, 0, kValues},
              {ramp.data(), DType::kUint8, 0, kMaxImageChannels, false});
    std::vector<std::byte> planes(elements.size());
    const int64_t size = canvas.pixel;
    for (int64_t plane = 0; plane < scene.channels * size; ++plane) {
      const std::byte* const from = &elements[plane / size * kValues * size + plane % size];
      for (int value = 0; value < kValues; ++value) {
        planes[plane * kValues + value] = from[value * size];
      }
    }
    return {std::move(elements), std::move(planes)};
  }

  const Scene& scene_;
  ByteTable table_;  // empty if pixels are copied as they are
  // The offsets of the contiguous runs that make up a row of the result. Empty if it has gaps.
  std::vector<int64_t> runs_;
};

// Makes the rows [top, bottom) of the result's image `index`.
void MakeBand(const ResizeJob& job, const std::optional<Gatherer>& gatherer, int64_t index, int top,
              int bottom) {
  const Scene& scene = job.scene;
  const Placement placed = job.Place(index);
  const Rectangle shown = {std::clamp(placed.y.begin(), top, bottom),
                           std::clamp(placed.y.end(), top, bottom), placed.x.begin(),
                           placed.x.end()};
  const int width = scene.canvas.width;
  for (const Rectangle& padding : {Rectangle{top, shown.top, 0, width},
                                   {shown.top, shown.bottom, 0, shown.left},
                                   {shown.top, shown.bottom, shown.right, width},
                                   {shown.bottom, bottom, 0, width}}) {
    StoreTile(scene, index, padding, {scene.canvas.fill, DType::kFloat32, 0, 0, true});
  }
  if (shown.top == shown.bottom) return;

  if (!NearestPicker::Suits(scene)) {
    Resampler resampler(scene, placed);
    return StoreInTiles(
        scene, index, shown, DType::kFloat32, /*is_scaled=*/true,
        [&](int row, std::byte* out) { resampler.MakeRow(row, reinterpret_cast<float*>(out)); });
  }
  const NearestPicker picker(scene, placed);
  if (gatherer) return gatherer->Run(picker, index, shown);
  StoreInTiles(scene, index, shown, scene.dtype, /*is_scaled=*/false,
               [&](int row, std::byte* out) { picker.CopyRow(row, out); });
}

}  // namespace

void ResizeOnCpu(const ResizeJob& job) {
  // About 0.1 ms of work, which repays starting a thread and computing the columns' weights.
  constexpr int64_t kTaskPixels = 1 << 16;
  constexpr int64_t kSourcePixelsForOne = 4;
  constexpr int64_t kGatheredPixelsForOne = 3;
  constexpr int64_t kEnoughTasks = 4 * Tasks::kUsualThreads;
  const Scene& scene = job.scene;
  const int64_t height = scene.canvas.height;
  const std::optional<Gatherer> gatherer = Gatherer::For(scene);
  int64_t pixels = height * scene.canvas.width;
  if (gatherer) pixels = CeilDiv(pixels, kGatheredPixelsForOne);
  if (scene.antialias && scene.filter != Filter::kNearest && !job.pictures.empty()) {
    pixels +=
        int64_t{job.pictures.front().height} * job.pictures.front().width / kSourcePixelsForOne;
  }
  const int64_t bands = std::clamp<int64_t>(pixels / kTaskPixels, 1,
                                            std::min(height, CeilDiv(kEnoughTasks, scene.results)));
  const int64_t together = CeilDiv(kTaskPixels, pixels);
  Tasks tasks(CeilDiv(scene.results, together) * bands);
  const auto worker = [&] {
    while (const auto task = tasks.Take()) {
      const int64_t band = *task % bands;
      const int64_t first = *task / bands * together;
      for (int64_t index = first; index < std::min(first + together, scene.results); ++index) {
        MakeBand(job, gatherer, index, static_cast<int>(band * height / bands),
                 static_cast<int>((band + 1) * height / bands));
      }
    }
    return absl::OkStatus();
  };
  tasks.Run(worker).IgnoreError();
}

}  // namespace bufsrv::kernels
