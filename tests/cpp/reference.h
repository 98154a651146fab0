// The rules of conversion, written the slow and obvious way. Shares no code with the kernels.
#ifndef BUFSRV_TESTS_CPP_REFERENCE_H_
#define BUFSRV_TESTS_CPP_REFERENCE_H_

#include <cstddef>
#include <functional>

#include "bufsrv/conversion.h"
#include "bufsrv/layout.h"

namespace bufsrv::test {

// Visits every index of `shape`, in C order.
void ForEachIndex(const Dims& shape, const std::function<void(const Dims&)>& visit);

// Where an element is. `index` may have more axes than the layout, which then broadcasts.
int64_t OffsetOf(const Layout& layout, const Dims& index);

void ReferenceCopy(const std::byte* src, const Layout& from, std::byte* dst, const Layout& to,
                   const Conversion& how);

// Gives every NaN of the array the same bits.
void ForgetNanPayloads(std::byte* base, const Layout& layout);

}  // namespace bufsrv::test

#endif  // BUFSRV_TESTS_CPP_REFERENCE_H_
