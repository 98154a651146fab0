#include "kernels/cpu/run.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <utility>
#include <vector>

#include "kernels/cpu/batch.h"
#include "kernels/cpu/parallel.h"
#include "kernels/plan/loop.h"

namespace bufsrv::kernels {
namespace {

bool IsMemcpy(const Cast& cast, const Dim& dim) {
  return cast.via == Cast::Via::kBits && dim.src == cast.from_size && dim.dst == cast.to_size;
}

// Runs a Loop in batches along one axis. If that axis has a long stride, each batch is repeated
// across a second axis, which reuses the cache lines that the batch touched.
class Walk {
 public:
  // With `skips_caches`, long rows are written with non-temporal stores.
  explicit Walk(const Loop& loop, bool skips_caches = false)
      : loop_(loop), convert_(ChooseBatchFunction(loop.cast)), outer_(AxesOf(loop)) {
    constexpr int64_t kShort = 16;
    const bool short_rows =
        outer_.size() > 1 && outer_[0].dim.size < kShort && outer_[1].dim.size > outer_[0].dim.size;
    along_ = Take(outer_, outer_.begin() + (short_rows ? 1 : 0));
    auto* const nearest = NearestInSource(outer_);
    if (short_rows) {
      across_ = Take(outer_, outer_.begin());
    } else if (nearest != outer_.end() && std::abs(nearest->dim.src) < std::abs(along_.dim.src)) {
      across_ = Take(outer_, nearest);
      tiled_ = std::abs(along_.dim.src) >= kCacheLine && across_.dim.src == loop.cast.from_size &&
               !loop.cast.from_pair;
      if (std::abs(along_.dim.src) >= kCacheLine) batch_ = kTransposedBatch;
    }
    if (IsMemcpy(loop.cast, along_.dim)) {
      batch_ = along_.dim.size;
      if (across_.dim.size == 1) across_ = Take(outer_, outer_.begin());
    }
    // Long rows that are contiguous on both sides are limited by memory bandwidth.
    const Cast& cast = loop.cast;
    const Dim& x = along_.dim;
    streams_ = skips_caches && x.src == cast.from_size && x.dst == cast.to_size &&
               !cast.from_pair && !cast.to_pair && x.size * x.dst >= kShortestStreamedRow;
  }

  void Run() const {
    Visit(static_cast<int>(outer_.size()) - 1, loop_.src, loop_.dst, 0);
    if (streams_) FinishStreaming();
  }

 private:
  static constexpr int64_t kShortestStreamedRow = 2048;
  static constexpr int64_t kTransposedBatch = 128;

  // NOLINTNEXTLINE(misc-no-recursion): at most kMaxRank deep.
  void Visit(int level, const std::byte* src, std::byte* dst, int64_t position) const {
    if (level >= 0) {
      const Axis& axis = outer_[level];
      for (int64_t i = 0; i < axis.dim.size; ++i) {
        Visit(level - 1, src + i * axis.dim.src, dst + i * axis.dim.dst,
              position + i * axis.position);
      }
      return;
    }
    if (streams_) {
      for (int64_t j = 0; j < across_.dim.size; ++j) {
        StreamRow(src + j * across_.dim.src, dst + j * across_.dim.dst,
                  position + j * across_.position);
      }
      return;
    }
    const Dim& x = along_.dim;
    for (int64_t i = 0; i < x.size; i += batch_) {
      Batch batch = {src + i * x.src,
                     dst + i * x.dst,
                     {std::min(batch_, x.size - i), x.src, x.dst},
                     position + i * along_.position,
                     along_.position};
      tiled_ ? SweepInTiles(batch) : Sweep(batch, across_.dim.size);
    }
  }

  // Converts each batch into a buffer in L1, and streams it out. Batches end where the
  // destination's cache lines do.
  void StreamRow(const std::byte* src, std::byte* dst, int64_t position) const {
    constexpr int64_t kMostBytes = 1024;
    alignas(kCacheLine) std::byte converted[kMostBytes];
    const Dim& x = along_.dim;
    constexpr int64_t kMostSourceBytes = 2048;  // A longer burst of prefetches stalls the core.
    const auto most = std::min<int64_t>({kMaxBatch, kMostBytes / x.dst, kMostSourceBytes / x.src});
    const auto into_line = static_cast<int64_t>(reinterpret_cast<uintptr_t>(dst) % kCacheLine);
    for (int64_t i = 0, end = most - into_line / x.dst; i < x.size;
         i = std::exchange(end, end + most)) {
      const int64_t count = std::min(end, x.size) - i;
      const std::byte* from = src + i * x.src;
      PrefetchAfter(from, count * x.src);
      if (!IsMemcpy(loop_.cast, x)) {
        convert_(loop_, {from,
                         converted,
                         {count, x.src, x.dst},
                         position + i * along_.position,
                         along_.position});
        from = converted;
      }
      StreamBytes(dst + i * x.dst, from, count * x.dst);
    }
  }

  // Runs `batch` at `steps` successive indices of the second axis.
  void Sweep(Batch& batch, int64_t steps) const {
    const bool is_memcpy = IsMemcpy(loop_.cast, batch.dim);
    for (int64_t j = 0; j < steps; ++j) {
      if (is_memcpy) {
        std::memmove(batch.dst, batch.src, batch.dim.size * batch.dim.src);
      } else {
        convert_(loop_, batch);
      }
      batch.src += across_.dim.src;
      batch.dst += across_.dim.dst;
      batch.position += across_.position;
    }
  }

  // Rows that are a power of two apart fall into the same few cache sets, so a tile's rows are
  // first copied next to each other.
  void SweepInTiles(Batch& batch) const {
    constexpr int64_t kRowBytes = 4 * kCacheLine;
    constexpr int64_t kPitch = kRowBytes + kCacheLine;
    alignas(kCacheLine) std::byte tile[kTransposedBatch * kPitch];
    const int64_t item_size = across_.dim.src;
    const std::byte* const src = batch.src;
    const int64_t stride = std::exchange(batch.dim.src, kPitch);
    for (int64_t j = 0; j < across_.dim.size; j += kRowBytes / item_size) {
      const int64_t steps = std::min(kRowBytes / item_size, across_.dim.size - j);
      for (int64_t i = 0; i < batch.dim.size; ++i) {
        std::memcpy(tile + i * kPitch, src + i * stride + j * item_size, steps * item_size);
      }
      batch.src = tile;
      Sweep(batch, steps);
    }
  }

  const Loop& loop_;
  const BatchFunction convert_;
  Axes outer_;  // the innermost first
  Axis along_ = {};
  Axis across_ = kNoAxis;
  int64_t batch_ = kMaxBatch;
  bool tiled_ = false;
  bool streams_ = false;
};

// How much a thread takes at a time.
constexpr int64_t kTaskBytes = 4 << 20;

}  // namespace

void RunOnThisThread(const Problem& problem) {
  const Loop loop = MakeLoop(problem);
  Walk(loop).Run();
}

void RunOnCpu(Problem problem) {
  const int64_t piece_elements = kTaskBytes / problem.widest();
  // A result of this size is evicted from the caches before anyone reads it.
  constexpr int64_t kLargeBytes = 8 << 20;
  const bool is_large = problem.elements() * ItemSize(problem.to) >= kLargeBytes;
  problem.SortForCutting();
  const Pieces pieces(std::move(problem), piece_elements);
  Tasks tasks(pieces.size());
  const auto worker = [&] {
    while (const auto task = tasks.Take()) {
      const Loop loop = MakeLoop(pieces[*task]);
      // memcpy() is the fastest way to copy a single row.
      Walk(loop, is_large && (loop.cast.via != Cast::Via::kBits || loop.dims.size() > 1)).Run();
    }
    return absl::OkStatus();
  };
  tasks.Run(worker).IgnoreError();
}

void RunEachOnCpu(absl::Span<const Problem> problems) {
  // From this size, a problem has enough tasks for several threads by itself.
  constexpr int64_t kLargeBytes = 4 * kTaskBytes;
  std::vector<std::vector<const Problem*>> groups;
  int64_t grouped = kTaskBytes;
  for (const Problem& problem : problems) {
    const int64_t bytes = problem.elements() * problem.widest();
    if (bytes >= kLargeBytes) {
      RunOnCpu(problem);
      continue;
    }
    if (grouped >= kTaskBytes) {
      groups.emplace_back();
      grouped = 0;
    }
    groups.back().push_back(&problem);
    grouped += bytes;
  }
  Tasks tasks(std::ssize(groups));
  const auto worker = [&] {
    while (const auto task = tasks.Take()) {
      for (const Problem* const problem : groups[*task]) RunOnCpu(*problem);
    }
    return absl::OkStatus();
  };
  tasks.Run(worker).IgnoreError();
}

absl::Status FillAndSend(const Problem& problem,
                         absl::FunctionRef<absl::Status(int64_t, int64_t)> send) {
  // A core fills a piece in about 16 us. The bus takes 10 us for the smallest send, twice the cost
  // of the driver's call.
  constexpr int64_t kPieceBytes = 128 << 10;
  constexpr int64_t kLeastSendBytes = 512 << 10;
  const int64_t item_size = ItemSize(problem.to);
  const Pieces pieces(problem, kPieceBytes / item_size);
  Tasks tasks(pieces.size());
  std::vector<std::atomic<int64_t>> ends(pieces.size());  // each is 0 until its piece is finished
  const auto fill_one = [&] {
    const std::optional<int64_t> task = tasks.Take();
    if (!task) return false;
    const Problem piece = pieces[*task];
    // DMA is slow to read lines that are in a core's cache.
    const Loop loop = MakeLoop(piece);
    Walk(loop, /*skips_caches=*/true).Run();
    ends[*task] = piece.dst - problem.dst + piece.elements() * item_size;
    return true;
  };
  absl::Status status;
  const auto lead = [&] {
    int64_t sent = 0;
    int64_t filled = 0;
    for (int64_t next = 0; next < pieces.size() && status.ok();) {
      while (next < pieces.size() && ends[next] != 0) filled = ends[next++];
      if (next == pieces.size() || filled - sent >= kLeastSendBytes) {
        status = send(std::exchange(sent, filled), filled);
      } else if (!fill_one()) {
        sched_yield();
      }
    }
  };
  RunWithHelpers(lead, [&] {
    while (fill_one()) {
    }
  });
  return status;
}

}  // namespace bufsrv::kernels
