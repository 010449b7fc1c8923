"""The native side of a launch: from Python objects to pointers, and back to a new array object.

Doing this in one call, rather than a step at a time in Python, is what makes small operators
cheap. Objects are handled through CPython's and NumPy's public C functions, except that slots and
an ndarray's data pointer are read in place.
"""

from collections.abc import Callable

from nbgrad.kernels.cpu import tables as t
from nbgrad.kernels.cpu.driver import run_grid
from nbgrad.kernels.cpu.intrinsics import (
    c_function,
    call_pointer,
    export_to_c,
    native,
    stack_space,
    words,
)

HEAD = object.__basicsize__ // 8  # the first word after an object's header
CLASS = HEAD - 1

tuple_item = c_function("PyTuple_GetItem")
bytes_data = c_function("PyBytes_AsString")
as_integer = c_function("PyLong_AsLongLong")
as_double = c_function("PyFloat_AsDouble", "double")
real_part = c_function("PyComplex_RealAsDouble", "double")
imaginary_part = c_function("PyComplex_ImagAsDouble", "double")
new_integer = c_function("PyLong_FromLongLong")
new_object = c_function("PyType_GenericAlloc")
is_subclass = c_function("PyType_IsSubtype", "int")
call_without_arguments = c_function("PyObject_CallNoArgs")
call_with_arguments = c_function("PyObject_Vectorcall")
error_occurred = c_function("PyErr_Occurred")
bad_argument = c_function("PyErr_BadArgument", "int")
incref, decref = c_function("Py_IncRef"), c_function("Py_DecRef")
release_gil, restore_gil = c_function("PyEval_SaveThread"), c_function("PyEval_RestoreThread")
take_gil, return_gil = c_function("PyGILState_Ensure", "int"), c_function("PyGILState_Release")
call_with_argument = c_function("PyObject_CallOneArg")
check_signals = c_function("PyErr_CheckSignals", "int")

new_tuple, set_tuple_item = c_function("PyTuple_New"), c_function("PyTuple_SetItem", "int")
list_item, bytearray_data = c_function("PyList_GetItem"), c_function("PyByteArray_AsString")


@native
def report(table_at: int, reason: int, arguments_at: int) -> int:
    """Let the launch's Python handler raise, or finish the work another way."""
    table, count = words(table_at), words(table_at)[t.ARGUMENT_COUNT]
    passed_at = stack_space(count + 1)
    passed = words(passed_at)
    passed[0] = new_integer(reason)
    for i in range(count):
        passed[i + 1] = words(arguments_at)[i]
    result = call_with_arguments(table[t.ON_FAILURE], passed_at, count + 1, 0)
    decref(passed[0])
    return result


@native
def overlaps(table_at: int, pointers_at: int, count: int) -> bool:
    """Whether memory that is written could be read, at another index, through another operand."""
    pointers, records = words(pointers_at), table_at + 8 * t.LAUNCH_HEADER
    for i in range(count):
        written = words(records + 8 * t.RECORD * i)
        if written[t.ALIASING] != t.IS_WRITTEN:
            continue
        for j in range(count):
            other = words(records + 8 * t.RECORD * j)
            gap = pointers[j] - pointers[i]
            if j == i or other[t.SOURCE] != t.FROM_ARRAY or not other[t.BYTE_SPAN]:
                continue
            if gap == 0 and other[t.ALIASING] == t.MAY_COINCIDE:
                continue
            if -other[t.BYTE_SPAN] < gap < written[t.BYTE_SPAN]:
                return True
    return False


@native
def new_storage(table_at: int, record_at: int) -> int:
    table, record = words(table_at), words(record_at)
    if record[t.ALLOCATOR]:
        return call_without_arguments(record[t.ALLOCATOR])
    dtype, shape = record[t.NEW_DTYPE], record_at + 8 * t.NEW_LENGTH
    incref(dtype)
    return call_pointer(table[t.NEW_NDARRAY], table[t.NDARRAY_CLASS], dtype, 1, shape, 0, 0, 0, 0)


@native
def new_array(record_at: int, storage: int, storage_slot: int) -> int:
    """A copy of the prototype, over the storage."""
    prototype = words(words(record_at)[t.PROTOTYPE])
    array = new_object(prototype[CLASS], 0)
    for slot in range(HEAD, words(record_at)[t.PROTOTYPE_WORDS] if array else 0):
        words(array)[slot] = storage if slot == storage_slot else prototype[slot]
        incref(words(array)[slot])
    return array


@native
def returned(table_at: int, records_at: int, storages_at: int, storage_slot: int) -> int:
    count, storages = words(table_at)[t.RETURNED], words(storages_at)
    if count == 0:
        incref(words(table_at)[t.NONE])
        return words(table_at)[t.NONE]
    if count == 1:
        return new_array(records_at, storages[0], storage_slot)
    arrays = new_tuple(count)
    for i in range(count if arrays else 0):
        array = new_array(records_at + 8 * t.NEW_RECORD * i, storages[i], storage_slot)
        if array == 0:
            decref(arrays)
            return 0
        set_tuple_item(arrays, i, array)
    return arrays


@native
def drop(objects_at: int, count: int) -> None:
    for i in range(count):
        decref(words(objects_at)[i])


@native
def address_of(storage: int, table_at: int) -> int:
    """An ndarray starts with its data pointer, and any other storage with that as a Python int."""
    first = words(storage)[HEAD]
    return first if words(storage)[CLASS] == words(table_at)[t.NDARRAY_CLASS] else as_integer(first)


def define(storage_slot: int, offset_slot: int) -> Callable[[int, int, int], int]:
    """The C function behind every launch, for array objects with their fields in these words."""

    def launch(owner: int, arguments_at: int, argument_count: int) -> int:
        export_to_c()
        table_at = bytes_data(tuple_item(owner, 0))
        table, arguments = words(table_at), words(arguments_at)
        if argument_count != table[t.ARGUMENT_COUNT]:
            return bad_argument()
        count = words(table[t.LAUNCH_GRID])[t.OPERAND_COUNT]
        new_count, news_at = table[t.NEW_COUNT], table_at + 8 * (t.LAUNCH_HEADER + t.RECORD * count)
        pointers_at = stack_space(4 * count + new_count)
        numbers_at, held_at, made_at = (
            pointers_at + 8 * count, pointers_at + 24 * count, pointers_at + 32 * count
        )  # fmt: skip
        pointers, numbers, held = words(pointers_at), words(numbers_at), words(held_at)
        for i in range(new_count):  # first, as an allocator runs Python code
            words(made_at)[i] = new_storage(table_at, news_at + 8 * t.NEW_RECORD * i)
            if words(made_at)[i] == 0:
                drop(made_at, i)
                return 0

        failure = 0
        for i in range(count):
            record = words(table_at + 8 * (t.LAUNCH_HEADER + t.RECORD * i))
            source, address = record[t.SOURCE], record[t.BYTE_OFFSET]
            held[i] = 0
            if source == t.FROM_RESULT:
                address += address_of(words(made_at)[record[t.ARGUMENT]], table_at)
            elif source == t.FROM_ARRAY:
                array = words(arguments[record[t.ARGUMENT]])
                if not (
                    is_subclass(array[CLASS], table[t.ARRAY_CLASS])
                    and array[storage_slot]
                    and words(array[storage_slot])[CLASS] == record[t.STORAGE_CLASS]
                ):
                    failure = t.NOT_AN_ARRAY
                    break
                held[i] = array[storage_slot]
                address += address_of(held[i], table_at)
                address += as_integer(array[offset_slot]) * record[t.ITEMSIZE]
            elif source != t.FROM_NOWHERE:
                number, address = arguments[record[t.ARGUMENT]], numbers_at + 16 * i
                if source == t.FROM_FLOAT:
                    numbers[2 * i] = as_double(number)
                elif source == t.FROM_COMPLEX:
                    numbers[2 * i], numbers[2 * i + 1] = real_part(number), imaginary_part(number)
                else:
                    numbers[2 * i] = as_integer(number)
                    if numbers[2 * i] == -1 and error_occurred():
                        drop(made_at, new_count)
                        return 0
            pointers[i] = address

        if not failure and table[t.WRITES_ARGUMENT] and overlaps(table_at, pointers_at, count):
            failure = t.OVERLAP
        if not failure:
            thread = 0
            if table[t.RELEASES_GIL]:  # another thread may then give an operand new storage
                for i in range(count):
                    incref(held[i])
                thread = release_gil()
            failure = run_grid(table[t.LAUNCH_POOL], table[t.LAUNCH_GRID], pointers_at)
            if thread:
                restore_gil(thread)
                drop(held_at, count)
        # Dropping scratch memory runs Python code, where a pending Ctrl-C would be swallowed.
        if (failure and error_occurred()) or (new_count > table[t.RETURNED] and check_signals()):
            drop(made_at, new_count)
            return 0
        result = 0 if failure else returned(table_at, news_at, made_at, storage_slot)
        drop(made_at, new_count)
        return report(table_at, failure, arguments_at) if failure else result

    return launch


def call_python(pointers_at: int, parameters_at: int, operand_count: int, columns: int) -> int:
    """A tile kernel that calls a Python function, on the launch's own thread.

    An exception stays set for the launch to raise. A ctypes callback would swallow Ctrl-C.
    """
    state = take_gil()
    function, argument = words(parameters_at + 16 * operand_count)[0], new_integer(pointers_at)
    result = call_with_argument(function, argument) if argument else 0
    decref(argument)
    decref(result)
    return_gil(state)
    return 0 if result else t.PYTHON_FAILED


def switch(owner: int, arguments_at: int, argument_count: int) -> int:
    """Call the first item of a list, or the second while the bytearray after them is set."""
    export_to_c()
    target = list_item(owner, 1 if words(bytearray_data(list_item(owner, 2)))[0] else 0)
    incref(target)
    result = call_with_arguments(target, arguments_at, argument_count, 0)
    decref(target)
    return result
