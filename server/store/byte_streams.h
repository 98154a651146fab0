// Moves an array's bytes, in C order, for clients that map nothing.
#ifndef BUFSRV_SERVER_STORE_BYTE_STREAMS_H_
#define BUFSRV_SERVER_STORE_BYTE_STREAMS_H_

#include <string>

#include "absl/functional/function_ref.h"
#include "server/store/store.h"

namespace bufsrv::server {

// Calls `send` at least once, with at most 1 MiB, for as long as it returns true.
absl::Status ReadBytes(Store& store, const View& view, absl::FunctionRef<bool(std::string)> send);

// Fills a new buffer from its start.
class ByteWriter {
 public:
  ByteWriter(Store& store, const View& view) : store_(store), block_(*view.block) {}

  absl::Status Append(std::string& bytes);
  absl::Status CheckFull() const;

 private:
  absl::Status WrongSize(int64_t bytes) const;

  Store& store_;
  const Block& block_;
  int64_t written_ = 0;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_STORE_BYTE_STREAMS_H_
