"""The wire formats. Each reads its own kind of request, and writes the same chunks in its own form."""
