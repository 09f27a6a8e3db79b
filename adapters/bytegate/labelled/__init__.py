"""Tools for many rows at once: examples chosen for each prompt, a report of accuracy, and a table."""
