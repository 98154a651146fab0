#include "client/cpp/buffer/put.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "client/cpp/buffer/fill.h"
#include "client/cpp/buffer/pickle_trust.h"
#include "client/cpp/buffer/pinning.h"
#include "client/cpp/buffer/sharing.h"
#include "common/core/cast_rules.h"

namespace bufsrv::internal {
namespace {

// `what` names the array or the bundle, for a failure.
absl::StatusOr<Buffer> Request(Session& session, absl::Span<const int64_t> shape, DType dtype,
                               const AllocateOptions& options, bool zero,
                               const Interruption& interruption,
                               absl::FunctionRef<std::string()> what) {
  v1::AllocateRequest request;
  ASSIGN_OR_RETURN(*request.mutable_device(), DeviceToWire(options.device));
  RETURN_IF_ERROR(CheckTimeout(options.timeout));
  request.set_timeout_seconds(absl::ToDoubleSeconds(options.timeout));
  request.set_zero(zero);
  RETURN_IF_ERROR(SetTraits(options, request));
  request.set_dtype(DTypeName(dtype));
  request.mutable_shape()->Assign(shape.begin(), shape.end());
  absl::StatusOr<Buffer> buffer =
      RequestBuffer(session, "Allocate", request, *request.mutable_holder(),
                    interruption.ForSlowWork(), Mapping::kAsMaker);
  if (buffer.ok()) return buffer;
  return Annotate(absl::StrCat(what(), " on ", LocalDeviceName(request.device())), buffer.status());
}

// Allocates a bundle's bytes. To the daemon it is a plain buffer until SendTable().
absl::StatusOr<Bundle> RequestBundle(Session& session, absl::StatusOr<BundleTable> table,
                                     const AllocateOptions& options, bool zero,
                                     const Interruption& interruption) {
  if (table.ok() && options.readonly) table = table->LaidOutByKey();  // for its followers
  RETURN_IF_ERROR(table.status());
  const auto what = [&] {
    return absl::StrCat("a bundle of ", table->entries().size(), " arrays");
  };
  ASSIGN_OR_RETURN(Buffer bytes, Request(session, {table->bytes()}, DType::kUint8, options, zero,
                                         interruption, what));
  return MakeBundle(std::move(bytes), std::make_shared<const BundleTable>(*std::move(table)));
}

absl::Status SendTable(Session& session, const Bundle& bundle, const Interruption& interruption) {
  std::vector<v1::MakeBundleRequest> pages(CountPages(TableOf(bundle)));
  std::vector<const google::protobuf::MessageLite*> requests;
  for (v1::MakeBundleRequest& page : pages) {
    page.set_buffer_id(Hold::Of(bundle.bytes()).buffer_id);
    ToWire(TableOf(bundle), requests.size(), *page.mutable_contents());
    requests.push_back(&page);
  }
  ASSIGN_OR_RETURN(const auto call,
                   PendingCall::Start(session.shared_connection(), "MakeBundle", requests));
  return call->Finish(interruption.ForSlowWork()).status();
}

absl::Status CheckLabel(const PutOptions& options) {
  if (options.name) RETURN_IF_ERROR(CheckName(*options.name));
  return CheckMetadata(options.metadata);
}

AllocateOptions Placement(const PutOptions& options, Device source) {
  return {!options.device && source.is_gpu() ? source : options.device, options.timeout,
          options.durable, options.readonly, options.evictable};
}

absl::Status PublishOrLabel(Buffer& buffer, Part part, const PutOptions& options,
                            const Interruption& interruption) {
  if (options.name) {
    return PublishFinished(buffer, part, *options.name, options.metadata, interruption).status();
  }
  SetLabel(buffer, "", 0, options.metadata);
  return Seal(buffer);
}

// For each array, the first whose copy has the same bytes. A copy is in C order, with the dtype of
// the array's field. A packed object has none, since its pickle says which arrays share memory.
std::vector<size_t> FindTies(const KeyedArrays& arrays, absl::Span<const Field> fields) {
  std::vector<size_t> ties;
  ties.reserve(arrays.size());
  if (std::ranges::any_of(arrays, [](const auto& entry) { return entry.first == kPickleKey; })) {
    while (ties.size() < arrays.size()) ties.push_back(ties.size());
    return ties;
  }
  using Identity = std::tuple<int, const std::byte*, DType, DType, Dims, Dims>;
  absl::flat_hash_map<Identity, size_t> firsts;
  firsts.reserve(arrays.size());
  for (const auto& [key, array] : arrays) {
    const auto [base, layout, device] = AsOperand(array);
    const bool flat = layout.IsContiguous();
    const Identity identity = {device.index(),
                               layout.elements() > 0 ? base + layout.offset() : nullptr,
                               layout.dtype(),
                               fields[ties.size()].dtype,
                               flat ? Dims{layout.elements()} : layout.shape(),
                               flat ? Dims() : layout.strides()};
    ties.push_back(firsts.emplace(identity, ties.size()).first->second);
  }
  return ties;
}

}  // namespace

absl::StatusOr<Buffer> Allocate(Session& session, absl::Span<const int64_t> shape, DType dtype,
                                const AllocateOptions& options, bool zero,
                                const Interruption& interruption) {
  RETURN_IF_ERROR(Layout::Contiguous(dtype, shape).status());
  return Request(session, shape, dtype, options, zero, interruption,
                 [&] { return absl::StrCat(DTypeName(dtype), FormatDims(shape)); });
}

absl::StatusOr<Bundle> Allocate(Session& session, absl::StatusOr<BundleTable> table,
                                const AllocateOptions& options, bool zero,
                                const Interruption& interruption) {
  ASSIGN_OR_RETURN(Bundle bundle,
                   RequestBundle(session, std::move(table), options, zero, interruption));
  RETURN_IF_ERROR(SendTable(session, bundle, interruption));
  return bundle;
}

absl::StatusOr<Buffer> Put(Session& session, const Array& array, const PutOptions& options,
                           const Interruption& interruption) {
  RETURN_IF_ERROR(array.CheckUsable());
  RETURN_IF_ERROR(CheckLabel(options));
  ASSIGN_OR_RETURN(const Layout layout,
                   Layout::Contiguous(options.dtype.value_or(array.dtype()), array.shape()));
  RETURN_IF_ERROR(kernels::CheckCopy(array.layout(), layout, {}));

  ASSIGN_OR_RETURN(const Fence written, Fence::Mark(array.device(), options.stream));
  ASSIGN_OR_RETURN(Buffer buffer,
                   Allocate(session, layout.shape(), layout.dtype(),
                            Placement(options, array.device()), /*zero=*/false, interruption));
  RETURN_IF_ERROR(written.Wait(interruption));
  PinForCopy(array, buffer);
  RETURN_IF_ERROR(kernels::Copy(AsOperand(array), AsOperand(buffer), {}));
  RETURN_IF_ERROR(PublishOrLabel(buffer, Part::kView, options, interruption));
  return buffer;
}

absl::StatusOr<Bundle> Put(Session& session, const KeyedArrays& arrays, const PutOptions& options,
                           const Interruption& interruption) {
  RETURN_IF_ERROR(CheckLabel(options));
  std::vector<Field> fields;
  fields.reserve(arrays.size());
  Device gpu = Device::Cpu();  // the first that has a source
  for (const auto& [key, array] : arrays) {
    if (const absl::Status status = array.CheckUsable(); !status.ok()) {
      return Annotate(Quote(key), status);
    }
    fields.push_back({key, array.shape(), array.dtype()});
    if (!gpu.is_gpu()) gpu = array.device();
  }
  RETURN_IF_ERROR(CastUnquantized(absl::MakeSpan(fields), options.dtype));
  const std::vector<size_t> ties = FindTies(arrays, fields);
  ASSIGN_OR_RETURN(BundleTable table, BundleTable::Pack(fields, ties));
  table.set_untrusted(HasUntrustedPickle(arrays));

  ASSIGN_OR_RETURN(const Fence written, Fence::Mark(gpu, options.stream));
  ASSIGN_OR_RETURN(Bundle bundle, RequestBundle(session, std::move(table), Placement(options, gpu),
                                                /*zero=*/false, interruption));
  Buffer& bytes = BytesOf(bundle);
  std::vector<kernels::Pair> pairs;
  pairs.reserve(arrays.size());
  for (size_t index = 0; index < arrays.size(); ++index) {
    const Layout& target = TableOf(bundle).entries()[index].layout;
    if (ties[index] != index || target.elements() == 0) continue;
    pairs.push_back(
        {AsOperand(arrays[index].second), {AsOperand(bytes).base, target, bytes.device()}});
  }
  RETURN_IF_ERROR(written.Wait(interruption));
  RETURN_IF_ERROR(FillEntries(pairs, [&] { return SendTable(session, bundle, interruption); }));
  RETURN_IF_ERROR(PublishOrLabel(bytes, Part::kBundle, options, interruption));
  return bundle;
}

}  // namespace bufsrv::internal
