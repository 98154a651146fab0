// Pins the host buffers and slots that cross to a GPU again and again.
#ifndef BUFSRV_CLIENT_CPP_BUFFER_PINNING_H_
#define BUFSRV_CLIENT_CPP_BUFFER_PINNING_H_

#include "bufsrv/array.h"

namespace bufsrv::internal {

// Call it before a copy. If that is between a GPU and a host Buffer which has crossed before, this
// pins the Buffer's allocation.
void PinForCopy(const Array& src, const Array& dst);

// Call it for each frame that is received. A framework's uploads cannot be seen from here, so in a
// process that uses a GPU, each large host frame counts as one. Never blocks: a thread pins.
void PinForFrame(const Array& frame);

// Pins a host Buffer's allocation now.
void Pin(const Array& buffer, Device gpu);

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_BUFFER_PINNING_H_
