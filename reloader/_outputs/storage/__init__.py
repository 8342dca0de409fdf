"""The prediction directory: writing, merging and reading it. Only this package knows its format."""
