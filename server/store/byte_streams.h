// Moves an array's bytes, in C order, for clients that map nothing.
#ifndef BUFSRV_SERVER_STORE_BYTE_STREAMS_H_
#define BUFSRV_SERVER_STORE_BYTE_STREAMS_H_

#include <string>

#include "absl/functional/function_ref.h"
#include "server/store/store.h"

namespace bufsrv::server {

// Passes the view's bytes to `send` in pieces of at most 1 MiB. An empty array gives one empty
// piece. Cancelled if `send` returns false.
absl::Status ReadBytes(Store& store, const View& view, absl::FunctionRef<bool(std::string)> send);

// Fills a new buffer from its start. The view must outlive it.
class ByteWriter {
 public:
  ByteWriter(Store& store, const View& view) : store_(store), block_(*view.block) {}

  // InvalidArgument if the bytes do not fit.
  absl::Status Append(std::string& bytes);
  // InvalidArgument unless every byte has come.
  absl::Status CheckFull() const;

 private:
  absl::Status WrongSize(int64_t bytes) const;

  Store& store_;
  const Block& block_;
  int64_t written_ = 0;
};

}  // namespace bufsrv::server

#endif  // BUFSRV_SERVER_STORE_BYTE_STREAMS_H_
