#ifndef BUFSRV_FIELD_H_
#define BUFSRV_FIELD_H_

#include <string>

#include "bufsrv/layout.h"

namespace bufsrv {

// One array of a bundle that is yet to be made.
struct Field {
  std::string key;
  Dims shape;
  DType dtype;
};

}  // namespace bufsrv

#endif  // BUFSRV_FIELD_H_
