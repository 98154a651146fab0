#ifndef BUFSRV_COMMON_UTIL_WARN_H_
#define BUFSRV_COMMON_UTIL_WARN_H_

#include <string>

namespace bufsrv {

// Tells the user of something that fails no call. It prints to standard error, unless the language
// above has set a way of its own before any other call.
void Warn(const std::string& message);
void SetWarner(void (*warner)(const std::string&));

}  // namespace bufsrv

#endif  // BUFSRV_COMMON_UTIL_WARN_H_
