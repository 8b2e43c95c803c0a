"""Repairs TVM's `dot_16x4_vnni` when it is imported. It needs nothing else of farm.

LLVM 22 wants vpdpbusd's operands as 64 bytes. The declared strides turn a weight that is not packed in 16x4 tiles,
which the stock intrinsic silently misreads, into a build error.

Pulled manifests name this module, so it must not move.
"""

from tvm.s_tir import TensorIntrin
from tvm.s_tir.tensor_intrin.x86 import VNNI_DOT_16x4_INTRIN, dot_product_16x4_u8i8i32_desc
from tvm.script import tirx as T


@T.prim_func(s_tir=True)
def _dot_16x4(
    A: T.Buffer((4,), "uint8", strides=(1,), offset_factor=1),  # type: ignore[valid-type]
    B: T.Buffer((16, 4), "int8", strides=(4, 1), offset_factor=1),  # type: ignore[valid-type]
    C: T.Buffer((16,), "int32", strides=(1,), offset_factor=1),  # type: ignore[valid-type]
) -> None:
    with T.sblock("root"):
        T.reads(C[0:16], A[0:4], B[0:16, 0:4])
        T.writes(C[0:16])
        C[T.ramp(T.int32(0), 1, 16)] = T.call_llvm_pure_intrin(
            T.llvm_lookup_intrinsic_id("llvm.x86.avx512.vpdpbusd.512"),
            C.vload([0], dtype="int32x16"),
            T.reinterpret(T.broadcast(T.reinterpret(A.vload([0], "uint8x4"), dtype="int32"), 16), dtype="uint8x64"),
            B.vload([0, 0], dtype="int8x64"),
            dtype="int32x16",
        )


TensorIntrin.register(VNNI_DOT_16x4_INTRIN, dot_product_16x4_u8i8i32_desc, _dot_16x4, override=True)
