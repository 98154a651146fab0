// A request to a served name, or its reply.
#ifndef BUFSRV_CLIENT_CPP_CALL_MESSAGE_H_
#define BUFSRV_CLIENT_CPP_CALL_MESSAGE_H_

#include <memory>
#include <string>

#include "bufsrv/bundle.h"

namespace bufsrv::internal {

// Bytes that their copies share.
struct Text {
  static Text Of(std::string bytes) {
    auto owner = std::make_shared<const std::string>(std::move(bytes));
    return {*owner, owner};
  }

  absl::string_view bytes;
  std::shared_ptr<const void> owner;
};

struct Message {
  // As Manifest.Kind in session.proto.
  enum Kind : uint8_t { kArray, kDict, kObject, kError };

  static Message Error(std::string text) { return {kError, {}, Text::Of(std::move(text))}; }
  static Message Error(const absl::Status& status) { return Error(std::string(status.message())); }

  Kind kind;
  KeyedArrays arrays;
  Text text = {};  // a pickle, or an error's
};

}  // namespace bufsrv::internal

#endif  // BUFSRV_CLIENT_CPP_CALL_MESSAGE_H_
