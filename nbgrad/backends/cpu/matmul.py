def compile_product(product, call): return None
