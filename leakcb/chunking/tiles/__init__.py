"""`chunked_apply` over the tiles of an image or a volume."""
