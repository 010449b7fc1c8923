"""What PyTorch's tensors have and nbgrad's lack. Written by tools/coverage.py."""

TENSOR_ATTRIBUTES = """
absolute_ acosh acosh_ addbmm addbmm_ addmv addmv_ addr addr_ aminmax angle apply_ arccos_ arccosh
arccosh_ arcsin_ arcsinh arcsinh_ arctan2_ arctan_ arctanh arctanh_ argsort argwhere
as_strided_scatter asinh asinh_ atanh atanh_ bincount cauchy_ chalf cholesky cholesky_inverse
cholesky_solve clip_ conj_physical conj_physical_ const_data_ptr copysign copysign_ corrcoef cov
cross cummax cummin deg2rad deg2rad_ dequantize det diag_embed diagflat diagonal_scatter diff
digamma digamma_ dim_order dist divide_ dsplit eig erfc erfc_ erfinv erfinv_ exp2 exp2_ exponential_
fill_diagonal_ fix fix_ fliplr flipud float_power float_power_ fmax fmin frac frac_ frexp gcd gcd_
geometric_ geqrf ger grad_dtype greater_ greater_equal_ hardshrink hash_tensor heaviside heaviside_
histc histogram hsplit hypot hypot_ i0 i0_ igamma igamma_ igammac igammac_ index index_copy
index_copy_ index_fill index_fill_ index_reduce index_reduce_ inner int_repr inverse ipu
is_distributed is_inference is_ipu is_maia is_mkldnn is_mps is_mtia is_nested is_pinned is_quantized
is_same_size is_set_to is_shared is_signed is_vulkan is_xla is_xpu isneginf isposinf isreal istft
kron kthvalue lcm lcm_ ldexp ldexp_ less_ less_equal_ lgamma lgamma_ log_normal_ logaddexp2
logcumsumexp logdet logit logit_ lstsq lu lu_solve map2_ map_ masked_scatter masked_scatter_
matrix_exp matrix_power median mode module_load msort mtia multiply_ mvlgamma mvlgamma_ name nanmean
nanmedian nanquantile nansum narrow_copy negative_ new new_empty_strided nextafter nextafter_
nonzero_static not_equal_ orgqr ormqr output_nr pin_memory pinverse polygamma polygamma_ prelu put
put_ q_per_channel_axis q_per_channel_scales q_per_channel_zero_points q_scale q_zero_point qr
qscheme quantile rad2deg rad2deg_ record_stream reinforce renorm renorm_ resize resize_as resize_as_
resize_as_sparse_ rot90 scatter_reduce scatter_reduce_ select_scatter set_ share_memory_ signbit
sinc sinc_ slice_inverse slice_scatter slogdet smm solve sort sparse_resize_
sparse_resize_and_clear_ split_with_sizes sspaddmm stft storage storage_type subtract_ sum_to_size
svd swapdims_ symeig take take_along_dim tensor_split tile to_mkldnn to_padded_tensor topk trace
triangular_solve unique unique_consecutive unsafe_chunk unsafe_split unsafe_split_with_sizes
untyped_storage volatile vsplit xlogy xlogy_ xpu
"""
