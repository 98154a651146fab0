// Resizing, in the caller and in the daemon.
#include "bufsrv/images.h"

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
  module.def("resize_in_daemon", ResizeInDaemon);
}

}  // namespace bufsrv::python
