"""A small bfloat16 matrix product for Numba kernels, on AVX-512's dot-product instruction.

Numba does not generate that instruction from a loop, so this module builds the loop in LLVM IR.
"""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from stepsift.modeling.kernels.cpu import intrinsic

ROWS, COLUMNS = 6, 64
"""The tile's 24 vectors of sums, and its operands, fill the 32 registers."""
_LANES = 16


def is_supported() -> bool:
    """Return whether this CPU has the instruction. Without it, compiling `multiply_tile` aborts the process."""
    return bool(torch.cpu._is_avx512_bf16_supported())


def is_fastest() -> bool:
    """Return whether this product is the fastest available. With AMX, oneDNN's is several times faster."""
    return bool(is_supported() and not torch.cpu._is_amx_tile_supported())


@intrinsic
def multiply_tile(_: Any, left: Any, right: Any, sums: Any, origins: Any, pairs: Any, accumulate: Any) -> Any:
    """Compute one tile of sums = left @ right over `pairs` pairs of terms, or of sums += if `accumulate`.

    `left` and `right` hold bfloat16 bits and `sums` is float32. A row of `right` is two rows of the matrix,
    interleaved. `origins` is the row and column where each of the three arrays starts. No bounds are checked.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        int_vector, float_vector = (
            ir.VectorType(ir.IntType(32), _LANES),
            ir.VectorType(ir.FloatType(), _LANES),
        )
        dot_type = ir.FunctionType(float_vector, [float_vector, int_vector, int_vector])
        dot = cgutils.get_or_insert_function(builder.module, dot_type, "llvm.x86.avx512bf16.dpbf16ps.512")
        starts, int64 = cgutils.unpack_tuple(builder, arguments[3]), ir.IntType(64)

        def get_pointer(operand: int, row: Any, column: Any, element_type: Any) -> Any:
            array_type = signature.args[operand]
            array = context.make_array(array_type)(context, builder, arguments[operand])
            index = list(map(builder.add, starts[2 * operand : 2 * operand + 2], (row, column), strict=True))
            return builder.bitcast(
                cgutils.get_item_pointer(context, builder, array_type, array, index),
                element_type.as_pointer(),
            )

        rows, lanes = range(ROWS), range(0, COLUMNS, _LANES)
        pointers = {
            (row, lane): get_pointer(2, int64(row), int64(lane), float_vector)
            for row in rows
            for lane in lanes
        }
        totals = {
            index: cgutils.alloca_once_value(
                builder, builder.select(arguments[5], builder.load(pointer, align=4), float_vector(None))
            )
            for index, pointer in pointers.items()
        }
        with cgutils.for_range(builder, arguments[4]) as loop:
            columns = {
                lane: builder.load(get_pointer(1, loop.index, int64(2 * lane), int_vector), align=2)
                for lane in lanes
            }
            for row in rows:
                pair = builder.load(
                    get_pointer(0, int64(row), builder.shl(loop.index, int64(1)), int_vector.element), align=2
                )
                first = builder.insert_element(int_vector(None), pair, int_vector.element(0))
                broadcast = builder.shuffle_vector(first, first, int_vector(None))
                for lane in lanes:
                    total = totals[row, lane]
                    builder.store(builder.call(dot, [builder.load(total), broadcast, columns[lane]]), total)
        for index, pointer in pointers.items():
            builder.store(builder.load(totals[index]), pointer, align=4)

    return types.void(
        left, right, sums, types.UniTuple(types.int64, 6), types.int64, types.boolean
    ), generate_code
