"""The rows of the op table, by family. `whynan.ops.table` collects them."""
