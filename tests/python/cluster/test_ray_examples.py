"""These start clusters of their own."""

from helpers import ROOT, run_python, run_samples


def test_the_trainer():
    lines = run_python(ROOT / "examples/ray_trainer.py").splitlines()
    expected = [f"the workers are at steps {[step] * 4}" for step in range(1, 6)]
    assert [line for line in lines if line.startswith("the workers")] == expected


def test_the_samples_of_the_page_run_in_order():
    run_samples("docs/ray.md")
