"""The kernel's part of a lazy step. The loops see the gradient's rows as the whole variable."""

from tfa_optreg.step.native import lanes
from tfa_optreg.step.native.kernel_call import Call, allocate, allocate_zeros, require
from tfa_optreg.step.native.lanes import Memory
from tfa_optreg.step.native.structs import Work
from tfa_optreg.step.native.writing import WORD_BYTES, Cell, Word, as_long_as, call, for_each, when

_SCRAMBLER = 0x2545F4914F6CDD1D  # Odd, so that rows at regular distances get unlike hashes.


def narrow_to_given_rows(this: Call) -> None:
    rows = _DistinctRows()
    _sum_repeated_rows(this, rows)
    work = Work(this.works)  # A lazy step has only one.
    work.elements = rows.count.get() * this.plan.row_length
    work.given_rows = rows.listed.get()
    work.rows_in_given_row = this.plan.row_length // work.columns


class _DistinctRows:
    """A hash set, which lists the rows in the order in which they first came, as `tf.unique`."""

    def __init__(self) -> None:
        self.count = Cell(0)
        self.listed = Cell(0)
        self._buckets = Cell(0)  # Each holds 0, or 1 more than a row's place in the list.
        self._bucket_count = Cell(1)

    def make_room(self, this: Call, most: Word) -> None:
        with as_long_as(lambda: self._bucket_count.get() < most * 2):
            self._bucket_count.set(self._bucket_count.get() * 2)
        self._buckets.set(allocate_zeros(this, self._bucket_count.get() * WORD_BYTES))
        self.listed.set(allocate(this, most * WORD_BYTES))

    def place_of(self, row: Word) -> Word:
        """Lists the row if it is new."""
        buckets, listed = self._buckets.get(), self.listed.get()
        last_bucket = self._bucket_count.get() - 1
        bucket = Cell((row * _SCRAMBLER) >> 32)
        place = Cell(-1)
        with as_long_as(lambda: place.get() < 0):
            index = bucket.get() & last_bucket
            with when(buckets[index].equals(0)):
                listed[self.count.get()] = row
                self.count.set(self.count.get() + 1)
                buckets[index] = self.count.get()
            with when(listed[buckets[index] - 1].equals(row)):
                place.set(buckets[index] - 1)
            bucket.set(index + 1)
        return place.get()


def _sum_repeated_rows(this: Call, rows: _DistinctRows) -> None:
    """Puts the sums in the place of the gradient's values."""
    plan = this.plan
    values_index, rows_index = plan.input_count - 2, plan.input_count - 1
    given_count = call("TF_TensorElementCount", this.tensors[rows_index])
    value_count = call("TF_TensorElementCount", this.tensors[values_index])
    has_all_values = value_count.equals(given_count * plan.row_length)
    require(this, has_all_values, "a sparse gradient must have one row of values for each index.")

    rows.make_room(this, given_count)
    places = allocate(this, given_count * WORD_BYTES)
    with for_each(given_count) as index:
        row = this.data[rows_index][index]
        is_inside = (row >= 0) & (row < plan.table_rows)
        require(this, is_inside, "a sparse gradient has a row outside its variable.")
        places[index] = rows.place_of(row)

    row_bytes = plan.row_length * plan.dtype_bytes
    sums = allocate_zeros(this, rows.count.get() * row_bytes)
    values = this.data[values_index]
    for dtype in ("float32", "float64"):
        with when(plan.dtype_bytes.equals(lanes.bytes_of(dtype))), for_each(given_count) as index:
            total = Memory.at(sums + places[index] * row_bytes, dtype)
            _add(total, Memory.at(values + index * row_bytes, dtype), plan.row_length)
    this.data[values_index] = sums


def _add(total: Memory, term: Memory, length: Word) -> None:
    lanes.for_all(length, lambda at, count: total.combine(at, "add", term.load(at, count)))
