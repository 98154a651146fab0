// Resizing, in the caller and in the daemon.
#include "bufsrv/images.h"

#include <array>
#include <cstring>
#include <vector>

#include "client/python/src/boundary.h"

namespace bufsrv::python {
namespace {

// `how` has the fields of Resizing, in order.
Resizing ToResizing(nb::handle how) {
  return {ToChoice<PixelFormat>(how[0], "format", {"rgb", "bgr", "nv12"}),
          ToChoice<Filter>(how[1], "filter", {"nearest", "bilinear", "bicubic"}),
          nb::cast<bool>(how[2]),
          ToChoice<Fit>(how[3], "fit", {"stretch", "contain", "cover"}),
          ToChoice<ColorMatrix>(how[4], "matrix", {"bt601", "bt709"}),
          nb::cast<bool>(how[5]),
          ToNumbers(how[6], "fill"),
          ToNumbers(how[7], "scale"),
          ToNumbers(how[8], "offset")};
}

// Each of `images` is what ToArray() takes, or a tuple of two of those.
std::vector<Image> ToImages(const nb::list& images) {
  const std::shared_ptr<void> owner = KeepAlive(images);
  std::vector<Image> result;
  result.reserve(images.size());
  const auto read = [&](nb::handle plane) {
    absl::StatusOr<Array> array = ReadOperand(plane, owner);
    if (!array.ok()) Raise(AboutImage(result.size(), array.status()));
    return *std::move(array);
  };
  for (const nb::handle image : images) {
    if (PyTuple_Check(image.ptr())) {
      result.emplace_back(read(image[0]), read(image[1]));
    } else {
      result.emplace_back(read(image));
    }
  }
  return result;
}

void ResizeHere(const nb::typed<nb::list, nb::any>& images, nb::handle out, nb::handle how,
                nb::handle boxes, nb::handle sources, Stream stream) {
  const Resizing resizing = ToResizing(how);
  const std::vector<Image> from = ToImages(images);
  const Array to = ToArray(out);
  const Crops crops = {UnlessNone(boxes, ToArray), UnlessNone(sources, ToArray)};
  Blocking([&] { return Resize(from, to, resizing, crops, stream); });
}

// A uint8 image within a flat array, as View.pack() writes it.
struct PackedImage {
  int64_t offset;
  std::array<int64_t, 3> shape;  // H x W x C
  std::array<int64_t, 3> strides;
  std::array<float, 4> box;
};

// Resizes images that lie in `bytes`. Making a Python object for each would take longer than that.
void ResizePacked(nb::handle bytes, const nb::bytes& views, nb::handle out, nb::handle how,
                  Stream stream) {
  std::vector<PackedImage> packed(views.size() / sizeof(PackedImage));
  std::memcpy(packed.data(), views.data(), packed.size() * sizeof(PackedImage));
  const Resizing resizing = ToResizing(how);
  const Array all = ToArray(bytes);
  const Array to = ToArray(out);
  Blocking([&]() -> absl::Status {
    std::vector<Image> images;
    std::vector<float> boxes;
    for (const auto& [offset, shape, strides, box] : packed) {
      ASSIGN_OR_RETURN(Layout layout, Layout::Strided(DType::kUint8, shape, strides, offset));
      if (layout.extent().begin < 0 || layout.extent().end > all.nbytes()) {
        return AboutImage(images.size(), Invalid("it lies outside the batch's memory"));
      }
      ASSIGN_OR_RETURN(Array image, Array::Wrap(all.data(), std::move(layout), all.device()));
      images.emplace_back(std::move(image));
      boxes.insert(boxes.end(), box.begin(), box.end());
    }
    ASSIGN_OR_RETURN(Layout layout, Layout::Contiguous(DType::kFloat32, {std::ssize(packed), 4}));
    ASSIGN_OR_RETURN(Array crops, Array::Wrap(boxes.data(), std::move(layout), Device::Cpu()));
    return Resize(images, to, resizing, {.boxes = std::move(crops)}, stream);
  });
}

// Each of `images` is what ToSource() takes, or a tuple of two of those.
Buffer ResizeInDaemon(const Client& client, const nb::typed<nb::list, nb::any>& images,
                      nb::handle size, nb::handle dtype, nb::handle device, nb::handle name,
                      nb::handle how, nb::handle boxes, nb::handle sources, Stream stream,
                      const Traits& traits) {
  const Dims sides = ToDims(size, "a size");
  if (sides.size() != 2) Raise(Invalid("the size must be (height, width), not ", Show(size)));
  std::vector<SourceImage> from;
  from.reserve(images.size());
  for (const nb::handle image : images) {
    if (PyTuple_Check(image.ptr())) {
      from.emplace_back(ToSource(image[0]), ToSource(image[1]));
    } else {
      from.emplace_back(ToSource(image));
    }
  }
  const auto options = With<ResizeOptions>(
      traits, {UnlessNone(device, ToDevice), UnlessNone(name, ToName), ToResizing(how),
               UnlessNone(boxes, ToSource), UnlessNone(sources, ToSource), stream});
  return Blocking([&, type = ToDType(dtype)] {
    return client.Resize(from, sides[0], sides[1], type, options);
  });
}

}  // namespace

void BindImages(nb::module_& module) {
  module.def("resize", ResizeHere);
  module.def("resize_packed", ResizePacked);
  module.def("resize_in_daemon", ResizeInDaemon);
}

}  // namespace bufsrv::python
