#ifndef BUFSRV_TESTS_CPP_OPEN_STORE_H_
#define BUFSRV_TESTS_CPP_OPEN_STORE_H_

#include "server/store/store.h"

namespace bufsrv::test {

// A Store whose parts a test can reach.
class OpenStore : public server::Store {
 public:
  explicit OpenStore(Options options) : Store(std::move(options)) {}

  using Store::allocator;
  using Store::catalog;
  using Store::holds;
  using Store::tickets;
};

}  // namespace bufsrv::test

#endif  // BUFSRV_TESTS_CPP_OPEN_STORE_H_
