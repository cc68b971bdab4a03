"""Back ends: each module here has `open_backend(path, options)`, and is imported only when it is chosen."""
