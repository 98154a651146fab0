// Runs the GPU's kernels on the CPU, a thread at a time, so that they are tested without a GPU.
#ifndef BUFSRV_TESTS_CPP_EMULATOR_H_
#define BUFSRV_TESTS_CPP_EMULATOR_H_

#include "kernels/gpu/batch_kernel.h"
#include "kernels/gpu/plan.h"
#include "kernels/gpu/resize/params.h"

namespace bufsrv::test {

void Emulate(kernels::Plan plan, absl::Span<const int64_t> item_shifts = {});
void Emulate(const kernels::BatchParams& params, const kernels::Launch& launch);
void Emulate(const kernels::ElementParams& params, const kernels::Launch& launch);
void Emulate(const kernels::ResizeParams& params, const kernels::Launch& launch);
void Emulate(const kernels::RowParams& params, const kernels::Launch& launch);
void Emulate(const kernels::ScatterParams& params, const kernels::Launch& launch);
void Emulate(const kernels::TileParams& params, const kernels::Launch& launch);

}  // namespace bufsrv::test

#endif  // BUFSRV_TESTS_CPP_EMULATOR_H_
