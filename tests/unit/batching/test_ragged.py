"""`Ragged`, `Batch` and `Answer`, compared with plain lists of arrays."""

import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from iotdb.ainode.core.inference.api import Batch, InferenceError, Params, Ragged, Request
from iotdb.ainode.core.inference.api.call import Answer

LENGTHS = st.lists(st.integers(0, 5), min_size=1, max_size=6)


def series_with(lengths, rows=2):
    return [100.0 * index + np.arange(rows * n).reshape(rows, n) for index, n in enumerate(lengths)]


def ragged_from(series):
    return Ragged.from_lengths(np.hstack(series), [values.shape[1] for values in series])


def as_lists(series):
    return [values.tolist() for values in series]


@given(LENGTHS, st.data())
def test_slices_hold_their_series_and_concatenate_to_the_whole(lengths, data):
    series = series_with(lengths)
    ragged = ragged_from(series)
    cut = data.draw(st.integers(0, len(lengths)))
    head = ragged.slice(0, cut)
    tail = ragged.slice(cut, len(lengths) + 3)
    assert as_lists(head) == as_lists(series[:cut])
    assert as_lists(tail) == as_lists(series[cut:])
    assert as_lists(Ragged.concat([head, tail, ragged])) == as_lists(2 * series)


@given(LENGTHS, st.data())
def test_select_gives_what_take_gives_for_rising_indices(lengths, data):
    ragged = ragged_from(series_with(lengths))
    indices = np.array(sorted(data.draw(st.sets(st.integers(0, len(lengths) - 1)))), np.int64)
    selected = ragged.select(indices)
    assert as_lists(selected) == as_lists(ragged.take(indices))
    assert selected.offset_array.tolist() == selected.offsets


def test_select_does_not_copy_consecutive_series():
    ragged = ragged_from(series_with([2, 3, 4]))
    assert np.shares_memory(ragged.select(np.array([1, 2])).values, ragged.values)


@given(LENGTHS, st.integers(1, 3))
def test_where_keeps_every_series_with_its_flagged_points(lengths, divisor):
    series = series_with(lengths)
    ragged = ragged_from(series)
    expected = [values[:, values[0] % divisor == 0] for values in series]
    assert as_lists(ragged.where(ragged.values[0] % divisor == 0)) == as_lists(expected)


@given(LENGTHS, st.data())
def test_take_selects_in_any_order(lengths, data):
    series = series_with(lengths)
    indices = data.draw(st.lists(st.integers(0, len(lengths) - 1)))
    assert as_lists(ragged_from(series).take(indices)) == as_lists(series[n] for n in indices)


@given(LENGTHS, st.integers(0, 5), st.integers(1, 2))
def test_tails_are_the_last_points(lengths, most, rows):
    series = series_with(lengths, rows)
    tails = ragged_from(series).tails([min(length, most) for length in lengths])
    assert as_lists(tails) == as_lists(x[:, max(0, x.shape[1] - most) :] for x in series)


def test_padding_is_left_out():
    ragged = Ragged.from_padded(np.arange(12.0).reshape(2, 2, 3), np.array([1, 3]))
    assert as_lists(ragged) == [[[0], [6]], [[3, 4, 5], [9, 10, 11]]]


@given(LENGTHS, st.integers(0, 2), st.sampled_from([4, 5]))
def test_a_slice_survives_pickling_and_stays_writable(lengths, rows, protocol):
    part = ragged_from(series_with(lengths, rows)).slice(1, len(lengths))
    copy = pickle.loads(pickle.dumps(part, protocol))
    assert (copy.offsets, as_lists(copy)) == (part.offsets, as_lists(part))
    assert copy.values.flags.writeable


def test_a_batch_gives_back_its_requests_with_nan_for_a_future_that_one_lacks():
    past = np.ones((1, 3))
    future = np.full((1, 2), 7.0)
    informed = Request(1, "m", np.zeros((2, 3)), 2, past_covariates=past, future_covariates=future)
    blind = Request(2, "m", np.full((2, 3), 5.0), 1, past_covariates=past)
    assert Batch.from_request(blind).request(2).future_covariates is None

    batch = Batch.concat([Batch.from_request(informed), Batch.from_request(blind)])
    batch = pickle.loads(pickle.dumps(batch, 5))
    assert (batch.points, batch.horizons, batch.answer_shape) == ([3, 3], [2, 1], (2, 3))
    np.testing.assert_array_equal(batch.request(1, 0).future_covariates, future)
    second = batch.take([1]).request(2)
    np.testing.assert_array_equal(second.series, blind.series)
    np.testing.assert_array_equal(second.past_covariates, past)
    np.testing.assert_array_equal(second.future_covariates, [[np.nan]])


def test_a_batch_without_covariates_holds_no_future_values():
    batch = Batch.from_arrays(Params("m"), np.zeros((1, 5)), [2, 3], [900, 4])
    assert batch.future_values is None
    assert [part.horizons for part in batch.split([1, 1])] == [[900], [4]]


def test_concatenated_answers_renumber_their_failures():
    error = InferenceError("no")
    parts = [Answer(ragged_from(series_with(n)), {1: error}) for n in ([1, 2, 3], [4, 5])]
    answer = Answer.concat(parts)
    assert (answer.forecasts.lengths, answer.failures) == ([1, 2, 3, 4, 5], {1: error, 4: error})
