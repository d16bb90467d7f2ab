"""NumPy arrays go into a replay and come out of it as they do in eager."""

import numpy as np
import pytest
import torch
from scenarios import Box
from taping import assert_matches, each, taped

ARRAYS_IN = {
    "from_numpy": torch.from_numpy,
    "as_tensor": lambda array: torch.as_tensor(array, dtype=torch.float64),
    "tensor": torch.tensor,
    "Tensor": torch.FloatTensor,
    "computed": lambda array: torch.from_numpy((array - array.mean(0)).astype("float32")),
    "transposed": lambda array: torch.from_numpy(array.T).T,
    "element": lambda array: float(array[1, 2]),
    "stacked": lambda array: torch.from_numpy(np.stack([array[0], array[1], array[1], array[3]])),
}


@each(ARRAYS_IN)
@pytest.mark.parametrize("is_refilled", [False, True])
def test_an_array_goes_in(case, is_refilled):
    def scenario():
        box = Box(array=np.ones((4, 3), "float32"))

        def change():
            array = np.random.randn(4, 3).astype("float32")
            if is_refilled:
                box.array[:] = array
            else:
                box.array = array

        return lambda x: x * case(box.array), change

    assert_matches(scenario)


@taped(calls=40)
def test_an_array_that_changes_its_dtype_shape_and_order():
    kinds = [np.ones((4, 3))] * 7 + [np.ones(3), np.ones((4, 3), "int8"), np.ones((3, 4)).T * 2]
    box, arrays = Box(array=kinds[0]), iter(kinds)

    def change():
        box.array = next(arrays, kinds[0]) * np.random.randint(9)

    return lambda x: torch.from_numpy(box.array) * 2, change


ARRAYS_OUT = {
    "numpy": lambda y: y.detach().cpu().numpy(),
    "asarray": np.asarray,
    "view": lambda y: y.T.numpy()[1:],
    "reduced": lambda y: (y.numpy().argmax(), np.clip(y.numpy(), -1, 1), float(y.numpy().std())),
}


@each(ARRAYS_OUT)
def test_an_array_comes_out_and_is_left_alone_by_later_calls(case):
    def scenario():
        kept = []
        return lambda x: kept.append(case(x * 2)), lambda: kept

    assert_matches(scenario)


@taped
def test_an_array_that_comes_out_shares_its_tensors_memory():
    box, total = Box(), torch.zeros(4, 3)

    def step(x):
        box.tensor = x * 2
        box.array, box.total = box.tensor.numpy(), total.numpy()
        box.tensor.add_(1)
        total.add_(x)

    def write():
        box.array[0] = box.total[0] = 7
        return vars(box), total

    return step, write


@taped
def test_a_write_to_a_tensor_reaches_the_array_that_it_came_from():
    array = np.zeros((4, 3), "float32")
    return lambda x: torch.from_numpy(array).add_(x) * 2, lambda: array


@taped
def test_rows_of_an_array_are_filled_in_turn():
    rows, box = np.zeros((5, 3), "float32"), Box(at=0)

    def step(x):
        rows[box.at % 5] = x.sum(0).numpy()
        box.at += 1

    return step, lambda: rows


def array_is_read_around_a_write_to_its_tensor():
    tensor = torch.zeros(3)
    array = tensor.numpy()

    def step(x):
        before = array.sum()
        tensor.add_(x[0])
        return before, array.sum()

    return step


def tensor_is_read_around_a_write_to_its_array():
    array = np.zeros(3, "float32")
    tensor = torch.from_numpy(array)

    def step(x):
        before = x + tensor
        array[0] += 1
        return before, x + tensor

    return step


def array_is_copied_before_its_tensor_is_written():
    def step(x):
        y = x * 2
        copy = y.numpy().copy()
        return copy, y.add_(1)

    return step


def array_is_written_after_its_tensor_is_made():
    def step(x, n):
        array = np.full(3, n, "float32")
        tensor = torch.from_numpy(array)
        before = x + tensor
        array *= 2
        return before, x + tensor

    return step


def array_goes_out_and_comes_back():
    return lambda x: torch.from_numpy(np.sort((x * 2).numpy())) + 1


@pytest.mark.parametrize(
    "scenario",
    [
        array_is_read_around_a_write_to_its_tensor,
        tensor_is_read_around_a_write_to_its_array,
        array_is_copied_before_its_tensor_is_written,
        array_is_written_after_its_tensor_is_made,
        array_goes_out_and_comes_back,
    ],
)
def test_arrays_and_ops_keep_their_order_replayed_or_not(scenario):
    assert_matches(scenario, steady=0)
