// Serves "normalize" from C++, until it is killed: it scales images of uint8 to floats from 0 to 1.
// The address is $BUFSRV_ADDRESS. From Python: client.stub("normalize")(image)
#include <bufsrv/client.h>

#include <iostream>

namespace {

absl::Status Run() {
  const absl::StatusOr<bufsrv::Client> client = bufsrv::Client::Connect();
  if (!client.ok()) return client.status();

  const auto normalize = [&](const bufsrv::Arrays& batch) -> absl::StatusOr<bufsrv::Arrays> {
    const auto* const images = std::get_if<bufsrv::Array>(&batch);
    if (images == nullptr) return absl::InvalidArgumentError("send one image, not a dict");
    const auto scaled =
        client->Empty(images->shape(), bufsrv::DType::kFloat32, {.device = images->device()});
    if (!scaled.ok()) return scaled.status();
    absl::Status copied = bufsrv::Copy(*images, *scaled, {.scale = {1.0 / 255}});
    if (!copied.ok()) return copied;
    return *scaled;
  };
  return client->Serve("normalize", normalize, {.max_batch = 16});
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
