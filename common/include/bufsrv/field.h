#ifndef BUFSRV_FIELD_H_
#define BUFSRV_FIELD_H_

#include <string>

#include "bufsrv/layout.h"

namespace bufsrv {

// The key, shape and dtype of one array in a bundle that is to be allocated or lent.
struct Field {
  std::string key;
  Dims shape;
  DType dtype;
};

}  // namespace bufsrv

#endif  // BUFSRV_FIELD_H_
