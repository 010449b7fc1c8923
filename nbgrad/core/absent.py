"""What PyTorch's tensors have and nbgrad's lack. Written by tools/coverage.py."""

TENSOR_ATTRIBUTES = """
absolute_ apply_ arccos_ arccosh_ arcsin_ arcsinh_ arctan2_ arctan_ arctanh_ as_strided_scatter
chalf cholesky conj_physical_ const_data_ptr dequantize dim_order divide_ eig fix_ float_power_
frexp gcd gcd_ geometric_ geqrf grad_dtype greater_ greater_equal_ hardshrink hash_tensor histogram
i0 i0_ igamma igamma_ igammac igammac_ index index_reduce index_reduce_ int_repr ipu is_distributed
is_inference is_ipu is_maia is_mkldnn is_mps is_mtia is_nested is_pinned is_quantized is_same_size
is_set_to is_shared is_vulkan is_xla is_xpu istft lcm lcm_ ldexp ldexp_ less_ less_equal_ lstsq lu
lu_solve map2_ map_ module_load mtia multiply_ name narrow_copy negative_ new_empty_strided
nextafter nextafter_ nonzero_static not_equal_ orgqr ormqr output_nr pin_memory prelu put put_
q_per_channel_axis q_per_channel_scales q_per_channel_zero_points q_scale q_zero_point qr qscheme
record_stream reinforce resize resize_as resize_as_ resize_as_sparse_ set_ share_memory_
slice_inverse smm solve sparse_resize_ sparse_resize_and_clear_ sspaddmm stft storage storage_type
subtract_ svd swapdims_ symeig to_mkldnn to_padded_tensor triangular_solve unsafe_chunk unsafe_split
unsafe_split_with_sizes untyped_storage volatile xpu
"""
