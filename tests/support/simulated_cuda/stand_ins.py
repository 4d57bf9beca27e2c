"""CPU code for the operators of torch that only CUDA has."""

from support.simulated_cuda.operators import stand_in


@stand_in("aten::mm.dtype")
def _mm(a, b, out_dtype):
    return a.to(out_dtype) @ b.to(out_dtype)
