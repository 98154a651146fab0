// What lies behind the C interface's opaque handles.
#ifndef BUFSRV_CLIENT_C_HANDLES_H_
#define BUFSRV_CLIENT_C_HANDLES_H_

#include <mutex>
#include <optional>
#include <utility>
#include <variant>

#include "bufsrv.h"
#include "bufsrv/client.h"
#include "client/cpp/binding_dlpack.h"
#include "common/util/status.h"

struct bufsrv_client {
  bufsrv::Client client;
};

struct bufsrv_writer {
  bufsrv::Writer writer;
};

struct bufsrv_reader {
  bufsrv::Reader reader;
};

struct bufsrv_stub {
  bufsrv::Stub stub;
};

struct bufsrv_array {
 public:
  // The alternatives are the library's types for one array, for keyed arrays, and for either.
  using Held = std::variant<bufsrv::Array, bufsrv::Buffer, bufsrv::KeyedArrays, bufsrv::Bundle,
                            bufsrv::Frame, bufsrv::Loan>;

  template <typename T>
  bufsrv_array(std::in_place_type_t<T> type, T& value) : held_(type, std::move(value)) {
    Classify();
  }
  bufsrv_array(const bufsrv_array&) = delete;
  bufsrv_array& operator=(const bufsrv_array&) = delete;

  // Each returns null if the handle has another type.
  template <typename T>
  T* As() {
    return std::get_if<T>(&held_);
  }
  template <typename T>
  const T* As() const {
    return std::get_if<T>(&held_);
  }

  // The array, or null for a bundle.
  const bufsrv::Array* single() const { return single_; }
  // The daemon's memory, which for a bundle is its bytes. Null for the caller's own.
  const bufsrv::Buffer* buffer() const;
  // The keyed arrays in the daemon's memory, if that is what the handle has.
  std::optional<bufsrv::Bundle> bundle() const;
  // For a single array. The result points into the handle.
  DLTensor Describe() const;

  // Returns the array, or InvalidArgument that names the `argument` if it is a bundle.
  absl::StatusOr<const bufsrv::Array*> Single(const char* argument) const;
  // Returns views of a bundle's arrays.
  absl::StatusOr<bufsrv::KeyedArrays> Keyed() const;
  absl::StatusOr<bufsrv::Arrays> Either() const;
  // Returns what `use` gives for the Array, or for a bundle's KeyedArrays. Unlike Either(), it does
  // not copy a single Array.
  template <typename Use>
  absl::Status Visit(Use use) const {
    if (single_ != nullptr) return use(*single_);
    ASSIGN_OR_RETURN(const bufsrv::KeyedArrays keyed, Keyed());
    return use(keyed);
  }

 private:
  void Classify();

  Held held_;
  const bufsrv::Array* single_ = nullptr;  // points into held_
  mutable std::once_flag described_;
  mutable std::optional<bufsrv::binding::TensorDims> dims_;
};

namespace bufsrv::c {

// Both move from their argument.
template <typename T>
bufsrv_array* NewHandle(T& value) {
  return new bufsrv_array(std::in_place_type<T>, value);
}

template <typename... Ts>
bufsrv_array* NewHandle(std::variant<Ts...>& either) {
  return std::visit([](auto& value) { return NewHandle(value); }, either);
}

// Sets `handle` to a new handle of the result, if there is one.
template <typename T>
absl::Status Give(absl::StatusOr<T> result, bufsrv_array** handle) {
  if (!result.ok()) return result.status();
  *handle = NewHandle(*result);
  return absl::OkStatus();
}

}  // namespace bufsrv::c

#endif  // BUFSRV_CLIENT_C_HANDLES_H_
