// The part of a packed object's pickle that leads to its arrays, for _paths.py. That part is small
// even if the object has millions of other entries.
#include "client/python/src/boundary.h"
#include "client/python/src/pickle_graph.h"

namespace bufsrv::python {
namespace {

using Kind = PickleGraph::Kind;
using Role = PickleGraph::Role;
using Value = PickleGraph::Value;

class Outliner {
 public:
  explicit Outliner(const PickleGraph& graph) : graph_(graph) {
    std::vector<Value> arrays;
    for (Value node = 0; node < graph.size(); ++node) {
      if (Calls(node, "array_at") || Calls(node, "fixed_array")) arrays.push_back(node);
    }
    reaches_ = graph.Reaching(std::move(arrays));
  }

  // Returns (root, edges, arrays), which _paths.py describes.
  nb::tuple Outline() const {
    const nb::dict edges;
    const nb::dict arrays;
    for (Value node = 0; node < graph_.size(); ++node) {
      if (!reaches_[node]) continue;
      edges[nb::int_(node)] = EdgesOf(node);
      if (Calls(node, "fixed_array")) {
        arrays[nb::int_(node)] = nb::make_tuple(-1, Show(node));
      } else if (Calls(node, "array_at")) {
        nb::list arguments;
        for (const Value each : graph_.FirstRun(graph_.FirstRun(node)[1])) {
          arguments.append(Show(each));
        }
        arrays[nb::int_(node)] = nb::tuple(arguments);
      }
    }
    return nb::make_tuple(graph_.root(), edges, arrays);
  }

 private:
  // Whether the node is a call of that function of bufsrv._pickling.
  bool Calls(Value node, absl::string_view function) const {
    if (graph_.kind(node) != Kind::kCall) return false;
    const Value callee = graph_.FirstRun(node)[0];
    if (callee < 0 || graph_.kind(callee) != Kind::kName) return false;
    const auto name = graph_.FirstRun(callee);
    return graph_.TextOf(name[1]) == function && graph_.TextOf(name[0]) == "bufsrv._pickling";
  }

  bool Reaches(Value value) const { return value >= 0 && reaches_[value]; }

  nb::object Show(Value value) const {
    // An array's index depends on the order in which the object was pickled.
    const std::string text =
        graph_.Show(value, [&](Value node) { return Calls(node, "array_at"); });
    return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
  }

  nb::list EdgesOf(Value node) const {
    nb::list edges;
    const auto add = [&](const char* role, auto label, Value target) {
      if (Reaches(target)) edges.append(nb::make_tuple(role, label, target));
    };
    // A tuple of arguments, or of a __dict__ and slots, is no step of its own.
    const auto add_arguments = [&](int64_t first, Value value) {
      if (value < 0 || graph_.kind(value) != Kind::kTuple) return add("argument", first, value);
      for (const Value each : graph_.FirstRun(value)) add("argument", first++, each);
    };
    int64_t items = 0;
    int64_t arguments = 0;
    graph_.ForEachRun(node, [&](Role role, absl::Span<const Value> values) {
      switch (role) {
        case Role::kItems:
          for (const Value each : values) add("item", items++, each);
          break;
        case Role::kMembers:
          for (const Value each : values) add("member", 0, each);
          break;
        case Role::kCall:
          add("argument", -1, values[0]);
          add_arguments(0, values[1]);
          if (values.size() > 2) add("argument", -2, values[2]);
          arguments = std::ssize(graph_.FirstRun(values[1]));
          break;
        case Role::kState:
          add_arguments(arguments, values[0]);
          break;
        case Role::kPairs:
          for (size_t at = 0; at < values.size(); at += 2) {
            if (Reaches(values[at])) {
              add("member", 0, values[at]);
              add("keyed", values[at], values[at + 1]);
            } else if (Reaches(values[at + 1])) {
              add("value", Show(values[at]), values[at + 1]);
            }
          }
          break;
      }
    });
    return edges;
  }

  const PickleGraph& graph_;
  std::vector<bool> reaches_;  // by node: whether it leads to an array
};

}  // namespace

void BindOutline(nb::module_& module) {
  module.def("outline", [](const nb::bytes& pickle) {
    return nb::typed<nb::tuple, nb::any, nb::ellipsis>(
        Outliner(Unwrap(PickleGraph::Read({pickle.c_str(), pickle.size()}))).Outline());
  });
}

}  // namespace bufsrv::python
