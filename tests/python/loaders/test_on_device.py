"""on_device() beside torchvision, with equal seeds."""

import copy
import io
import pickle
import random

import numpy as np
import pictures
import pytest
import torch
from helpers import EFFORT
from pictures import LEVEL, MEAN, STD, assert_near, assert_same_batches, ours, seeded, theirs
from PIL import Image
from torch.utils.data import default_collate
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import bufsrv.torch
from bufsrv._torch.vision import callers, crops, jobs
from bufsrv._torch.vision.deferred import pending_images
from bufsrv.torch import on_device

BICUBIC = v1.InterpolationMode.BICUBIC
PHOTOS = [pictures.photo(index, (100 + 7 * index, 130 - 5 * index)) for index in range(10)]


def random_geometry(rng, steps):
    def pair(low, high):
        return rng.randint(low, high), rng.randint(low, high)

    antialias = rng.random() < 0.8
    makers = [
        lambda: steps.Resize(pair(4, 90), antialias=antialias),
        lambda: steps.Resize(rng.randint(8, 60), max_size=rng.choice([None, 70])),
        # PyTorch's antialiased resize to a width of 1 is wrong: it repeats the first row.
        lambda: steps.RandomResizedCrop(pair(2, 70), antialias=antialias),
        lambda: steps.CenterCrop(pair(1, 50)),
        lambda: steps.RandomCrop(pair(1, 25)),
        lambda: steps.RandomHorizontalFlip(rng.random()),
        lambda: steps.RandomVerticalFlip(),
    ]
    others = [lambda: steps.ColorJitter(0.3), lambda: steps.RandomCrop(20, padding=12)]
    return [
        rng.choice(others if rng.random() < 0.08 else makers)() for _ in range(rng.randint(0, 4))
    ]


def random_case(seed):
    """Returns a pipeline, an image for it, and the size of one level in the result."""
    rng = random.Random(seed)
    steps, channels = rng.choice([v1, v2]), rng.choice([1, 3, 3])
    longest = rng.choice([40, 150, 400])
    image = pictures.noise(rng, rng.randint(1, longest), rng.randint(1, longest), channels)
    values, level = [], 1
    if rng.random() < 0.5:
        image = v1.functional.pil_to_tensor(image)
        image = image.contiguous() if rng.random() < 0.5 else image
    else:
        values.append(v1.PILToTensor() if steps is v1 else v2.ToImage())
    if rng.random() < 0.8:
        dtype, level = rng.choice([torch.float32, torch.float32, torch.float64]), 1 / 255
        values.append(v1.ConvertImageDtype(dtype) if steps is v1 else v2.ToDtype(dtype, scale=True))
        if rng.random() < 0.7:
            values.append(steps.Normalize(MEAN[:channels], STD[:channels]))
            level = LEVEL
    geometry = random_geometry(rng, steps)
    cut, at = rng.randint(0, len(values)), rng.randint(0, len(geometry))
    listed = [*geometry[:at], *values[:cut], *geometry[at:], *values[cut:]]
    return steps.Compose(listed or [steps.RandomVerticalFlip()]), image, level


def outcome(action, seed):
    """The result or the error's type, and the generator's state afterwards."""
    torch.manual_seed(seed)
    try:
        return action(), torch.get_rng_state()
    except (TypeError, ValueError, RuntimeError) as error:
        return type(error), None


def through_a_job(transform, image):
    """Takes a GPU loader's way, with host memory in place of the GPU's."""
    with callers.fetching(has_gpu=True):
        batch = default_collate([transform(image)])
    if not (images := pending_images(batch)):
        return batch[0]
    job = jobs.lay_out(images)
    block = torch.empty(job.nbytes, dtype=torch.uint8)
    jobs.write(images, block)
    out = torch.empty(job.shape, dtype=job.recipe.dtype)
    for chunk in pickle.loads(pickle.dumps(job)).chunks:
        scratch = torch.empty(chunk.nbytes, dtype=torch.uint8)
        job.recipe.apply(*chunk.load(block, scratch, lambda *_: False), out[chunk.rows])
    return out[0]


def check_random_cases(run):
    for seed in range(int(600 * EFFORT)):
        pipeline, image, level = random_case(seed)
        expected, state = outcome(lambda: pipeline(image), seed)  # noqa: B023
        actual, our_state = outcome(lambda: run(on_device(pipeline), image), seed)  # noqa: B023
        if state is None:
            assert actual is expected, (seed, pipeline)
        else:
            assert torch.equal(our_state, state), (seed, pipeline)
            assert_near(actual, expected, 1.5 * level)


@pytest.mark.filterwarnings("ignore:Anti-alias option")
class TestRandomPipelines:
    def test_in_a_loader(self, client, device):
        def run(transform, image):
            dataset = pictures.Samples([image], transform)
            options = {"device": device, "client": client, "generator": torch.Generator()}
            return next(iter(bufsrv.torch.DataLoader(dataset, **options)))[0][0]

        check_random_cases(run)

    def test_in_a_job(self):
        check_random_cases(through_a_job)


@pytest.mark.parametrize("steps", [v1, v2], ids=["v1", "v2"])
def test_a_resized_crop_has_torchvisions_box(steps):
    """Wide ranges make all the attempts fail for many of the images."""
    for seed in range(int(2000 * EFFORT)):
        rng = random.Random(seed)
        scale = sorted(rng.uniform(0, 1.5) for _ in range(2))
        ratio = sorted(5 ** rng.uniform(-1, 1) for _ in range(2))
        step = steps.RandomResizedCrop(8, scale, ratio)
        size = [int(8000 ** rng.random()) for _ in range(2)]
        image = torch.empty(3, *size, device="meta")
        torch.manual_seed(seed)
        if steps is v1:
            expected = step.get_params(image, scale, ratio)
        else:
            expected = tuple(step.make_params([image]).values())
        state = torch.get_rng_state()
        torch.manual_seed(seed)
        assert crops.draw(step, *size) == expected, seed
        assert torch.equal(torch.get_rng_state(), state), seed


@pytest.mark.parametrize("pipeline", [pictures.usual, pictures.usual_v2])
@pytest.mark.parametrize(("workers", "context"), [(0, None), (2, "fork"), (1, "spawn")])
def test_a_seed_gives_pytorchs_batches(client, device, pipeline, workers, context):
    options = {"shuffle": True, "num_workers": workers}
    loader = ours(client, device, PHOTOS, pipeline(), multiprocessing_context=context, **options)
    assert_same_batches(seeded(loader), seeded(theirs(PHOTOS, pipeline(), **options)), device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(client, device, dtype):
    steps = [v2.ToImage(), v2.Resize((40, 30)), v2.ToDtype(dtype, scale=True)]
    pipeline = v2.Compose([*steps, v2.Normalize(MEAN, STD)])
    actual, expected = (
        seeded(ours(client, device, PHOTOS, pipeline)),
        seeded(theirs(PHOTOS, pipeline)),
    )
    assert_same_batches(actual, expected, device, 1.5 * LEVEL + 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("in_floats", [False, True])
@pytest.mark.parametrize("side", [24, 200])
def test_bicubic_overshoots_only_where_torchvision_does(client, device, in_floats, side):
    pixels = np.zeros((100, 100, 3), np.uint8)
    pixels[:, 47:] = 255
    steps = [v1.Resize(side, BICUBIC), v1.ToTensor()]
    pipeline, images = v1.Compose(steps[::-1] if in_floats else steps), [Image.fromarray(pixels)]
    actual, expected = (
        seeded(ours(client, device, images, pipeline)),
        seeded(theirs(images, pipeline)),
    )
    assert (expected[0][0].max() > 1.01) == in_floats
    assert_same_batches(actual, expected, device, 1.5 / 255)


@pytest.mark.parametrize("geometry", [v2.RandomHorizontalFlip(), v2.Resize((28, 28))])
@pytest.mark.parametrize(
    "to_floats", [[v1.ToTensor()], [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]]
)
def test_levels_keep_their_values_and_their_range(client, device, geometry, to_floats):
    images = [Image.new("L", (75, 75), level) for level in range(256)]

    def ends_of(*more):
        pipeline = v1.Compose([geometry, *to_floats, *more])
        ((batch, _),) = ours(client, device, images, pipeline, 256)
        return batch.flatten(1).cpu().aminmax(dim=1)

    for values in ends_of():
        assert (values[0], values[255]) == (0, 1)
        assert (values * 255).long().tolist() == list(range(256))
    lowest, highest = ends_of(v1.Normalize([0.5], [0.5]))
    assert lowest[0] == -1
    assert 0.999999 < highest[255] <= 1


def test_a_v2_image_stays_one(client, device):
    pipeline, later = pictures.usual_v2(), v2.Compose([v2.Normalize(MEAN, STD), v2.CenterCrop(9)])
    torch.manual_seed(0)
    expected = later(pipeline(PHOTOS[0]), pipeline(PHOTOS[1]))
    torch.manual_seed(0)
    with callers.fetching(has_gpu=True):
        actual = later(on_device(pipeline)(PHOTOS[0]), on_device(pipeline)(PHOTOS[1]))
    for image, wanted in zip(actual, expected, strict=True):
        assert_near(image, wanted, 1.5 * LEVEL / min(STD))
    assert_near(default_collate(actual), default_collate(expected), 1.5 * LEVEL / min(STD))
    for workers in (0, 1):
        for transform in (on_device(pipeline), v2.Compose([on_device(pipeline), later])):
            options = {"device": device, "client": client, "num_workers": workers}
            loader = bufsrv.torch.DataLoader(pictures.Samples(PHOTOS, transform), None, **options)
            assert {type(image) for image, _ in loader} == {tv_tensors.Image}


def test_a_uint8_tensor_goes_through_to_tensor(client, device):
    tensors = [v1.functional.pil_to_tensor(each) for each in PHOTOS]
    for first in ([], [v1.RandomInvert()]):
        pipeline = v1.Compose([*first, pictures.usual()])
        actual = seeded(ours(client, device, tensors, pipeline))
        assert_same_batches(actual, seeded(theirs(PHOTOS, pipeline)), device)


@pytest.mark.parametrize("mode", ["RGBA", "P", "1", "I", "F", "CMYK", "array"])
def test_other_images_get_torchvisions_result(client, device, mode):
    images = [np.array(each) if mode == "array" else each.convert(mode) for each in PHOTOS]
    steps = [v1.RandomResizedCrop(16), v1.ToTensor()]
    pipeline = v1.Compose(steps[::-1] if mode == "array" else steps)
    actual = seeded(ours(client, device, images, pipeline))
    assert_same_batches(actual, seeded(theirs(images, pipeline)), device, 0)


def test_an_image_that_needs_padding_may_be_anywhere_in_a_batch(client, device):
    small = pictures.photo(0, (20, 50))
    images = [small, *PHOTOS[:5], small, PHOTOS[5]]
    pipeline = v1.Compose([v1.CenterCrop(40), v1.ToTensor()])
    actual = seeded(ours(client, device, images, pipeline, num_workers=1))
    assert_same_batches(actual, seeded(theirs(images, pipeline)), device, 1e-6)


class Views(pictures.Samples):
    def __getitem__(self, index):
        views = [self.transform(self.images[index]) for _ in range(4)]
        return {"pair": views[:2], "stacked": torch.stack(views[2:]), "same": (views[0], "text")}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("options", [{"batch_size": 4}, {"batch_size": None}, {"collate_fn": list}])
def test_images_lie_anywhere_in_a_sample(client, device, workers, options):
    dataset = Views(PHOTOS, on_device(pictures.usual()))
    options = options | {"num_workers": workers}
    actual = seeded(bufsrv.torch.DataLoader(dataset, device=device, client=client, **options))
    expected = seeded(torch.utils.data.DataLoader(Views(PHOTOS, pictures.usual()), **options))
    (leaves, structure), (wanted, wanted_structure) = map(
        torch.utils._pytree.tree_flatten, (actual, expected)
    )
    assert structure == wanted_structure
    for leaf, other in zip(leaves, wanted, strict=True):
        if other != "text":
            assert (type(leaf), leaf.device) == (torch.Tensor, torch.device(device))
            assert_near(leaf, other, 1.5 * LEVEL)


def saved_and_loaded(image):
    torch.save(image, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def erase(image):
    image[:, :5] = 0
    return image


USES = {
    "arithmetic": lambda x: x * 0.5 + x.mean(),
    "assignment": erase,
    "in place": lambda x: (x.mul_(0.5), x.unsqueeze_(0), x)[-1],
    "numpy": lambda x: torch.from_numpy(np.asarray(x) + x.numpy() * 0),
    "cat": lambda x: torch.cat([x, x], dim=1),
    "stack on another axis": lambda x: torch.stack([x, x], 1),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "torch.save": saved_and_loaded,
    "deepcopy": copy.deepcopy,
    "unbind": lambda x: torch.stack(list(x)),
    "v1": v1.RandomErasing(1),
    "v2": v2.GaussianBlur(3),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_dataset_may_use_the_result_as_any_tensor(client, device, use):
    def loader(make, first, **options):
        return make(pictures.Samples(PHOTOS, lambda image: use(first(image))), 4, **options)

    expected = seeded(loader(torch.utils.data.DataLoader, pictures.usual()))
    transform = on_device(pictures.usual())
    actual = seeded(loader(bufsrv.torch.DataLoader, transform, device=device, client=client))
    assert_same_batches(actual, expected, device)
    with callers.fetching(has_gpu=True):
        torch.manual_seed(0)
        deferred = default_collate([use(transform(PHOTOS[0]))])
    torch.manual_seed(0)
    assert_near(deferred[0], use(pictures.usual()(PHOTOS[0])), 1.5 * LEVEL)


def test_a_collate_function_may_mix_the_images(client, device):
    def mixed(samples):
        images, indices = default_collate(samples)
        return v2.MixUp(num_classes=10)(images, indices)[0], indices

    options = {"collate_fn": mixed, "num_workers": 1}
    actual = seeded(ours(client, device, PHOTOS, pictures.usual(), **options))
    assert_same_batches(actual, seeded(theirs(PHOTOS, pictures.usual(), **options)), device)


def test_shapes_and_stacks_need_no_pixels():
    with callers.fetching(has_gpu=True):
        image = on_device(pictures.usual())(PHOTOS[0])
    assert (image.shape, image.dtype, len(image), image.dim()) == ((3, 32, 32), torch.float32, 3, 3)
    assert len(pending_images(default_collate([torch.stack([image] * 2)] * 3)).sources) == 6


def test_a_dataset_may_reuse_its_memory():
    pixels = torch.full((3, 8, 8), 7, dtype=torch.uint8)
    with callers.fetching(has_gpu=True):
        image = on_device(v2.Compose([v2.RandomHorizontalFlip()]))(pixels)
    pixels.zero_()
    assert image.unique().tolist() == [7]


@pytest.mark.parametrize("defers", [False, True])
def test_v2_transforms_what_goes_with_an_image(defers):
    boxes = tv_tensors.BoundingBoxes([[5, 9, 50, 70]], format="XYXY", canvas_size=(130, 100))
    mask = tv_tensors.Mask(torch.randint(5, (130, 100), dtype=torch.uint8))
    pipeline = pictures.usual_v2()
    for inputs in [
        (PHOTOS[0], 3),
        (PHOTOS[0], {"boxes": boxes, "mask": mask}),
        ({"image": PHOTOS[0], "label": torch.tensor([1, 2])},),
        (PHOTOS[0], PHOTOS[0]),
    ]:
        expected, state = outcome(lambda: pipeline(*inputs), 1)  # noqa: B023
        with callers.fetching(defers):
            actual, our_state = outcome(lambda: on_device(pipeline)(*inputs), 1)  # noqa: B023
        assert torch.equal(state, our_state)
        plain = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, actual)
        torch.testing.assert_close(plain, expected, atol=1.5 * LEVEL, rtol=0)


def test_repr_shows_where_each_step_runs():
    def places(*steps):
        lines = repr(on_device(v1.Compose(steps))).splitlines()[1:-1]
        return " ".join(line.split(":")[0].strip() for line in lines)

    assert "device: RandomResizedCrop(size=(32, 32)" in repr(on_device(pictures.usual()))
    assert places(pictures.usual()) == "device device device device"
    assert places(v1.Resize(9), v1.ColorJitter(1), v1.ToTensor()) == "worker worker device"
    assert places(v1.Resize(9), v1.RandomResizedCrop(5), v1.ToTensor()) == "worker device device"
    assert places(v1.Resize(9), v1.ToTensor(), v1.RandomErasing()) == "worker worker worker"
    assert places(v1.ToTensor(), v1.RandomErasing(), v1.CenterCrop(4)) == "worker worker worker"


def test_it_follows_changes_to_the_steps():
    transform = on_device(pictures.usual())
    assert transform(PHOTOS[0]).min() < 0
    transform.transforms[0].size = (9, 9)
    transform.transforms[3].mean = [-5, -5, -5]
    assert transform(PHOTOS[0]).min() > 20
    transform.transforms.append(v1.Pad(1))
    assert transform(PHOTOS[0]).shape == (3, 11, 11)


@pytest.mark.parametrize("workers", [0, 1])
def test_another_loader_is_refused(workers):
    with pytest.raises(bufsrv.InvalidArgument, match=r"use bufsrv\.torch\.DataLoader"):
        list(theirs(PHOTOS, on_device(pictures.usual()), num_workers=workers))


def test_only_a_compose_is_taken():
    with pytest.raises(bufsrv.InvalidArgument, match=r"Compose.* not a list"):
        on_device([v1.ToTensor()])


def test_images_of_different_sizes_raise_as_in_pytorch(client, device):
    with pytest.raises(RuntimeError, match="equal size"):
        list(ours(client, device, PHOTOS, v1.Compose([v1.Resize(20), v1.ToTensor()])))
