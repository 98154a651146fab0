// The little that a binding to another language needs beyond the installed headers. It is not
// installed, and may change.
#ifndef BUFSRV_CLIENT_CPP_BINDING_H_
#define BUFSRV_CLIENT_CPP_BINDING_H_

#include <memory>
#include <string>

#include "bufsrv/client.h"

namespace bufsrv::binding {

// Lets the library ask the language whether a wait should end, as on Ctrl-C, and whether the thread
// is capturing a CUDA graph. Call it while no other thread uses the library.
void SetHooks(bool (*interrupted)(), bool (*capturing)());

// For the end of a program: closes every writer and reader, or reports them lost.
absl::Status CloseEndpoints(bool lost);

// Keeps `object` alive until the frame has been released, for the sake of its stream.
void KeepUntilRelease(const Buffer& frame, std::shared_ptr<void> object);

// For the array protocols.

// Waits for the work that `stream` names. A default stream is that of `device`.
absl::Status WaitForWork(Device device, Stream stream);
// Makes later work on `stream` follow what is queued on `producer`. With no stream, it waits.
absl::Status FollowProducer(Device device, uintptr_t producer, Stream stream);
// A copy in C order, in memory of this process's own.
absl::StatusOr<Array> Clone(const Array& array, Device device);

// For making a buffer's like in another daemon.

// Like Client::Empty(), but each array lies at the given offset, so that some may be tied.
struct PlacedField {
  Field field;
  int64_t offset;
};
absl::StatusOr<Bundle> EmptyBundle(const Client& client, absl::Span<const PlacedField> fields,
                                   const AllocateOptions& options);
// Changes what the object reports, and publishes nothing.
void SetLabel(Buffer& buffer, std::string name, uint64_t version, Metadata metadata);
void SetLabel(Bundle& bundle, std::string name, uint64_t version, Metadata metadata);
// Between a device and "cpu" or its UUID, which mean the same to every process of a machine.
absl::StatusOr<std::string> PlaceOf(Device device);
absl::StatusOr<Device> DeviceAt(const std::string& place);

}  // namespace bufsrv::binding

#endif  // BUFSRV_CLIENT_CPP_BINDING_H_
