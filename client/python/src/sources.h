// The arguments that the daemon's calls have in common.
#ifndef BUFSRV_CLIENT_PYTHON_SRC_SOURCES_H_
#define BUFSRV_CLIENT_PYTHON_SRC_SOURCES_H_

#include <nanobind/stl/tuple.h>

#include "bufsrv/client.h"
#include "client/python/src/boundary.h"

namespace bufsrv::python {

inline Source ToSource(nb::handle source) {
  if (nb::isinstance<Buffer>(source)) return nb::cast<const Buffer&>(source);
  return ToName(source);
}

// Whether a new buffer is durable, read-only and evictable.
using Traits = std::tuple<bool, bool, bool>;

template <typename Options>
Options With(const Traits& traits, Options options) {
  std::tie(options.durable, options.readonly, options.evictable) = traits;
  return options;
}

}  // namespace bufsrv::python

#endif  // BUFSRV_CLIENT_PYTHON_SRC_SOURCES_H_
