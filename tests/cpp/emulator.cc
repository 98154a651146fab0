#include "tests/cpp/emulator.h"

#include <gtest/gtest.h>

#include <vector>

#include "kernels/gpu/element_kernel.h"
#include "kernels/gpu/resize/kernels.h"
#include "kernels/gpu/row_kernel.h"
#include "kernels/gpu/scatter/kernel.h"
#include "kernels/gpu/tile_kernel.h"

namespace bufsrv::test {
namespace {

using kernels::Launch;

// Calls run(thread) for each block, where thread(index) gives its threads.
template <typename Run>
void ForEachBlock(const Launch& launch, int most_threads, Run run) {
  ASSERT_LE(launch.shared_bytes, kernels::kMaxSharedBytes);
  ASSERT_LE(launch.threads, most_threads);
  for (uint32_t cell = 0; cell < launch.items * launch.blocks; ++cell) {
    // Exactly as large as promised, and full of garbage, like the real thing.
    std::vector<std::byte> shared(launch.shared_bytes, std::byte{0xA5});
    run([&](uint32_t index) {
      return kernels::Thread{index, launch.threads, cell % launch.blocks, cell / launch.blocks,
                             shared.data()};
    });
  }
}

template <typename Kernel>
void RunBlocks(const typename Kernel::Params& params, const Launch& launch) {
  std::vector<Kernel> threads(launch.threads);
  ForEachBlock(launch, kernels::kMaxThreads, [&](auto thread) {
    const bool barrier = Kernel::NeedsBarrier(params);
    for (uint32_t i = 0; i < launch.threads; ++i) {
      threads[i].Prepare(params, thread(i));
      if (!barrier) threads[i].Finish(params, thread(i));
    }
    for (uint32_t i = 0; barrier && i < launch.threads; ++i) threads[i].Finish(params, thread(i));
  });
}

// Each step of a block ends at a barrier.
template <typename Kernel, typename Params>
void RunSteps(const Params& params, const Launch& launch, int most_threads = kernels::kMaxThreads) {
  ForEachBlock(launch, most_threads, [&](auto thread) {
    std::vector<Kernel> threads(launch.threads);
    const int steps = threads[0].Prepare(params, thread(0));
    for (uint32_t i = 1; i < launch.threads; ++i) {
      ASSERT_EQ(threads[i].Prepare(params, thread(i)), steps);
    }
    for (int step = 0; step < steps; ++step) {
      for (uint32_t i = 0; i < launch.threads; ++i) threads[i].Step(params, thread(i), step);
    }
  });
}

template <template <int, int, bool> class Kernel, typename Params>
void RunSized(const Params& params, const Launch& launch) {
  kernels::WithKernel<Kernel>(params.common.cast, [&]<typename Sized>(Sized* /*version*/) {
    RunBlocks<Sized>(params, launch);
  });
}

}  // namespace

void Emulate(kernels::Plan plan, absl::Span<const int64_t> item_shifts) {
  plan.common().scaling.table = plan.table.data();
  plan.common().item_src = item_shifts.empty() ? nullptr : item_shifts.data();
  std::visit([&](const auto& params) { Emulate(params, plan.launch); }, plan.params);
}

void Emulate(const kernels::ElementParams& params, const Launch& launch) {
  RunBlocks<kernels::ElementKernel>(params, launch);
}

void Emulate(const kernels::RowParams& params, const Launch& launch) {
  params.flat ? RunSized<kernels::FlatKernel>(params, launch)
              : RunSized<kernels::RowKernel>(params, launch);
}

void Emulate(const kernels::ScatterParams& params, const Launch& launch) {
  kernels::WithKernel<kernels::ScatterKernel>(
      params.common.cast, [&]<typename Sized>(Sized* /*version*/) {
        RunSteps<Sized>(params, launch, kernels::kMaxScatterThreads);
      });
}

void Emulate(const kernels::TileParams& params, const Launch& launch) {
  RunSized<kernels::TileKernel>(params, launch);
}

void Emulate(const kernels::BatchParams& params, const Launch& launch) {
  RunBlocks<kernels::BatchKernel>(params, launch);
}

void Emulate(const kernels::ResizeParams& params, const Launch& launch) {
  kernels::WithResizeKernel(
      params, [&]<typename Kernel>(Kernel* /*type*/) { RunSteps<Kernel>(params, launch); });
}

}  // namespace bufsrv::test
