"""PyTorch, CuPy and JAX on a GPU. None can use the simulated driver; the slow form uses the CPU."""

import inspect

import library_cases
import pytest

DEVICES = [
    pytest.param("cpu", marks=pytest.mark.slow),
    pytest.param("cuda:0", marks=pytest.mark.gpu),
]


def cases():
    for name, case in vars(library_cases).items():
        if name.startswith("case_"):
            for_each_library = "name" in inspect.signature(case).parameters
            for library in library_cases.LIBRARIES if for_each_library else [None]:
                arguments = (name.removeprefix("case_"), *filter(None, [library]))
                yield pytest.param(arguments, id="-".join(arguments))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", list(cases()))
def test_with_real_tensors(case, device, run_module_case, request):
    if device != "cpu" and request.getfixturevalue("gpu_env"):
        pytest.skip("it needs a real GPU")
    run_module_case("library_cases", *case, device)
