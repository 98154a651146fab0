// Nothing includes this. scripts/check-sources checks that clang-tidy reports the 0 below, and so
// that its filter lets the project's own files through.
#ifndef BUFSRV_TESTS_CPP_LINT_CANARY_H_
#define BUFSRV_TESTS_CPP_LINT_CANARY_H_

inline const int* LintCanary() { return 0; }

#endif  // BUFSRV_TESTS_CPP_LINT_CANARY_H_
