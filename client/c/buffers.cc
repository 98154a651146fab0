// Buffers, their names, and followers.
#include "client/c/boundary.h"
#include "client/c/handles.h"

namespace bufsrv::c {
namespace {

// `Options` is AllocateOptions or PutOptions.
template <typename Options>
absl::StatusOr<Options> ToBufferOptions(const bufsrv_buffer_options& given) {
  ASSIGN_OR_RETURN(const std::optional<Device> device, ToDevice(given.device));
  ASSIGN_OR_RETURN(const absl::Duration timeout, ToDuration(given.timeout));
  return Options{.device = device,
                 .timeout = timeout,
                 .durable = given.durable,
                 .readonly = given.readonly,
                 .evictable = given.evictable};
}

// Calls `action` with the handle's Buffer or Bundle, which have the same methods.
template <typename Action>
absl::Status WithStored(bufsrv_array& handle, Action action) {
  if (auto* const buffer = handle.As<Buffer>()) return action(*buffer);
  if (auto* const bundle = handle.As<Bundle>()) return action(*bundle);
  return Invalid("this is a frame, a loan or the caller's own memory; copy it with bufsrv_put");
}

}  // namespace
}  // namespace bufsrv::c

using namespace bufsrv;
using namespace bufsrv::c;

bufsrv_status bufsrv_empty(const bufsrv_client* client, const bufsrv_field* fields, size_t count,
                           const bufsrv_buffer_options* options, bufsrv_array** buffer) {
  return Run(__func__, {{"client", client}, {"fields", fields}, {"buffer", Cleared(buffer)}}, [&] {
    ASSIGN_OR_RETURN(const auto how, ToBufferOptions<AllocateOptions>(OrDefault(options)));
    return WithFields({fields, count}, [&](const auto&... wanted) {
      return Give(client->client.Empty(wanted..., how), buffer);
    });
  });
}

bufsrv_status bufsrv_publish(bufsrv_array* buffer, const char* name, const char* const* metadata,
                             void* stream) {
  return Run(__func__, {{"buffer", buffer}, {"name", name}}, [&] {
    Metadata labels;
    RETURN_IF_ERROR(ReadMetadata(metadata, labels));
    return WithStored(*buffer, [&](auto& stored) {
      return stored.Publish(name, labels, ToStream(stream)).status();
    });
  });
}

bufsrv_status bufsrv_put(const bufsrv_client* client, const bufsrv_array* array, const char* name,
                         const bufsrv_put_options* options, bufsrv_array** buffer) {
  Cleared(buffer);
  return Run(__func__, {{"client", client}, {"array", array}}, [&] {
    if (name == nullptr && buffer == nullptr) return Invalid("put: `name` and `buffer` are NULL");
    const bufsrv_put_options& given = OrDefault(options);
    ASSIGN_OR_RETURN(auto how, ToBufferOptions<PutOptions>(given.buffer));
    if (name != nullptr) how.name = name;
    if (given.dtype != nullptr) {
      ASSIGN_OR_RETURN(how.dtype, ParseDType(given.dtype));
    }
    RETURN_IF_ERROR(ReadMetadata(given.metadata, how.metadata));
    how.stream = ToStream(given.stream);
    return array->Visit([&](const auto& source) {
      auto made = client->client.Put(source, how);
      return buffer != nullptr ? Give(std::move(made), buffer) : made.status();
    });
  });
}

bufsrv_status bufsrv_get(const bufsrv_client* client, const char* name, uint64_t newer_than,
                         double timeout, bufsrv_array** buffer) {
  return Run(__func__, {{"client", client}, {"name", name}, {"buffer", Cleared(buffer)}}, [&] {
    ASSIGN_OR_RETURN(const absl::Duration wait, ToDuration(timeout));
    return Give(client->client.GetEither(name, {wait, newer_than}), buffer);
  });
}

bufsrv_status bufsrv_delete(const bufsrv_client* client, const char* name) {
  return Run(__func__, {{"client", client}, {"name", name}},
             [&] { return client->client.Delete(name); });
}

bufsrv_status bufsrv_follow(const bufsrv_client* client, const char* name, double timeout,
                            bufsrv_array** follower) {
  return Run(__func__, {{"client", client}, {"name", name}, {"follower", Cleared(follower)}}, [&] {
    ASSIGN_OR_RETURN(const absl::Duration wait, ToDuration(timeout));
    return Give(client->client.Follow(name, wait), follower);
  });
}

bufsrv_status bufsrv_refresh(bufsrv_array* follower, double timeout, bool* changed) {
  Cleared(changed);
  return Run(__func__, {{"follower", follower}}, [&] {
    ASSIGN_OR_RETURN(const absl::Duration wait, ToDuration(timeout));
    return WithStored(*follower, [&](auto& stored) {
      ASSIGN_OR_RETURN(const bool has_changed, stored.Refresh(wait));
      if (changed != nullptr) *changed = has_changed;
      return absl::OkStatus();
    });
  });
}

bufsrv_status bufsrv_sleep(bufsrv_array* follower) {
  return Run(__func__, {{"follower", follower}},
             [&] { return WithStored(*follower, [](auto& stored) { return stored.Sleep(); }); });
}

bufsrv_status bufsrv_wake(bufsrv_array* follower, double timeout) {
  return Run(__func__, {{"follower", follower}}, [&] {
    ASSIGN_OR_RETURN(const absl::Duration wait, ToDuration(timeout));
    return WithStored(*follower, [&](auto& stored) { return stored.Wake(wait); });
  });
}
