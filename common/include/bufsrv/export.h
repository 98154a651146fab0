#ifndef BUFSRV_EXPORT_H_
#define BUFSRV_EXPORT_H_

// Marks a class or a function that the shared library exports. It hides everything else.
#define BUFSRV_EXPORT __attribute__((visibility("default")))

#endif  // BUFSRV_EXPORT_H_
