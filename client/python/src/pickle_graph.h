// The objects of a pickle and their references to each other, read without running any of its code.
#ifndef BUFSRV_CLIENT_PYTHON_SRC_PICKLE_GRAPH_H_
#define BUFSRV_CLIENT_PYTHON_SRC_PICKLE_GRAPH_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace bufsrv::python {

// It reads what Python's pickler writes with protocol 5, and is safe on any bytes.
class PickleGraph {
 public:
  // A node's index; or if negative, an atom: a number, a string, bytes, a bool or None. An atom is
  // the complement of its opcode's position.
  using Value = int64_t;

  enum class Kind : uint8_t { kTuple, kList, kDict, kSet, kName, kCall };
  // What a run of values is to its node.
  enum class Role : uint8_t {
    kItems,    // in order; of a name, the module and the name
    kPairs,    // key, value, key, value
    kMembers,  // in no order
    kCall,     // the function or class, a tuple of arguments, and perhaps a dict of keywords
    kState,
  };

  // The graph refers to `pickle`. InvalidArgument if that is malformed.
  static absl::StatusOr<PickleGraph> Read(absl::string_view pickle);

  Value root() const { return root_; }
  Value size() const { return std::ssize(nodes_); }
  Kind kind(Value node) const { return nodes_[node].kind; }
  // Visits the node's runs of values, in the pickle's order.
  void ForEachRun(Value node, absl::FunctionRef<void(Role, absl::Span<const Value>)> visit) const;
  // The first run; empty for an atom, or a node that has none.
  absl::Span<const Value> FirstRun(Value value) const;
  // The text of a string, and empty for anything else.
  absl::string_view TextOf(Value value) const;
  // For each node, whether it is one of `targets` or refers to one, however indirectly.
  std::vector<bool> Reaching(std::vector<Value> targets) const;

  // Returns text, much like a repr, that is the same for equal values in any pickle. A node for
  // which `is_left_out` is true is shown as "...".
  std::string Show(Value value, absl::FunctionRef<bool(Value)> is_left_out) const;

 private:
  class Reader;
  class Printer;

  // The runs of a node are a list, and so are the references to it. -1 ends each.
  struct Node {
    Kind kind;
    int64_t first_run = -1;
    int64_t last_run = -1;
    int64_t last_reference = -1;
  };
  struct Run {
    Role role;
    size_t begin;  // in `values_`
    size_t count;
    int64_t next = -1;
  };
  struct Reference {
    Value from;
    int64_t previous;
  };

  absl::string_view pickle_;
  Value root_ = -1;
  std::vector<Node> nodes_;
  std::vector<Run> runs_;
  std::vector<Value> values_;
  std::vector<Reference> references_;
};

}  // namespace bufsrv::python

#endif  // BUFSRV_CLIENT_PYTHON_SRC_PICKLE_GRAPH_H_
