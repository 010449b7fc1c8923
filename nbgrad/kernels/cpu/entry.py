"""The native side of a launch: from Python objects to pointers, and back to a new array object.

Doing this in one call, rather than a step at a time in Python, is what makes small operators
cheap. Objects are handled through CPython's and NumPy's public C functions, except that slots and
an ndarray's data pointer are read in place.
"""

from __future__ import annotations

from collections.abc import Callable

from nbgrad.kernels.cpu import tables as t
from nbgrad.kernels.cpu.driver import run_grid
from nbgrad.kernels.cpu.intrinsics import (
    c_function,
    call_pointer,
    export_to_c,
    native,
    stack_words,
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

stack_pointers, stack_numbers = stack_words(t.MAX_OPERANDS), stack_words(2 * t.MAX_OPERANDS)
stack_storages, stack_arguments = stack_words(t.MAX_OPERANDS), stack_words(t.MAX_OPERANDS + 1)


@native
def report(table_at: int, reason: int, arguments_at: int) -> int:
    """Let the launch's Python handler raise, or finish the work another way."""
    table, passed_at = words(table_at), stack_arguments()
    passed, count = words(passed_at), table[t.ARGUMENT_COUNT]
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
            if j == i or other[t.SOURCE] != t.FROM_ARRAY:
                continue
            if gap == 0 and other[t.ALIASING] == t.MAY_COINCIDE:
                continue
            if -other[t.BYTE_SPAN] < gap < written[t.BYTE_SPAN]:
                return True
    return False


@native
def new_storage(table_at: int) -> int:
    table = words(table_at)
    if table[t.ALLOCATOR]:
        return call_without_arguments(table[t.ALLOCATOR])
    dtype, shape = table[t.RESULT_DTYPE], table_at + 8 * t.RESULT_LENGTH
    incref(dtype)
    return call_pointer(table[t.NEW_NDARRAY], table[t.NDARRAY_CLASS], dtype, 1, shape, 0, 0, 0, 0)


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
        prototype = table[t.PROTOTYPE]
        result = storage = 0
        if table[t.PROTOTYPE_WORDS]:  # first, as an allocator runs Python code
            storage = new_storage(table_at)
            result = new_object(words(prototype)[CLASS], 0) if storage else 0
            if result == 0:
                decref(storage)
                return 0
            for slot in range(HEAD, table[t.PROTOTYPE_WORDS]):
                if slot != storage_slot:
                    words(result)[slot] = words(prototype)[slot]
                    incref(words(prototype)[slot])
            words(result)[storage_slot] = storage
        else:
            result = prototype
            incref(result)

        pointers_at, numbers_at = stack_pointers(), stack_numbers()
        pointers, numbers, held = words(pointers_at), words(numbers_at), words(stack_storages())
        failure = 0
        for i in range(count):
            record = words(table_at + 8 * (t.LAUNCH_HEADER + t.RECORD * i))
            source, address = record[t.SOURCE], record[t.BYTE_OFFSET]
            held[i] = 0
            if source == t.FROM_RESULT:
                address += address_of(storage, table_at)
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
                        decref(result)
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
                for i in range(count):
                    decref(held[i])
        if failure:
            decref(result)
            return report(table_at, failure, arguments_at)
        return result

    return launch
