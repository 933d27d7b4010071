"""The HTTP server of ``headrace serve``, as docs/server.md describes it."""
