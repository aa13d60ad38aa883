"""`chunked_apply` over the tiles of an image or a volume.

`probing` learns the strides and the outputs' sizes, with `tracing`. `reach` measures the overlap on `strips`, `sides`
chooses the tiles' size, and `tiling` works through the `grid`.
"""
