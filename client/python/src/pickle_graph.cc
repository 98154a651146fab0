#include "client/python/src/pickle_graph.h"

#include <algorithm>
#include <array>
#include <bit>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/util/status.h"

namespace bufsrv::python {
namespace {

using Value = PickleGraph::Value;

// The opcodes, as Python's pickletools names them.
// clang-format off
enum Opcode : uint8_t {
  kMark = '(', kStop = '.', kPop = '0', kPopMark = '1', kNone = 'N', kBinInt = 'J', kBinInt1 = 'K',
  kBinInt2 = 'M', kBinFloat = 'G', kBinUnicode = 'X', kBinBytes = 'B', kShortBinBytes = 'C',
  kReduce = 'R', kBuild = 'b', kAppend = 'a', kAppends = 'e', kSetItem = 's', kSetItems = 'u',
  kBinGet = 'h', kLongBinGet = 'j', kTuple = 't', kEmptyTuple = ')', kEmptyList = ']',
  kEmptyDict = '}', kProto = 0x80, kNewObj = 0x81, kExt1 = 0x82, kExt2 = 0x83, kExt4 = 0x84,
  kTuple1 = 0x85, kTuple2 = 0x86, kTuple3 = 0x87, kNewTrue = 0x88, kNewFalse = 0x89, kLong1 = 0x8a,
  kLong4 = 0x8b, kShortBinUnicode = 0x8c, kBinUnicode8 = 0x8d, kBinBytes8 = 0x8e, kEmptySet = 0x8f,
  kAddItems = 0x90, kFrozenSet = 0x91, kNewObjEx = 0x92, kStackGlobal = 0x93, kMemoize = 0x94,
  kFrame = 0x95, kByteArray8 = 0x96,
};
// clang-format on

// What follows an opcode: a number of `width` bytes, and if that `is_length`, as many bytes more.
struct Format {
  uint8_t width = 0;
  bool is_length = false;
  bool is_atom = false;
};

constexpr std::array<Format, 256> kFormats = [] {
  std::array<Format, 256> formats;
  const auto set = [&](std::initializer_list<Opcode> opcodes, Format format) {
    for (const Opcode opcode : opcodes) formats[opcode] = format;
  };
  set({kNone, kNewTrue, kNewFalse}, {0, false, true});
  set({kBinInt1, kExt1}, {1, false, true});
  set({kBinInt2, kExt2}, {2, false, true});
  set({kBinInt, kExt4}, {4, false, true});
  set({kBinFloat}, {8, false, true});
  set({kShortBinUnicode, kShortBinBytes, kLong1}, {1, true, true});
  set({kBinUnicode, kBinBytes, kLong4}, {4, true, true});
  set({kBinUnicode8, kBinBytes8, kByteArray8}, {8, true, true});
  set({kProto, kBinGet}, {1});
  set({kLongBinGet}, {4});
  set({kFrame}, {8});
  return formats;
}();

struct Instruction {
  uint8_t opcode;
  uint64_t number;
  absl::string_view bytes;
  size_t end;  // past the pickle's if the instruction is cut short
};

// `at` is within the pickle.
inline Instruction Decode(absl::string_view pickle, size_t at) {
  const auto opcode = static_cast<uint8_t>(pickle[at]);
  const Format format = kFormats[opcode];
  Instruction read = {opcode, 0, {}, at + 1 + format.width};
  if (read.end > pickle.size()) return read;
  for (size_t index = read.end - 1; index > at; --index) {
    read.number = read.number << 8 | static_cast<uint8_t>(pickle[index]);
  }
  if (format.is_length) {
    read.bytes = pickle.substr(read.end, read.number);
    read.end += std::min<uint64_t>(read.number, pickle.size());
  }
  return read;
}

bool IsText(uint8_t opcode) {
  return opcode == kShortBinUnicode || opcode == kBinUnicode || opcode == kBinUnicode8;
}

std::string ShowAtom(const Instruction& atom) {
  if (IsText(atom.opcode)) return absl::StrCat("'", atom.bytes, "'");
  switch (atom.opcode) {
    case kNone:
      return "None";
    case kNewTrue:
      return "True";
    case kNewFalse:
      return "False";
    case kBinFloat:
      return absl::StrFormat("%#.17g", std::bit_cast<double>(__builtin_bswap64(atom.number)));
    case kLong1:
    case kLong4:
      return "0x" + absl::BytesToHexString(std::string(atom.bytes.rbegin(), atom.bytes.rend()));
    default:
      if (!kFormats[atom.opcode].is_length) return absl::StrCat(static_cast<int32_t>(atom.number));
      return "x" + absl::BytesToHexString(atom.bytes);
  }
}

}  // namespace

// Python's unpickler, with nodes in place of objects.
class PickleGraph::Reader {
 public:
  explicit Reader(PickleGraph& graph) : graph_(graph) {}

  bool ReadAll() {
    const absl::string_view pickle = graph_.pickle_;
    for (size_t at = 0; at < pickle.size();) {
      const char opcode = pickle[at];
      const Format format = kFormats[static_cast<uint8_t>(opcode)];
      if (format.is_atom) {  // If it is cut short, the loop ends.
        // In a run of one kind of number, no step has to wait for the last one's format.
        do {
          stack_.push_back(~static_cast<Value>(at));
          at = format.is_length ? Decode(pickle, at).end : at + 1 + format.width;
        } while (at < pickle.size() && pickle[at] == opcode);
        continue;
      }
      const Instruction next = Decode(pickle, at);
      if (next.end > pickle.size()) return false;
      if (next.opcode == kStop) {
        if (!stack_.empty()) graph_.root_ = stack_.back();
        return !stack_.empty();
      }
      if (!Execute(next)) return false;
      at = next.end;
    }
    return false;
  }

 private:
  bool Execute(const Instruction& next) {
    switch (next.opcode) {
      case kProto:
      case kFrame:
        return true;
      case kMark:
        marks_.push_back(stack_.size());
        return true;
      case kMemoize:
        if (!stack_.empty()) memo_.push_back(stack_.back());
        return !stack_.empty();
      case kBinGet:
      case kLongBinGet:
        if (next.number < memo_.size()) stack_.push_back(memo_[next.number]);
        return next.number < memo_.size();
      case kPop:
        return Pop();
      case kPopMark:
        return Drop(CountToMark());
      case kEmptyTuple:
        return Make(Kind::kTuple, Role::kItems, 0);
      case kTuple1:
      case kTuple2:
      case kTuple3:
        return Make(Kind::kTuple, Role::kItems, next.opcode - kTuple1 + 1);
      case kTuple:
        return Make(Kind::kTuple, Role::kItems, CountToMark());
      case kEmptyList:
        return Make(Kind::kList, Role::kItems, 0);
      case kEmptyDict:
        return Make(Kind::kDict, Role::kPairs, 0);
      case kEmptySet:
        return Make(Kind::kSet, Role::kMembers, 0);
      case kFrozenSet:
        return Make(Kind::kSet, Role::kMembers, CountToMark());
      case kStackGlobal:
        return Make(Kind::kName, Role::kItems, 2);
      case kReduce:
      case kNewObj:
        return Make(Kind::kCall, Role::kCall, 2);
      case kNewObjEx:
        return Make(Kind::kCall, Role::kCall, 3);
      case kBuild:
        return Extend(Role::kState, 1);
      case kAppend:
        return Extend(Role::kItems, 1);
      case kAppends:
        return Extend(Role::kItems, CountToMark());
      case kSetItem:
        return Extend(Role::kPairs, 2);
      case kSetItems:
        return Extend(Role::kPairs, CountToMark());
      case kAddItems:
        return Extend(Role::kMembers, CountToMark());
      default:
        return false;
    }
  }

  // Removes the last mark. The result is more than the stack has if there is none.
  size_t CountToMark() {
    if (marks_.empty()) return SIZE_MAX;
    const size_t mark = marks_.back();
    marks_.pop_back();
    return stack_.size() - mark;
  }

  bool Drop(size_t count) {
    if (count > stack_.size()) return false;
    stack_.resize(stack_.size() - count);
    return true;
  }

  // A reduction with a state setter ends with the call setter(object, state), whose result is
  // dropped. That is taken as setting the object's state.
  bool Pop() {
    if (stack_.size() > 1 && stack_.back() >= 0 && graph_.kind(stack_.back()) == Kind::kCall) {
      const auto arguments = graph_.FirstRun(graph_.FirstRun(stack_.back())[1]);
      if (arguments.size() == 2 && arguments[0] == stack_[stack_.size() - 2]) {
        stack_.back() = arguments[1];
        return Extend(Role::kState, 1);
      }
    }
    return Drop(1);
  }

  // Replaces the top `count` values by a new node that has them.
  bool Make(Kind kind, Role role, size_t count) {
    if (count > stack_.size()) return false;
    const Value node = graph_.size();
    graph_.nodes_.push_back({kind});
    if (count > 0) MoveTo(node, role, count);
    stack_.push_back(node);
    return true;
  }

  // Moves the top `count` values to the node below them.
  bool Extend(Role role, size_t count) {
    if (count >= stack_.size() || (role == Role::kPairs && count % 2 != 0)) return false;
    const Value node = stack_[stack_.size() - count - 1];
    if (node >= 0) MoveTo(node, role, count);
    return node >= 0;
  }

  void MoveTo(Value node, Role role, size_t count) {
    const int64_t run = std::ssize(graph_.runs_);
    graph_.runs_.push_back({role, graph_.values_.size(), count});
    Node& owner = graph_.nodes_[node];
    (owner.last_run < 0 ? owner.first_run : graph_.runs_[owner.last_run].next) = run;
    owner.last_run = run;
    const absl::Span<const Value> moved = absl::MakeSpan(stack_).last(count);
    graph_.values_.insert(graph_.values_.end(), moved.begin(), moved.end());
    for (const Value value : moved) {
      if (value < 0) continue;
      int64_t& last = graph_.nodes_[value].last_reference;
      graph_.references_.push_back({node, last});
      last = std::ssize(graph_.references_) - 1;
    }
    Drop(count);
  }

  PickleGraph& graph_;
  std::vector<Value> stack_;
  std::vector<size_t> marks_;
  std::vector<Value> memo_;
};

class PickleGraph::Printer {
 public:
  Printer(const PickleGraph& graph, absl::FunctionRef<bool(Value)> is_left_out)
      : graph_(graph), is_left_out_(is_left_out) {}

  // NOLINTNEXTLINE(misc-no-recursion): to kDeepest
  std::string Show(Value value, int depth) {
    if (value < 0) return ShowAtom(Decode(graph_.pickle_, ~value));
    const Kind kind = graph_.kind(value);
    if (kind == Kind::kName) return std::string(graph_.TextOf(graph_.FirstRun(value)[1]));
    if (depth > kDeepest || is_left_out_(value)) return "...";
    // A node that comes again is shown by its number, which ends cycles.
    const auto [known, is_new] = numbers_.try_emplace(value, numbers_.size());
    if (!is_new) return absl::StrCat("@", known->second);
    std::vector<std::string> parts;
    for (int64_t at = graph_.nodes_[value].first_run; at >= 0; at = graph_.runs_[at].next) {
      const Run& run = graph_.runs_[at];
      for (size_t index = 0; index < run.count; ++index) {
        parts.push_back(Show(graph_.values_[run.begin + index], depth + 1));
      }
    }
    if (kind == Kind::kSet) std::ranges::sort(parts);
    if (kind == Kind::kCall) return absl::StrJoin(parts, "");
    const absl::string_view brackets = kind == Kind::kTuple  ? "()"
                                       : kind == Kind::kList ? "[]"
                                                             : "{}";
    return absl::StrCat(brackets.substr(0, 1), absl::StrJoin(parts, ", "), brackets.substr(1));
  }

 private:
  static constexpr int kDeepest = 100;

  const PickleGraph& graph_;
  const absl::FunctionRef<bool(Value)> is_left_out_;
  absl::flat_hash_map<Value, size_t> numbers_;
};

absl::StatusOr<PickleGraph> PickleGraph::Read(absl::string_view pickle) {
  PickleGraph graph;
  graph.pickle_ = pickle;
  // Growing would copy it several times. The pages that stay unused cost nothing.
  graph.values_.reserve(std::min<size_t>(pickle.size() / 2, 1 << 21));
  if (!Reader(graph).ReadAll()) return Invalid("the object's pickle is malformed");
  return graph;
}

void PickleGraph::ForEachRun(Value node,
                             absl::FunctionRef<void(Role, absl::Span<const Value>)> visit) const {
  for (int64_t at = nodes_[node].first_run; at >= 0; at = runs_[at].next) {
    visit(runs_[at].role, absl::MakeSpan(values_).subspan(runs_[at].begin, runs_[at].count));
  }
}

absl::Span<const Value> PickleGraph::FirstRun(Value value) const {
  if (value < 0 || nodes_[value].first_run < 0) return {};
  const Run& run = runs_[nodes_[value].first_run];
  return absl::MakeSpan(values_).subspan(run.begin, run.count);
}

absl::string_view PickleGraph::TextOf(Value value) const {
  if (value >= 0) return {};
  const Instruction atom = Decode(pickle_, ~value);
  return IsText(atom.opcode) ? atom.bytes : absl::string_view();
}

std::vector<bool> PickleGraph::Reaching(std::vector<Value> targets) const {
  std::vector<bool> reaches(nodes_.size());
  while (!targets.empty()) {
    const Value node = targets.back();
    targets.pop_back();
    if (reaches[node]) continue;
    reaches[node] = true;
    for (int64_t at = nodes_[node].last_reference; at >= 0; at = references_[at].previous) {
      targets.push_back(references_[at].from);
    }
  }
  return reaches;
}

std::string PickleGraph::Show(Value value, absl::FunctionRef<bool(Value)> is_left_out) const {
  return Printer(*this, is_left_out).Show(value, 0);
}

}  // namespace bufsrv::python
