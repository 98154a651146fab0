// What every C function does at its edge: it checks and converts arguments, and reports failures.
#ifndef BUFSRV_CLIENT_C_BOUNDARY_H_
#define BUFSRV_CLIENT_C_BOUNDARY_H_

#include <initializer_list>
#include <optional>
#include <vector>

#include "bufsrv.h"
#include "bufsrv/client.h"
#include "common/util/status.h"

namespace bufsrv::c {

// Sets this thread's last error, and returns the failure's code.
bufsrv_status Fail(const absl::Status& failure);

// A pointer argument that must not be NULL.
struct Required {
  template <typename T>
  Required(const char* name, T* pointer) : name(name), is_null(pointer == nullptr) {}

  const char* name;
  bool is_null;
};
absl::Status MissingArgument(const char* function, const char* name);

// Runs `body`, which returns an absl::Status, unless a required argument is NULL. No exception may
// reach a C caller, so one ends the process.
template <typename Body>
// NOLINTNEXTLINE(bugprone-exception-escape)
bufsrv_status Run(const char* function, std::initializer_list<Required> required,
                  Body body) noexcept {
  for (const Required& each : required) {
    if (each.is_null) return Fail(MissingArgument(function, each.name));
  }
  const absl::Status status = body();
  return status.ok() ? BUFSRV_OK : Fail(status);
}

// Zeroes a result, so that it is defined after a failure, and returns it.
template <typename T>
T* Cleared(T* result) {
  if (result != nullptr) *result = T();  // NOLINT(bugprone-invalid-enum-default-initialization)
  return result;
}

template <typename Options>
const Options& OrDefault(const Options* options) {
  static constexpr Options kDefault = {};
  return options != nullptr ? *options : kDefault;
}

// Returns the choice that one of the header's constants stands for.
template <typename T>
absl::StatusOr<T> Choose(const char* option, int constant, std::initializer_list<T> choices) {
  if (constant < 0 || constant >= std::ssize(choices)) {
    return Invalid("the option `", option, "` is ", constant, ", which is none of its constants");
  }
  return choices.begin()[constant];
}

inline Stream ToStream(void* stream) {
  return stream != nullptr ? Stream(reinterpret_cast<uintptr_t>(stream)) : std::nullopt;
}

absl::StatusOr<absl::Duration> ToDuration(double seconds);
// NULL gives nullopt.
absl::StatusOr<std::optional<Device>> ToDevice(const char* name);
absl::Status ReadMetadata(const char* const* list, Metadata& metadata);
absl::Status ReadNumbers(bufsrv_numbers numbers, std::vector<double>& list);

absl::StatusOr<Field> ToField(const bufsrv_field& field);
absl::StatusOr<std::vector<Field>> ToKeyedFields(absl::Span<const bufsrv_field> fields);

// Returns `make(shape, dtype)` for one field with no key, which stands for a single array.
// Otherwise returns `make(keyed_fields)`.
template <typename Make>
absl::Status WithFields(absl::Span<const bufsrv_field> fields, Make make) {
  if (fields.size() == 1 && fields.front().key == nullptr) {
    ASSIGN_OR_RETURN(const Field field, ToField(fields.front()));
    return make(field.shape, field.dtype);
  }
  ASSIGN_OR_RETURN(const std::vector<Field> keyed, ToKeyedFields(fields));
  return make(keyed);
}

}  // namespace bufsrv::c

#endif  // BUFSRV_CLIENT_C_BOUNDARY_H_
