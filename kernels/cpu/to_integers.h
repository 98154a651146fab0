// Casts floats to integers with AVX2. The compiler makes slow code of IntegerFormat::Encode(), and
// for 64-bit integers it cannot vectorize it at all.
#ifndef BUFSRV_KERNELS_CPU_TO_INTEGERS_H_
#define BUFSRV_KERNELS_CPU_TO_INTEGERS_H_

#include "kernels/cast.h"

namespace bufsrv::kernels {

// Casts the first elements of `in` to `out`, with the results of CastBatch(), and returns how many:
// `count` rounded down to a multiple of 8. Returns 0 unless the cast is from a float of 16 bits or
// more to an integer, with no scale. Only for x86-64 processors with AVX2, which all have F16C too.
int FloatsToIntegers(const Cast& cast, const void* in, void* out, int count);

}  // namespace bufsrv::kernels

#endif  // BUFSRV_KERNELS_CPU_TO_INTEGERS_H_
